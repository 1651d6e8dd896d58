"""The data that an engine fits: weighted rows, some of which may have a known state."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled.distinct import distinct_rows

_MOST_DISTINCT = 2**15
_MOST_SORTED = 2**13  # cells


class Rows(NamedTuple):
    x: Any  # a tensor (N, D) of float64 with NaN for a gap; in ``SequenceRows``, N sequences
    weights: Tensor  # (N,), positive: how many times each row counts
    labels: Tensor | None = None  # (N,) float64: the row's state, or NaN

    @property
    def n(self) -> int:
        return len(self.weights)

    @property
    def total(self) -> float:
        return float(self.weights.sum())

    @property
    def steps(self) -> int:
        """The work that a pass takes, in rows."""
        return self.n

    @property
    def amount(self) -> float:
        """``steps``, weighted. Objectives and tolerances are measured per unit of it."""
        return self.total

    def arguments(self) -> tuple[Tensor, ...]:
        """What a story takes."""
        return (self.x,) if self.labels is None else (self.x, self.labels)

    def take(self, index: slice | Tensor) -> "Rows":
        return type(self)(self.x[index], self.weights[index], None if self.labels is None else self.labels[index])

    def to(self, device: torch.device | str) -> "Rows":
        return type(self)(
            self.x.to(device), self.weights.to(device), None if self.labels is None else self.labels.to(device)
        )

    def without(self, picks: Tensor) -> "Rows":
        """What is left when each pick has taken one unit of weight from its row."""
        left = self.weights.index_add(0, picks, -torch.ones_like(picks).double())
        return self._replace(weights=left).take(left > 1e-9)

    def merged(self) -> "Rows":
        """Merge equal rows, if few are distinct, and order a small table by content.

        Discrete data shrink greatly, and a fit no longer depends on whether a row was repeated or weighted.
        """
        cells = self.x if self.labels is None else torch.cat([self.x, self.labels[:, None]], 1)
        index, totals = distinct_rows(array(cells).view(np.uint64), array(self.weights), _MOST_DISTINCT)
        if not len(index):
            return self
        if len(index) * cells.shape[1] > _MOST_SORTED and len(index) == self.n:
            return self
        order = np.lexsort(array(cells)[index].T) if len(index) * cells.shape[1] <= _MOST_SORTED else slice(None)
        return self.take(torch.from_numpy(index[order]))._replace(weights=torch.from_numpy(totals[order]))

    def sample(self, most: int, rng: np.random.Generator) -> "Rows":
        """At most ``most`` rows that stand for all of them, with the same total weight."""
        if self.n <= most:
            return self
        index, repeats = spread_picks(self.weights.cumsum(0), rng.random(most)).unique_consecutive(return_counts=True)
        return self.take(index)._replace(weights=repeats.double() * (self.total / most))


def spread_picks(running_weights: Tensor, uniforms: np.ndarray) -> Tensor:
    """Pick one row from each of ``len(uniforms)`` stretches of equal weight."""
    n = len(uniforms)
    points = torch.from_numpy((np.arange(n) + uniforms) / n).to(running_weights) * running_weights[-1]
    return torch.searchsorted(running_weights, points, right=True).clamp(max=len(running_weights) - 1)


def select_columns(x: Tensor, columns: Tensor) -> Tensor:
    """``x[:, columns]``. NumPy does this several times faster than torch on the CPU."""
    return torch.from_numpy(x.numpy().take(columns.numpy(), 1)) if serves(x) else x[:, columns]
