"""Random numbers in bulk."""

import numpy as np
import torch
from torch import Tensor


def generator_from_torch() -> np.random.Generator:
    """A generator that follows torch's seed, as a distribution's ``sample`` must. NumPy draws float64 faster."""
    return np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))


def normal(shape: tuple[int, ...], like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(shape))).to(like.device)


def uniform(shape: tuple[int, ...], like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.random(tuple(shape))).to(like.device)


def gamma(concentration: Tensor, rng: np.random.Generator) -> Tensor:
    """Gamma draws of rate one, kept above zero."""
    draws = np.asarray(rng.standard_gamma(concentration.detach().cpu().numpy()))
    return torch.from_numpy(draws).to(concentration.device).clamp(min=1e-300)


def bartlett(degrees_of_freedom: Tensor, d: int, rng: np.random.Generator) -> Tensor:
    """Cholesky factors of draws from the Wishart distribution whose scale is the identity, shape (..., d, d)."""
    chi_squares = 2 * gamma((degrees_of_freedom[..., None] - torch.arange(d).to(degrees_of_freedom)) / 2, rng)
    return normal((*chi_squares.shape, d), chi_squares, rng).tril(-1) + torch.diag_embed(chi_squares.sqrt())
