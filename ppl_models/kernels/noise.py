"""Random numbers in bulk."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_stream = threading.local()


def generator_from_torch() -> np.random.Generator:
    """A generator that follows torch's seed, as a distribution's ``sample`` must. NumPy draws float64 faster."""
    return getattr(_stream, "shared", None) or np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))


@contextmanager
def one_stream() -> Iterator[None]:
    """While nobody seeds torch again, all the sites of a story can share a generator, which is slow to make."""
    before, _stream.shared = getattr(_stream, "shared", None), None
    _stream.shared = generator_from_torch()
    try:
        yield
    finally:
        _stream.shared = before


def normal(shape: tuple[int, ...], like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(shape))).to(like.device)


def uniform(shape: tuple[int, ...], like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.random(tuple(shape))).to(like.device)


def gamma(concentration: Tensor, rng: np.random.Generator) -> Tensor:
    """Gamma draws of rate one, kept above zero."""
    draws = np.asarray(rng.standard_gamma(concentration.numpy(force=True)) + 1e-300)
    return torch.from_numpy(draws).to(concentration.device)


def bartlett(degrees_of_freedom: Tensor, d: int, rng: np.random.Generator) -> Tensor:
    """Cholesky factors of draws from the Wishart distribution whose scale is the identity, shape (..., d, d)."""
    freedom, order = degrees_of_freedom.numpy(force=True), np.arange(d)
    factors = rng.standard_normal((*freedom.shape, d, d)) * (order[:, None] > order)
    factors.reshape(*freedom.shape, d * d)[..., :: d + 1] = np.sqrt(rng.chisquare(freedom[..., None] - order) + 1e-300)
    return torch.from_numpy(factors).to(degrees_of_freedom.device)
