"""Gaussians with a full covariance. ``kernels.gaussian`` states the formulas.

Rows travel ``WIDTH`` at a time, sorted by their number of gaps. Each lane factorises the precision of its own gaps,
so the cost is the same whether the rows share a pattern or not.
"""

import math
from typing import Any

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import WIDTH, gather, get, if_at_least, log, new_tile, put, splat, sqrt, total

_BLOCK = 4  # tiles whose products are summed before the lanes are added up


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
def _cholesky(a: np.ndarray, m: int) -> None:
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
def _invert(a: np.ndarray, m: int) -> None:
    """Replace the result of ``_cholesky`` by the inverse of the factor."""
    for j in range(m):
        for i in range(j + 1, m):
            value = splat(0.0)
            for k in range(j, i):
                value -= get(a, i * m + k) * get(a, k * m + j)
            put(a, i * m + j, value * get(a, i * m + i))


@kernel
def _condition(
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
    _cholesky(factor, m)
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
def _workspace(gaps: Any, d: int) -> Any:
    most = gaps[2].shape[1]
    return new_tile(most * most), new_tile(most), np.empty(d)


@kernel
def _patch(tile: np.ndarray, offset: int, rows: np.ndarray, gaps: Any, shift: np.ndarray) -> None:
    """Write the conditional deviations over the gaps in a tile."""
    _, counts, holes = gaps
    for lane in range(len(rows)):
        for a in range(counts[rows[lane]]):
            tile[offset + holes[rows[lane], a], lane] = shift[a, lane]


@kernel
def _weighted_rows(order: np.ndarray, weights: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Those of ``order`` whose weight is not zero."""
    found = 0
    for row in order:
        room[found] = row
        found += weights[row] != 0
    return room[:found]


@kernel
def log_density(
    x: np.ndarray, gaps: Any, means: np.ndarray, roots: np.ndarray, precisions: np.ndarray, out: np.ndarray
) -> None:
    n, d = x.shape
    order, counts, _ = gaps
    sharing = len(means) // len(roots)
    raw, centred, scores, work = new_tile(d), new_tile(d), new_tile(2), _workspace(gaps, d)
    constants = np.full(len(roots), -0.5 * d * math.log(2 * math.pi))
    for r in range(len(roots)):
        for j in range(d):
            constants[r] += np.log(abs(roots[r, j, j]))
    for start in range(0, n, WIDTH):
        rows = order[start : start + WIDTH]
        gather(x, rows, raw, 0)
        for lane in range(len(rows)):
            scores[1, lane] = 0.5 * counts[rows[lane]] * math.log(2 * math.pi)
        for s in range(len(means)):
            r = s // sharing
            score = get(scores, 1) + constants[r]
            for j in range(d):
                put(centred, j, get(raw, j) - means[s, j])
            if counts[rows[-1]]:
                m = _condition(x, rows, gaps, means[s], precisions[r], x[:0], work)
                _patch(centred, 0, rows, gaps, work[1])
                for first in range(0, m, 3):  # three pivots to a logarithm: few calls, and no overflow
                    product = splat(1.0)
                    for a in range(first, min(first + 3, m)):
                        product *= get(work[0], a * m + a)
                    score += log(product)
            distance = splat(0.0)
            for j in range(0, d - 1, 2):  # two whitened coordinates at once, to halve the loads
                left, right = roots[r, j, j] * get(centred, j), splat(0.0)
                for i in range(j + 1, d):
                    value = get(centred, i)
                    left += roots[r, np.uint64(i), j] * value
                    right += roots[r, np.uint64(i), j + 1] * value
                distance += left * left + right * right
            if d % 2:
                last = roots[r, d - 1, d - 1] * get(centred, d - 1)
                distance += last * last
            # A row with nothing observed scores exactly zero.
            put(scores, 0, if_at_least(get(scores, 1), 0.5 * (d - 0.5) * math.log(2 * math.pi), 0.0, score - 0.5 * distance))
            for lane in range(len(rows)):
                out[s, np.uint64(rows[lane])] = scores[0, lane]


@kernel
def _add_gap_covariance(
    rows: np.ndarray, gaps: Any, weights: np.ndarray, factor: np.ndarray, m: int, room: np.ndarray, out: np.ndarray
) -> None:
    _, counts, holes = gaps
    _invert(factor, m)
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


@kernel
def moments(
    x: np.ndarray,
    gaps: Any,
    weights: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    n, d = x.shape
    count, first, second = out
    centred, shares, room, work = new_tile(_BLOCK * d), new_tile(_BLOCK), new_tile(d + _BLOCK), _workspace(gaps, d)
    kept = np.empty(n, np.int64)
    for s in range(len(means)):
        active = _weighted_rows(gaps[0], weights[s], kept)
        for start in range(0, len(active), _BLOCK * WIDTH):
            tiles = min(_BLOCK, (len(active) - start + WIDTH - 1) // WIDTH)
            for t in range(tiles):
                rows = active[start + t * WIDTH : start + (t + 1) * WIDTH]
                put(shares, t, 0.0)
                for lane in range(len(rows)):
                    shares[t, lane] = weights[s, np.uint64(rows[lane])]
                gather(x, rows, centred, t * d)
                for j in range(d):  # the test clears what earlier rows left in unused lanes
                    put(centred, t * d + j, if_at_least(0.0, get(shares, t), 0.0, get(centred, t * d + j) - means[s, j]))
                if gaps[1][rows[-1]]:
                    precision = precisions[s * len(precisions) // len(means)]
                    m = _condition(x, rows, gaps, means[s], precision, x[:0], work)
                    _patch(centred, t * d, rows, gaps, work[1])
                    _add_gap_covariance(rows, gaps, weights[s], work[0], m, room, second[s])
                count[s] += total(get(shares, t))
            for i in range(d):
                column = splat(0.0)
                for t in range(tiles):
                    put(room, t, get(shares, t) * get(centred, t * d + i))
                    column += get(room, t)
                first[s, i] += total(column)
                for j in range(i + 1):
                    product = splat(0.0)
                    for t in range(tiles):
                        product += get(room, t) * get(centred, t * d + j)
                    second[s, i, j] += total(product)
        for i in range(d):
            for j in range(i):
                second[s, j, i] = second[s, i, j]


@kernel
def fill(
    x: np.ndarray,
    gaps: Any,
    weights: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray,
    noise: np.ndarray,
    out: np.ndarray,
) -> None:
    order, counts, holes = gaps
    work, kept = _workspace(gaps, x.shape[1]), np.empty(len(x), np.int64)
    complete = 0
    for count in counts:
        complete += count == 0
    for s in range(len(means)):
        active = _weighted_rows(order[complete:], weights[s], kept)
        for start in range(0, len(active), WIDTH):
            rows = active[start : start + WIDTH]
            _condition(x, rows, gaps, means[s], precisions[s * len(precisions) // len(means)], noise, work)
            for lane in range(len(rows)):
                row = rows[lane]
                for a in range(counts[row]):
                    out[row, holes[row, a]] += weights[s, row] * (means[s, holes[row, a]] + work[1][a, lane])


@kernel
def precision_roots(covariances: np.ndarray, out: np.ndarray) -> None:
    # One matrix to a lane. Reversing both axes turns the inverse of the covariance's factor into the precision's.
    n, d, _ = covariances.shape
    a = new_tile(d * d)
    for start in range(0, n, WIDTH):
        lanes = min(WIDTH, n - start)
        for i in range(d):
            for lane in range(lanes):
                for j in range(i + 1):
                    a[i * d + j, lane] = covariances[start + lane, d - 1 - i, d - 1 - j]
        _cholesky(a, d)
        _invert(a, d)
        for i in range(d):
            for lane in range(lanes):
                for j in range(i + 1):
                    out[start + lane, i, j] = a[(d - 1 - j) * d + d - 1 - i, lane]


@kernel
def colour(white: np.ndarray, states: np.ndarray, means: np.ndarray, uppers: np.ndarray) -> np.ndarray:
    n, d = white.shape
    out, tile, queues = np.empty((n, d)), new_tile(d), np.empty((len(means), WIDTH), np.int64)
    waiting = np.zeros(len(means), np.int64)
    for step in range(n + len(means)):  # a state's rows queue until they fill a tile; the last steps empty the queues
        s = states[step] if step < n else step - n
        if step < n:
            queues[s, waiting[s]] = step
            waiting[s] += 1
        if waiting[s] == WIDTH or step >= n:
            gather(white, queues[s, : waiting[s]], tile, 0)
            for i in range(d):
                value = splat(means[s, i])
                for j in range(i, d):
                    value += uppers[s, i, np.uint64(j)] * get(tile, j)
                put(tile, i, value)
            for lane in range(waiting[s]):
                for j in range(d):
                    out[np.uint64(queues[s, lane]), j] = tile[j, lane]
            waiting[s] = 0
    return out
