"""The data that an engine fits: weighted rows, some of which may have a known state."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.io.partitions import BLOCK_CELLS
from ppl_models.kernels.chunks import Sums, add, split
from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled.distinct import distinct_rows
from ppl_models.kernels.spread import Spread

LARGE = 2**16  # rows or steps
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
    def is_unweighted(self) -> bool:
        return self.weights.stride(0) == 0

    @property
    def total(self) -> float:
        return float(self.n if self.is_unweighted else self.weights.sum())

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
        return type(self)(
            self.x[index], self.weights[index].contiguous(), None if self.labels is None else self.labels[index]
        )

    def to(self, device: torch.device | str) -> "Rows":
        return type(self)(
            self.x.to(device),
            unit_weights(self.n, device) if self.is_unweighted else self.weights.to(device),
            None if self.labels is None else self.labels.to(device),
        )

    def without(self, picks: Tensor) -> "Rows":
        """What is left when each pick has taken one unit of weight from its row."""
        left = self.weights.index_add(0, picks, -torch.ones_like(picks).double())
        return self._replace(weights=left).take(left > 1e-9)

    def fold(self, function: Callable[["Rows"], Any], combine: Callable) -> Any:
        """Combine ``function`` of each partition, or of each block of rows that are in memory, in order."""
        if isinstance(self.x, Spread):
            kind = type(self)
            return self.x.fold(lambda _, x: function(kind(x, unit_weights(len(x), x.device))), combine)
        return reduce(combine, (function(self.take(part)) for part in split(self.n, self.x.numel() // BLOCK_CELLS)))

    def summed(self, function: Callable[["Rows"], Sums]) -> Sums:
        """Statistics that add over rows."""
        return self.fold(function, add) if isinstance(self.x, Spread) else function(self)

    def joined(self, other: "Rows") -> "Rows":
        return Rows(*(torch.cat([a, b]) for a, b in zip(self, other) if a is not None and b is not None))

    def _distinct(self) -> "Rows | None":
        """Equal rows merged, or None if that leaves too many."""
        cells = self.x if self.labels is None else torch.cat([self.x, self.labels[:, None]], 1)
        weights = array(self.weights[:1].cpu() if self.is_unweighted else self.weights.cpu())
        index, totals = distinct_rows(array(cells.cpu()).view(np.uint64), weights, _MOST_DISTINCT)
        if not len(index) or (len(index) * cells.shape[1] > _MOST_SORTED and len(index) == self.n):
            return self if len(index) else None
        order = np.lexsort(array(cells.cpu())[index].T) if len(index) * cells.shape[1] <= _MOST_SORTED else slice(None)
        return self.take(torch.from_numpy(index[order]))._replace(
            weights=torch.from_numpy(totals[order]).to(self.weights)
        )

    def merged(self) -> "Rows":
        """Merge equal rows, if few are distinct, and order a small table by content.

        Discrete data shrink greatly, and a fit no longer depends on whether a row was repeated or weighted.
        """
        if not isinstance(self.x, Spread):
            return self._distinct() or self
        if self.n <= LARGE or self.pilot().merged().n > 0.95 * self.pilot().n:
            return self
        return (
            self.fold(lambda rows: rows._distinct() or (), lambda a, b: a and b and (a.joined(b)._distinct() or ()))
            or self
        )

    def picks(self, uniforms: np.ndarray) -> Tensor:
        """Pick one row from each of ``len(uniforms)`` stretches of equal weight."""
        if not self.is_unweighted:
            return spread_picks(self.weights.cumsum(0), uniforms)
        points = (np.arange(len(uniforms)) + uniforms) / len(uniforms) * self.n
        return torch.from_numpy(points.astype(np.int64).clip(max=self.n - 1)).to(self.x.device)

    def sample(self, most: int, rng: np.random.Generator) -> "Rows":
        """At most ``most`` rows that stand for all of them, with the same total weight."""
        if self.n <= most:
            return self
        index, repeats = self.picks(rng.random(most)).unique_consecutive(return_counts=True)
        return self.take(index)._replace(weights=repeats.double() * (self.total / most))

    def in_memory(self) -> "Rows":
        return self.take(torch.arange(self.n)).merged()

    def _with_rare_values(self, pilot: "Rows") -> "Rows":
        """Add the first rows in which a column varies, for each that is constant or empty in ``pilot``."""
        cells = pilot.x.numpy(force=True)
        usual = np.fmax.reduce(cells)
        if not len(flat := np.flatnonzero(~(np.fmin.reduce(cells) < usual))):
            return pilot

        def telling(rows: Rows) -> Rows:
            own = rows.x.numpy(force=True)[:, flat]
            differs = (own != usual[flat]) & ~np.isnan(own)
            return rows.take(torch.from_numpy(np.flatnonzero((differs & (differs.cumsum(0, np.int32) <= 4)).any(1))))

        return pilot.joined(self.fold(telling, lambda a, b: telling(a.joined(b))))

    def pilot(self) -> "Rows":
        """The rows from which priors and starts come: all of them, or a fixed sample of many.

        They are the same however the rows are partitioned, and so is the fit.
        """
        if not (is_spread := isinstance(self.x, Spread)) and self.steps <= LARGE:
            return self
        kept = self.x.derived if is_spread else {}
        if "pilot" not in kept and self.steps <= LARGE:
            kept["pilot"] = self.in_memory()
        elif "pilot" not in kept:
            kept["pilot"] = self._with_rare_values(self.sample(LARGE // 2, np.random.default_rng(0)))
        return kept["pilot"]


def unit_weights(n: int, device: torch.device | str = "cpu") -> Tensor:
    """Those of many rows take no memory."""
    ones = torch.from_numpy(np.ones(n if n <= LARGE else 1)).to(device)
    return ones.expand(n)


def spread_picks(running_weights: Tensor, uniforms: np.ndarray) -> Tensor:
    """Pick one row from each of ``len(uniforms)`` stretches of equal weight."""
    n = len(uniforms)
    points = torch.from_numpy((np.arange(n) + uniforms) / n).to(running_weights) * running_weights[-1]
    return torch.searchsorted(running_weights, points, right=True).clamp(max=len(running_weights) - 1)


def select_columns(x: Tensor, columns: Tensor) -> Tensor:
    """``x[:, columns]``. NumPy does this several times faster than torch on the CPU."""
    return torch.from_numpy(x.numpy().take(columns.numpy(), 1)) if serves(x) else x[:, columns]
