"""Gaussians with a full covariance. ``kernels.gaussian`` states the formulas."""

import math
from typing import Any

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.gaps import add_gap_covariance, condition, workspace
from ppl_models.kernels.compiled.lanes import (
    WIDTH,
    aligned_zeros,
    gather,
    get,
    if_at_least,
    load8,
    log,
    new_tile,
    put,
    read,
    splat,
    store8,
    write,
)

_BLOCK = 2 * WIDTH  # rows whose products are summed in registers


@kernel
def _weighted_rows(order: np.ndarray, weights: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Those of ``order`` whose weight is not zero."""
    found = 0
    for row in order:
        room[np.uint64(found)] = row
        found += weights[np.uint64(row)] != 0
    return room[:found]


@kernel
def log_density(
    x: np.ndarray, gaps: Any, means: np.ndarray, roots: np.ndarray, precisions: np.ndarray, out: np.ndarray
) -> None:
    n, d = x.shape
    order, counts, holes = gaps
    sharing = len(means) // len(roots)
    raw, centred, scores, work = new_tile(d), new_tile(d), new_tile(2), workspace(gaps, d)
    constants = np.full(len(roots), -0.5 * d * math.log(2 * math.pi))
    for r in range(len(roots)):
        for j in range(d):
            constants[r] += np.log(abs(roots[r, j, j]))
    for start in range(0, n, WIDTH):
        rows = order[start : start + WIDTH]
        gather(x, rows, raw)
        for lane in range(len(rows)):
            scores[1, lane] = 0.5 * counts[rows[lane]] * math.log(2 * math.pi)
        for s in range(len(means)):
            r = s // sharing
            score = get(scores, 1) + constants[r]
            for j in range(d):
                put(centred, j, get(raw, j) - means[s, j])
            if counts[rows[-1]]:
                m = condition(x, rows, gaps, means[s], precisions[r], x[:0], work)
                for lane in range(len(rows)):
                    for a in range(counts[rows[lane]]):
                        centred[np.uint64(holes[rows[lane], a]), lane] = work[1][a, lane]
                for a in range(m):
                    score += log(get(work[0], a * m + a))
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
            put(
                scores,
                0,
                if_at_least(get(scores, 1), 0.5 * (d - 0.5) * math.log(2 * math.pi), 0.0, score - 0.5 * distance),
            )
            for lane in range(len(rows)):
                out[s, np.uint64(rows[lane])] = scores[0, lane]


@kernel
def _add_products(block: np.ndarray, shares: np.ndarray, n: int, out: np.ndarray) -> None:
    """Add the first ``n`` rows' weighted products to the lower triangle of ``out``, and their sum to its last row.

    Eight by eight entries at a time stay in registers.
    """
    width = block.shape[1]
    for j in range(0, width, 8):
        column = load8(out, width, j)
        for row in range(n):
            column += shares[row] * load8(block, row, j)
        store8(out, width, j, column)
        for i in range(j, width, 8):
            a, b, c, d = load8(out, i, j), load8(out, i + 1, j), load8(out, i + 2, j), load8(out, i + 3, j)
            e, f, g, h = load8(out, i + 4, j), load8(out, i + 5, j), load8(out, i + 6, j), load8(out, i + 7, j)
            at, one = np.uint64(i), np.uint64(1)  # unsigned, to spare the check for a negative index
            for row in range(n):
                value = shares[row] * load8(block, row, j)
                a += block[row, at] * value
                b += block[row, at + one] * value
                c += block[row, at + np.uint64(2)] * value
                d += block[row, at + np.uint64(3)] * value
                e += block[row, at + np.uint64(4)] * value
                f += block[row, at + np.uint64(5)] * value
                g += block[row, at + np.uint64(6)] * value
                h += block[row, at + np.uint64(7)] * value
            for offset, sums in enumerate((a, b, c, d, e, f, g, h)):
                store8(out, i + offset, j, sums)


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
    order, counts, holes = gaps
    width = (d + 7) // 8 * 8
    block, shares, sums = aligned_zeros(_BLOCK, width), np.empty(_BLOCK), aligned_zeros(width + 1, width)
    kept, room, work = np.empty(n, np.int64), new_tile(holes.shape[1]), workspace(gaps, d)
    padded = aligned_zeros(1, width)
    for s in range(len(means)):
        active, mean, mass = _weighted_rows(order, weights[s], kept), means[s], 0.0
        for j in range(d):
            padded[0, j] = mean[j]
        for start in range(0, len(active), _BLOCK):
            size = min(_BLOCK, len(active) - start)
            for i in range(size):
                row = active[np.uint64(start + i)]
                shares[i] = weights[s, np.uint64(row)]
                mass += shares[i]
                if (n - row - 1) * d >= width - d:  # the lanes past the row's end, which nothing reads, are inside x
                    for j in range(0, width, 8):
                        store8(block, i, j, load8(x, row, j) - load8(padded, 0, j))
                else:
                    for j in range(d):
                        block[i, j] = x[row, j] - mean[j]
            for first in range(0, size if counts[active[start + size - 1]] else 0, WIDTH):
                rows = active[start + first : start + first + WIDTH]
                m = condition(x, rows, gaps, mean, precisions[s * len(precisions) // len(means)], x[:0], work)
                for lane in range(len(rows)):
                    for a in range(counts[rows[lane]]):
                        block[first + lane, np.uint64(holes[rows[lane], a])] = work[1][a, lane]
                add_gap_covariance(rows, gaps, weights[s], work[0], m, room, sums)
            _add_products(block, shares, size, sums)
        out[0][s] = mass
        for i in range(d):
            out[1][s, i] = sums[width, i]
            for j in range(i + 1):
                out[2][s, i, j] = out[2][s, j, i] = sums[i, j]
        sums[:] = 0.0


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
    work, kept = workspace(gaps, x.shape[1]), np.empty(len(x), np.int64)
    complete = 0
    for count in counts:
        complete += count == 0
    for s in range(len(means)):
        active = _weighted_rows(order[complete:], weights[s], kept)
        for start in range(0, len(active), WIDTH):
            rows = active[start : start + WIDTH]
            condition(x, rows, gaps, means[s], precisions[s * len(precisions) // len(means)], noise, work)
            for lane in range(len(rows)):
                row = rows[lane]
                for a in range(counts[row]):
                    out[row, holes[row, a]] += weights[s, row] * (means[s, holes[row, a]] + work[1][a, lane])


@kernel
def precision_roots(covariances: np.ndarray, out: np.ndarray) -> None:
    # Factorise each covariance as L'L, from the last row of L upwards. The root is the inverse of L.
    d = covariances.shape[1]
    width = (d + WIDTH - 1) // WIDTH * WIDTH
    factor, root = aligned_zeros(d, width), aligned_zeros(d, width)
    for s in range(len(covariances)):
        covariance = covariances[s]
        for i in range(d - 1, -1, -1):
            scale = 0.0
            for j in range(i // WIDTH * WIDTH, -1, -WIDTH):
                value = read(covariance, i, j)
                for k in range(i + 1, d):
                    value -= factor[np.uint64(k), i] * read(factor, k, j)
                if j + WIDTH > i:
                    write(factor, i, j, value)
                    scale = 1 / np.sqrt(factor[i, i])
                write(factor, i, j, value * scale)
        for i in range(d):
            for j in range(0, i + 1, WIDTH):
                value = splat(0.0)
                for k in range(j, i):
                    value -= factor[i, np.uint64(k)] * read(root, k, j)
                write(root, i, j, value * (1 / factor[i, i]))
            root[i, i] = 1 / factor[i, i]
            for j in range(d):
                out[s, i, j] = root[i, j]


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
            gather(white, queues[s, : waiting[s]], tile)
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
