"""Scores and moves for learning a directed graph from complete rows."""

import math

import numpy as np

from ppl_models.kernels.compiled import kernel

ADD, REMOVE, REVERSE = range(3)


@kernel
def family_scores(
    columns: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    lines: np.ndarray,
    child: int,
    others: np.ndarray,
    bayes: bool,
) -> np.ndarray:
    """How well the child is explained when each of ``others`` in turn, or -1 for none, joins its parents.

    That is the marginal likelihood under a prior of one row for each line of its table, or else the largest likelihood.

    Args:
        columns: shape (V, N).
        lines: for each row, a number from 0 for its combination of the present parents' states.
    """
    size, n_lines, out = sizes[child], lines.max() + 1, np.zeros(len(others))
    keys = np.empty(len(lines), np.uint32)
    for row in range(len(lines)):
        keys[row] = lines[row] * size + columns[child, row]
    for i in range(len(others)):
        states, column = sizes[others[i]] if others[i] >= 0 else 1, columns[others[i]]
        counts, joins = np.zeros(n_lines * size * states), np.uint64(others[i] >= 0)
        for row in range(len(keys)):
            counts[np.uint64(keys[row]) * np.uint64(states) + joins * np.uint64(column[row])] += weights[row]
        for line in range(n_lines):
            for state in range(states):
                total = 0.0
                for own in range(size):
                    n = counts[(line * size + own) * states + state]
                    if n > 0:
                        out[i] += math.lgamma(n + 1 / size) - math.lgamma(1 / size) if bayes else n * math.log(n)
                        total += n
                if total > 0:
                    out[i] -= math.lgamma(total + 1) if bayes else total * math.log(total)
    return out


@kernel
def _leads_to(edges: np.ndarray, start: int, goal: int, seen: np.ndarray) -> bool:
    """Whether a path other than a direct edge leads from ``start`` to ``goal``. Marks the ancestors that it visits."""
    waiting, n = np.empty(len(edges), np.int64), 1
    waiting[0] = goal
    while n:
        node, n = waiting[n - 1], n - 1
        for parent in range(len(edges)):
            if edges[node, parent] and not seen[parent] and (node != goal or parent != start):
                if parent == start:
                    return True
                seen[parent], waiting[n], n = True, parent, n + 1
    return False


@kernel
def best_move(gains: np.ndarray, edges: np.ndarray, blocked: np.ndarray) -> tuple[int, int, int]:
    """The move that gains most and makes no cycle, as its kind, child and parent; the kind is -1 if none gains.

    ``edges[child, parent]`` marks an edge, and ``gains`` is for adding it or, if it is there, for removing it. Moves
    found to make a cycle are noted in ``blocked``, which holds until an edge is removed.
    """
    n = len(edges)
    best, choice = np.full(n, 1e-7), np.full(n, -1)
    pending = range(n)
    while True:
        for child in pending:
            best[child], choice[child] = 1e-7, -1
            for parent in range(n):
                gain = gains[child, parent]
                if edges[child, parent]:
                    if (
                        gains[parent, child] > 0
                        and not blocked[child, parent]
                        and gain + gains[parent, child] > best[child] + 1e-9
                    ):
                        best[child], choice[child] = gain + gains[parent, child], REVERSE * n + parent
                    elif gain > best[child] + 1e-9:
                        best[child], choice[child] = gain, REMOVE * n + parent
                elif gain > best[child] + 1e-9 and not (blocked[child, parent] or edges[parent, child]):
                    best[child], choice[child] = gain, ADD * n + parent
        child = 0
        for other in range(n):
            child = other if best[other] > best[child] + 1e-9 else child
        kind, parent = choice[child] // n, choice[child] % n
        start, goal = (child, parent) if kind == ADD else (parent, child)
        if kind < 0 or kind == REMOVE or not _leads_to(edges, start, goal, np.zeros(n, np.bool_)):
            return kind, child, parent
        blocked[child, parent], pending = True, range(child, child + 1)
