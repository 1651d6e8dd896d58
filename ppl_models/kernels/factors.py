"""Factor graphs: discrete variables, and tables over a few of them at a time.

The tables lie end to end in one vector, each with the last variable of its scope changing fastest.
"""

import graphlib
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from ppl_models.io.network_file import MOST_ENTRIES
from ppl_models.kernels.compiled import factors as compiled


class FactorGraph:
    """Factor f covers the variables ``scopes[bounds[f] : bounds[f + 1]]``, and its table starts at ``starts[f]``.

    If it is ``directed``, factor v is the table of variable v given its parents, and v ends its scope.
    """

    def __init__(
        self, sizes: Sequence[int] | np.ndarray, bounds: np.ndarray, scopes: np.ndarray, directed: bool
    ) -> None:
        self.sizes, self.bounds, self.scopes = (np.array(part, np.int64) for part in (sizes, bounds, scopes))
        self.n, self.n_factors, self.directed = len(self.sizes), len(self.bounds) - 1, directed
        self.firsts = np.concatenate([[0], self.sizes.cumsum()])  # where each variable's states start among all
        self.owner = np.repeat(np.arange(self.n_factors), np.diff(self.bounds))  # the factor of each entry of scopes
        self.cells = np.exp(np.bincount(self.owner, np.log(self.sizes)[self.scopes], self.n_factors).clip(max=700))
        self.starts = np.concatenate([[0], np.rint(self.cells.clip(max=2 * MOST_ENTRIES)).astype(np.int64).cumsum()])
        self.size = int(self.starts[-1])
        self.arrays = self.sizes, self.firsts, self.bounds, self.scopes, self.starts

    @classmethod
    def of(cls, sizes: Sequence[int] | np.ndarray, scopes: Sequence[Sequence[int]], directed: bool = False) -> Self:
        flat = np.fromiter(itertools.chain.from_iterable(scopes), np.int64)
        return cls(sizes, np.cumsum([0, *map(len, scopes)]), flat, directed)

    @classmethod
    def checked(cls, sizes: Sequence[int], bounds: np.ndarray, scopes: np.ndarray, directed: bool) -> Self:
        """A graph from a file. The compiled kernels trust it, so it must be sound."""
        if (bounds.ndim, scopes.ndim) == (1, 1) and bounds[0] == 0 and bounds[-1] == len(scopes) and min(sizes) > 0:
            arity = np.diff(bounds)
            if (arity >= directed).all() and np.isin(scopes, np.arange(len(sizes))).all():
                graph = cls(sizes, bounds, scopes, directed)
                distinct = len(np.unique(graph.owner * graph.n + scopes)) == len(scopes)
                if distinct and (not directed or np.array_equal(scopes[bounds[1:] - 1], np.arange(graph.n))):
                    return graph
        raise ValueError("its graph is not a valid one")

    def check_size(self, names: Sequence) -> None:
        if self.size > MOST_ENTRIES:
            f = int(self.cells.argmax())
            raise ValueError(
                f"The table over {[names[v] for v in self.scope(f)]} has {self.cells[f]:.3g} entries, and the limit "
                f"for all tables together is {MOST_ENTRIES:,}. Use fewer parents or smaller cliques, or approximate "
                "the table with a hidden variable."
            )

    def scope(self, f: int) -> list[int]:
        return self.scopes[self.bounds[f] : self.bounds[f + 1]].tolist()

    def shape(self, f: int) -> list[int]:
        return self.sizes[self.scope(f)].tolist()

    def span(self, f: int) -> slice:
        return slice(self.starts[f], self.starts[f + 1])

    def with_factor(self, scope: Sequence[int]) -> "FactorGraph":
        bounds = np.append(self.bounds, self.bounds[-1] + len(scope))
        return FactorGraph(self.sizes, bounds, np.append(self.scopes, scope), False)

    def by_shape(self) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
        """Each shape of table, with the scopes (F, axes) and the entries (F, cells) of the factors that have it."""
        arity = np.diff(self.bounds)
        for axes in np.unique(arity):
            factors = np.flatnonzero(arity == axes)
            scopes = self.scopes[self.bounds[factors, None] + np.arange(axes)]
            shapes, kind = np.unique(self.sizes[scopes], axis=0, return_inverse=True)
            for k, shape in enumerate(shapes.tolist()):
                yield shape, scopes[kind == k], self.starts[factors[kind == k], None] + np.arange(math.prod(shape))

    @cached_property
    def incidence(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each variable, from a start to the next: the factors that hold it, and its stride in each."""
        order, strides = np.argsort(self.scopes, kind="stable"), compiled.strides(self.sizes, self.bounds, self.scopes)
        return np.searchsorted(self.scopes[order], np.arange(self.n + 1)), self.owner[order], strides[order]

    @cached_property
    def topological(self) -> list[int]:
        """The variables of a directed graph, parents first. ``graphlib.CycleError`` lists a cycle."""
        return list(graphlib.TopologicalSorter({v: self.scope(v)[:-1] for v in range(self.n)}).static_order())

    @cached_property
    def _topological(self) -> np.ndarray:
        return np.array(self.topological, np.int64)

    def ancestral(self, marked: np.ndarray) -> np.ndarray:
        """The marked variables of a directed graph, and their ancestors. The rest sum to one, and can be left out."""
        return compiled.ancestral(self.bounds, self.scopes, self._topological, marked)
