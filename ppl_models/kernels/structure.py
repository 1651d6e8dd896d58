"""Learning the edges of a Bayesian network. A structure is a matrix in which ``edges[child, parent]`` marks an edge."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

from ppl_models.kernels.categorical import Layout
from ppl_models.kernels.chunks import in_threads, split
from ppl_models.kernels.compiled import structure as compiled
from ppl_models.kernels.products import product
from ppl_models.kernels.rows import Rows

MOST_STATES = 2**13  # of all the columns together
_LARGEST_TABLE = 2**18


class Rules(NamedTuple):
    required: np.ndarray
    forbidden: np.ndarray
    max_parents: float
    bayes: bool


def mutual_information(rows: Rows, sizes: np.ndarray) -> np.ndarray:
    """Of each pair of columns, over the rows that have both, times the weight of those rows."""
    layout = Layout(sizes)
    counts = torch.zeros(len(layout.column), len(layout.column), dtype=torch.float64)
    dtype = torch.float32 if (rows.weights % 1 == 0).all() and rows.total < 2**24 else torch.float64  # exact in both
    for part in split(rows.n, -(-rows.n * len(counts) // 2**22)):
        marks = layout.one_hot(rows.x[part]).to(dtype)
        counts += product(marks.T, marks * rows.weights[part, None].to(dtype))
    margins = layout.sums(counts)  # (states, columns): a state's count among the rows that have that column
    totals = layout.sums(margins.T)
    spread = layout.sums(torch.xlogy(margins, margins).T)
    joint = layout.sums(layout.sums(torch.xlogy(counts, counts)).T)
    return (joint - spread - spread.T + torch.xlogy(totals, totals)).clamp(min=0).numpy()


def chow_liu(rows: Rows, sizes: np.ndarray, rules: Rules) -> np.ndarray:
    """The tree of the largest likelihood (Chow and Liu 1968). Where the rules leave a choice, column 0 is its root."""
    information, edges = mutual_information(rows, sizes), np.zeros_like(rules.required)
    if rules.required.any() or rules.forbidden.any():  # directions matter, which calls for Edmonds' algorithm
        import networkx as nx

        weights = 1 + information + rules.required * (information.sum() + len(sizes))
        weights[rules.forbidden | np.eye(len(sizes), dtype=bool)] = 0
        for parent, child in nx.maximum_branching(nx.from_numpy_array(weights.T, create_using=nx.DiGraph)).edges:
            edges[child, parent] = True
        return edges
    tree = minimum_spanning_tree(np.triu(information.max() + 1 - information, 1))
    order, parents = breadth_first_order(tree, 0, directed=False)
    edges[order[1:], parents[order[1:]]] = True
    return edges


class _Climb:
    def __init__(self, rows: Rows, sizes: np.ndarray, rules: Rules) -> None:
        self.columns = np.ascontiguousarray(rows.x.numpy().T, np.uint16)
        self.weights, self.sizes, self.rules, self.total = rows.weights.numpy(), sizes, rules, rows.total
        self.edges, self.gains = rules.required.copy(), np.empty(rules.required.shape)

    def _scores(self, child: int, parents: np.ndarray, others: np.ndarray) -> np.ndarray:
        lines = np.zeros(len(self.weights), np.int64)
        for parent in parents:
            lines = lines * self.sizes[parent] + self.columns[parent]
        used = np.bincount(lines) > 0
        lines = (used.cumsum() - 1)[lines]

        def run(part: slice) -> np.ndarray:
            return compiled.family_scores(
                self.columns, self.weights, self.sizes, lines, child, others[part], self.rules.bayes
            )

        scores = np.concatenate(list(in_threads(run, split(len(others), 2 if len(others) * len(lines) > 2**18 else 1))))
        if self.rules.bayes:  # each parent is one choice among the columns
            return scores - (len(parents) + (others >= 0)) * math.log(len(self.sizes))
        free = (
            math.prod(self.sizes[parents].tolist())
            * (self.sizes[child] - 1)
            * np.where(others >= 0, self.sizes[others], 1)
        )
        return scores - free * math.log(max(self.total, 2)) / 2

    def rescore(self, child: int) -> None:
        parents, rules = np.flatnonzero(self.edges[child]), self.rules
        allowed = ~(self.edges[child] | rules.forbidden[child]) & (len(parents) < rules.max_parents)
        allowed &= self.sizes * self.sizes[child] * math.prod(self.sizes[parents].tolist()) <= _LARGEST_TABLE
        allowed[child] = False
        now, *joined = self._scores(child, parents, np.append(-1, np.flatnonzero(allowed)))
        self.gains[child] = -np.inf
        self.gains[child, allowed] = np.array(joined) - now
        for parent in parents[~rules.required[child, parents]]:
            self.gains[child, parent] = self._scores(child, parents[parents != parent], np.array([-1]))[0] - now


def hill_climb(rows: Rows, sizes: np.ndarray, rules: Rules, go_on: Callable[[], bool]) -> np.ndarray:
    """From the required edges, add, remove or reverse whichever edge gains most, until none gains. No gaps.

    ``go_on`` is asked after each move.
    """
    climb = _Climb(rows, sizes, rules)
    edges, blocked = climb.edges, np.zeros_like(climb.edges)
    for child in range(len(sizes)):
        climb.rescore(child)
    while (move := compiled.best_move(climb.gains, edges, blocked))[0] >= 0:
        kind, child, parent = move
        edges[child, parent], edges[parent, child] = kind == compiled.ADD, kind == compiled.REVERSE
        if kind != compiled.ADD:
            blocked[:] = False
        for changed in (child, parent)[: 1 + (kind == compiled.REVERSE)]:
            climb.rescore(changed)
        if not go_on():
            break
    return edges
