"""Annealed importance sampling (Neal 2001), and numbers that come with their error."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.kernels.rows import spread_picks

CHAINS = 100
_FIRST_STEPS, _MOST_STEPS, _GOOD_ENOUGH = 250, 16_000, 0.03


class Estimate(float):
    """A number found by sampling. ``error`` is its standard error."""

    error: float

    def __new__(cls, value: float, error: float = math.nan) -> Self:
        self = super().__new__(cls, value)
        self.error = float(error)
        return self

    def __repr__(self) -> str:
        return f"{float(self):.6g} ± {self.error:.2g} (estimate)"


def anneal(advance: Callable[[float, float], Any], steps: int) -> Any:
    """The chains' log weights, on a path from inverse temperature 0 to 1.

    ``advance(before, after)`` returns what the change of temperature adds to each chain's log density, and then moves
    the chains in a way that leaves the distribution at ``after`` alone.
    """
    betas = np.linspace(0, 1, steps + 1).tolist()
    return sum(advance(before, after) for before, after in itertools.pairwise(betas))


def log_mean(log_weights: np.ndarray) -> Estimate:
    if (top := log_weights.max()) == -math.inf:
        return Estimate(top, math.inf)
    weights = np.exp(log_weights - top)
    return Estimate(top + math.log(weights.mean()), weights.std(ddof=1) / weights.mean() / math.sqrt(len(weights)))


def refined(run: Callable[[int, int], np.ndarray], steps: int | None, most: int = _MOST_STEPS) -> Estimate:
    """The log of the mean weight that ``run(chains, steps)`` gives. By default both grow until the error is small.

    A path that is too short has a few weights that outweigh the rest, and then understates its own error. So the
    error is at least half of how far the estimate moved when the path last grew, beyond what chance explains.
    """
    found, length = log_mean(run(CHAINS, steps or _FIRST_STEPS)), _FIRST_STEPS
    while steps is None and found.error > _GOOD_ENOUGH and 4 * length <= most:
        before, found, length = (
            found,
            log_mean(run(CHAINS if length == _FIRST_STEPS else 5 * CHAINS, 4 * length)),
            4 * length,
        )
        found.error = float(np.fmax(found.error, abs(found - before) / 2 - before.error))
    return found


def evened(log_weights: Tensor) -> Tensor:
    """Weights (..., K) that sum to one, raised to a power below one if they would leave under half the chains alive."""
    weights = log_weights.softmax(-1)
    for power in 0.7 ** np.arange(1, 30):
        uneven = weights.square().sum(-1, keepdim=True) * (log_weights > -math.inf).sum(-1, keepdim=True) > 2
        if not uneven.any():
            break
        weights = (power * log_weights).softmax(-1).where(uneven, weights)
    return weights


def resampled(log_weights: Tensor, n: int, rng: np.random.Generator) -> Tensor:
    """``n`` chains in random order, each about as often as its ``evened`` weight says."""
    return spread_picks(evened(log_weights).cumsum(0), np.full(n, rng.random()))[torch.from_numpy(rng.permutation(n))]


class Normaliser:
    """The log partition function of the parameters that were last asked about."""

    _lock = threading.RLock()

    def __init__(self) -> None:
        self.params: Params | None = None
        self.value = 0.0

    def of(self, params: Params, compute: Callable[[], float]) -> float:
        with self._lock:
            if self.params is None or not all(value.equal(self.params[name]) for name, value in params.items()):
                self.value = compute()
                self.params = {name: value.detach().clone() for name, value in params.items()}
            return self.value

    @staticmethod
    def saved(value: float) -> dict[str, Params]:
        """An estimate is saved with its model, so that scores do not change."""
        if not isinstance(value, Estimate):
            return {}
        return {"partition": {"estimate": torch.tensor([value, value.error], dtype=torch.float64)}}

    def restore(self, names: Iterable[str], tensors: Params) -> None:
        if "partition.estimate" in tensors:
            params = {name: tensors[f"params.{name}"] for name in names}
            self.of(params, lambda: Estimate(*tensors["partition.estimate"].tolist()))
