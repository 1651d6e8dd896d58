"""Student's t, as a Gaussian whose precision is multiplied by a hidden u ~ Gamma(df / 2, df / 2).

Given a row with ``seen`` observed cells at a squared Mahalanobis ``distance``, u is again a gamma:
Gamma((df + seen) / 2, (df + distance) / 2).

Shapes: ``df`` (..., K); ``peak`` and ``distance`` (..., K, N); ``seen`` (N,). If no row has a gap, N may be 1 in
``peak`` and ``seen``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

LEAST_DF = 2.0  # so that there is a covariance
_EXCESS = (1e-3, 1e3)  # the range of df - LEAST_DF that a fit returns
_NODES = 96


class Distances(NamedTuple):
    peak: Tensor  # the Gaussian's log density at its mean, over the row's observed columns
    distance: Tensor
    seen: Tensor


def at_the_mean(x: Tensor) -> Tensor:
    """Rows of zeros with the gaps of ``x``. If there are none, one row stands for all."""
    return x * 0 if math.isnan(x.sum()) else x[:1] * 0


def distances(x: Tensor, means: Tensor, gaussian: Callable[[Tensor, Tensor], Tensor]) -> Distances:
    """Read the distances off ``gaussian(x, means)``, a log density, so that every type of covariance serves."""
    centred = at_the_mean(x)
    peak = gaussian(centred, torch.zeros_like(means))
    return Distances(peak, (peak - gaussian(x, means)).mul_(2), (centred == 0).sum(1))


def _by_count(function: Callable[[Tensor], Tensor], df: Tensor, seen: Tensor) -> Tensor:
    """``function`` of half of df + seen, which takes few different values."""
    counts = torch.arange(int(seen.max()) + 1 if len(seen) else 1).to(df)
    return function((df[..., None] + counts) / 2)[..., seen]


def _log_widths(found: Distances, df: Tensor) -> Tensor:
    return (found.distance / df[..., None]).log1p()


def log_density(found: Distances, df: Tensor) -> Tensor:
    half, cells = df[..., None] / 2, found.seen.to(df) / 2
    constant = found.peak + _by_count(torch.lgamma, df, found.seen) - half.lgamma() - cells * half.log()
    return torch.addcmul(constant, half + cells, _log_widths(found, df), value=-1)


def expected_precisions(found: Distances, df: Tensor) -> tuple[Tensor, Tensor]:
    """The means of u and of log u, given each row."""
    logs = _by_count(torch.digamma, df, found.seen) - (df[..., None] / 2).log()
    return (df[..., None] + found.seen) / (df[..., None] + found.distance), logs - _log_widths(found, df)


def nodes(df: Tensor) -> tuple[Tensor, Tensor]:
    """Values of u and their log weights, (nodes, K), for integrals over it. They reach down to e^-30, for outliers."""
    width = (2 / df).sqrt()
    low, high = (-30 / width).asinh(), torch.full_like(df, math.asinh(7))
    steps = low + (high - low) * torch.linspace(0, 1, _NODES, dtype=df.dtype).to(df)[:, None]
    logs = width * steps.sinh()
    return logs.exp(), (df / 2 * (logs - logs.exp()) + steps.cosh().log()).log_softmax(0)


class Evidence(NamedTuple):
    """All that bears on the excess of df over ``LEAST_DF``: the draws of u, and a gamma prior."""

    n: np.ndarray
    total: np.ndarray  # of log u - u
    shape: np.ndarray | float
    rate: np.ndarray | float

    def log_density(self, excess: np.ndarray) -> np.ndarray:
        half = (LEAST_DF + excess) / 2
        likelihood = self.n * (half * np.log(half) - special.gammaln(half)) + half * self.total
        return likelihood + (self.shape - 1) * np.log(excess) - self.rate * excess

    def _slope(self, excess: np.ndarray) -> np.ndarray:
        half = (LEAST_DF + excess) / 2
        likelihood = (self.n * (np.log(half) + 1 - special.digamma(half)) + self.total) / 2
        return likelihood + (self.shape - 1) / excess - self.rate

    def _curvature(self, excess: np.ndarray) -> np.ndarray:
        """Minus the second derivative, times the excess squared."""
        half = (LEAST_DF + excess) / 2
        return self.n * (special.zeta(2, half) - 1 / half) * excess**2 / 4 + self.shape - 1 + 1e-300

    def mode(self) -> np.ndarray:
        """The slope is concave in 1 / excess, so Newton's steps in that never overshoot."""
        excess = np.full_like(self.n, _EXCESS[1])
        for _ in range(40):
            inverse = 1 / excess - self._slope(excess) / self._curvature(excess)
            before, excess = excess, 1 / inverse.clip(1 / _EXCESS[1], 1 / _EXCESS[0])
            if not (np.abs(excess - before) > 1e-7 * excess).any():
                break
        return excess

    def step(self, old: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A Metropolis step, which proposes from the gamma that has the same mode and curvature."""
        power = self._curvature(mode := self.mode())
        new = rng.gamma(power + 1, mode / power)
        gain = self.log_density(new) - self.log_density(old) - power * (np.log(new / old) - (new - old) / mode)
        return np.where(np.log(rng.random(old.shape)) < gain, new, old)
