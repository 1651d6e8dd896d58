"""Choosing a junction tree, and knowing what it costs before anything is allocated."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ppl_models.kernels.compiled import elimination
from ppl_models.kernels.factors import FactorGraph

MOST_CELLS = 2**30  # in all the cliques of a tree
MOST_STORED = 2**28  # numbers in all its messages
_CELLS_A_VARIABLE = 1500  # the work that one attempt at an order is worth, for each variable
_MOST_SHUFFLES = 24


class Order(NamedTuple):
    variables: np.ndarray
    cells: float  # in all its cliques; beyond the limit, in those up to where it gave up
    largest: np.ndarray  # the variables of its largest clique


def _attempts(graph: FactorGraph, links: tuple) -> Iterator[tuple[int, np.ndarray]]:
    rules = elimination.LIGHTEST_FILLS, elimination.SMALLEST_CLIQUE, elimination.FEWEST_FILLS
    for rule in rules:
        yield rule, np.ones(graph.n)
    # Greedy rules do badly on grids, where a front should sweep from one side to the other.
    yield elimination.AS_GIVEN, np.arange(graph.n, dtype=float)
    pool, first, degree = links
    owner = np.repeat(np.arange(graph.n), np.diff(first))
    used = np.arange(len(pool)) < (first[:-1] + degree)[owner]
    matrix = scipy.sparse.csr_array((np.ones(used.sum()), (owner[used], pool[used])), (graph.n, graph.n))
    yield elimination.AS_GIVEN, np.argsort(reverse_cuthill_mckee(matrix, True)).astype(float)
    rng = np.random.default_rng(0)
    for shuffle in range(min(_MOST_SHUFFLES, 2**16 // graph.n)):
        yield rules[shuffle % 3], np.exp(0.3 * rng.standard_normal(graph.n))


class Plan:
    """A junction tree over the ``free`` variables of the ``active`` factors, whose other variables are observed.

    Args:
        uses: about how often it will run. A better order is sought for as long as that could pay.
    """

    def __init__(self, graph: FactorGraph, free: np.ndarray, active: np.ndarray, uses: float) -> None:
        self.graph, self.free, self.active = graph, free, active
        self.order = Order(np.empty(0, np.int64), 0.0, np.empty(0, np.int64))
        if n_free := np.count_nonzero(free):
            links = elimination.neighbours(graph.n, graph.bounds, graph.scopes, free, active)
            for attempt, (rule, bias) in enumerate(_attempts(graph, links), 1):
                limit = min(self.order.cells, MOST_CELLS) if attempt > 1 else MOST_CELLS
                found = Order(*elimination.eliminate(graph.sizes, free, links, rule, bias, float(limit)))
                if attempt == 1 or found.cells <= limit:
                    self.order = found
                if self.order.cells * uses < 4 * attempt * n_free * _CELLS_A_VARIABLE:
                    break
        self.cells = self.order.cells if self.order.cells <= MOST_CELLS else math.inf

    @cached_property
    def arrays(self) -> tuple:
        graph = self.graph
        built = elimination.build(graph.sizes, graph.bounds, graph.scopes, self.active, self.order.variables)
        return *built, self.free, self.active

    @cached_property
    def stored(self) -> int:
        """The length of the workspace."""
        steps, _, results = self.arrays[:3]
        return self.graph.size + int(self.graph.firsts[-1]) + 1 + len(steps) + int(results[-1]) if len(steps) else 1

    @cached_property
    def fits(self) -> bool:
        return self.cells < math.inf and self.stored <= MOST_STORED
