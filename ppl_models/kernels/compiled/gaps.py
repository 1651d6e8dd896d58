"""Conditioning a Gaussian on the observed cells of ``WIDTH`` rows at once.

Rows travel sorted by their number of gaps. Each lane factorises the precision of its own gaps, so the cost is the same
whether the rows share a pattern or not.
"""

from typing import Any

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import get, new_tile, put, splat, sqrt


@kernel
def find_gaps(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows in order of their number of gaps, that number for each row, and the columns of those gaps."""
    n, d = x.shape
    counts = np.zeros(n, np.int64)
    starts = np.zeros(d + 2, np.int64)
    most = 0
    if np.isnan(x.sum()):
        for row in range(n):
            for j in range(d):
                counts[row] += np.isnan(x[row, j])
            starts[counts[row] + 1] += 1
            most = max(most, counts[row])
    order = np.arange(n)
    holes = np.empty((n if most else 0, most + 1), np.int64)
    if most:
        for m in range(d):
            starts[m + 1] += starts[m]
        for row in range(n):
            order[starts[counts[row]]] = row
            starts[counts[row]] += 1
            found = 0
            for j in range(d):
                holes[row, found] = j
                found += np.isnan(x[row, j])
    return order, counts, holes


@kernel
def cholesky(a: np.ndarray, m: int) -> None:
    """Replace the lower triangle of each lane's m by m matrix by its Cholesky factor, with the diagonal inverted."""
    for j in range(m):
        pivot = get(a, j * m + j)
        for k in range(j):
            pivot -= get(a, j * m + k) * get(a, j * m + k)
        scale = 1.0 / sqrt(pivot)
        put(a, j * m + j, scale)
        for i in range(j + 1, m):
            value = get(a, i * m + j)
            for k in range(j):
                value -= get(a, i * m + k) * get(a, j * m + k)
            put(a, i * m + j, value * scale)


@kernel
def invert(a: np.ndarray, m: int) -> None:
    """Replace the result of ``cholesky`` by the inverse of the factor."""
    for j in range(m):
        for i in range(j + 1, m):
            value = splat(0.0)
            for k in range(j, i):
                value -= get(a, i * m + k) * get(a, k * m + j)
            put(a, i * m + j, value * get(a, i * m + i))


@kernel
def condition(
    x: np.ndarray, rows: np.ndarray, gaps: Any, mean: np.ndarray, precision: np.ndarray, noise: np.ndarray, work: Any
) -> int:
    """Condition one state on each of ``rows``, and return the most gaps that any of them has.

    Afterwards ``work`` holds the factor of the gaps' precision, and the gaps' deviations from ``mean``: their
    expectation, or a draw if ``noise`` has rows.
    """
    _, counts, holes = gaps
    factor, shift, deviation = work
    m = counts[rows[-1]]
    for a in range(m):
        put(shift, a, 0.0)
        for b in range(a + 1):
            put(factor, a * m + b, 1.0 if a == b else 0.0)
    for lane in range(len(rows)):
        row = rows[lane]
        for j in range(len(mean)):
            value = x[row, j] - mean[j]
            deviation[j] = 0.0 if np.isnan(value) else value
        for a in range(counts[row]):
            hole = np.uint64(holes[row, a])
            pull = 0.0
            for j in range(len(mean)):
                pull -= precision[hole, j] * deviation[j]
            shift[a, lane] = pull
            for b in range(a + 1):
                factor[np.uint64(a * m + b), lane] = precision[hole, np.uint64(holes[row, b])]
    cholesky(factor, m)
    for a in range(m):
        solved = get(shift, a)
        for b in range(a):
            solved -= get(factor, a * m + b) * get(shift, b)
        put(shift, a, solved * get(factor, a * m + a))
    if len(noise):
        for lane in range(len(rows)):
            for a in range(counts[rows[lane]]):
                shift[a, lane] += noise[rows[lane], holes[rows[lane], a]]
    for a in range(m - 1, -1, -1):
        solved = get(shift, a)
        for b in range(a + 1, m):
            solved -= get(factor, b * m + a) * get(shift, b)
        put(shift, a, solved * get(factor, a * m + a))
    return m


@kernel
def workspace(gaps: Any, d: int) -> Any:
    most = gaps[2].shape[1]
    return new_tile(most * most), new_tile(most), np.empty(d)


@kernel
def add_gap_covariance(
    rows: np.ndarray, gaps: Any, weights: np.ndarray, factor: np.ndarray, m: int, room: np.ndarray, out: np.ndarray
) -> None:
    _, counts, holes = gaps
    invert(factor, m)
    for a in range(m):
        for b in range(a + 1):
            value = splat(0.0)
            for k in range(a, m):
                value += get(factor, k * m + a) * get(factor, k * m + b)
            put(room, b, value)
        for lane in range(len(rows)):
            row = rows[lane]
            if a < counts[row]:
                for b in range(a + 1):
                    out[np.uint64(holes[row, a]), np.uint64(holes[row, b])] += weights[row] * room[b, lane]
