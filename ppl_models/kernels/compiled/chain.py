"""The recursions of a hidden Markov model. ``kernels.chain`` states the contract.

The scaled route works on probabilities, eight states at a time. What underflows there is negligible as long as every
state's predicted probability exceeds ``_SAFE``. Where that fails, the route in logarithms takes over.
"""

from typing import Any

import numba
import numpy as np

from ppl_models.kernels.compiled import bare_kernel, kernel
from ppl_models.kernels.compiled.lanes import (
    WIDTH,
    aligned_zeros,
    exp,
    if_at_least,
    load8,
    new_tile,
    put,
    read,
    splat,
    store8,
    write,
)

SCORE, FILTER, SMOOTH, DRAW, BEST = range(5)
_SAFE, _RESCALE, _NEGLIGIBLE, _BLOCK = 1e-100, 1e-30, 1e-21, 32


@kernel
def _to_odds(table: np.ndarray, odds: np.ndarray, tops: np.ndarray) -> None:
    """Each step's emissions as a row of ratios to the largest, whose logarithm goes to ``tops``."""
    k, n = table.shape
    tile = new_tile(k)
    for start in range(0, n, WIDTH):
        top = splat(-1e308)
        for i in range(k):
            value = read(table, i, start)
            top = if_at_least(top, value, top, value)
        write(tops, 0, start, top)
        for i in range(k):
            behind = read(table, i, start) - top
            put(tile, i, if_at_least(-600.0, behind, 0.0, exp(behind)))
        for i in range(k):
            for lane in range(min(WIDTH, n - start)):
                odds[np.uint64(start + lane), i] = tile[i, lane]


@numba.njit(inline="always")
def _times(vectors: np.ndarray, t: Any, matrix: np.ndarray, k: int, j: int) -> Any:
    """``vectors[t] @ matrix[:, j : j + 8]``, in four sums that do not wait for each other."""
    a = vectors[t, 0] * load8(matrix, 0, j)
    b = vectors[t, 1] * load8(matrix, 1, j)
    if k > 2:
        c = vectors[t, 2] * load8(matrix, 2, j)
        d = vectors[t, 3] * load8(matrix, 3, j)
        for i in range(4, k, 4):
            a += vectors[t, np.uint64(i)] * load8(matrix, i, j)
            b += vectors[t, np.uint64(i + 1)] * load8(matrix, i + 1, j)
            c += vectors[t, np.uint64(i + 2)] * load8(matrix, i + 2, j)
            d += vectors[t, np.uint64(i + 3)] * load8(matrix, i + 3, j)
        a, b = a + c, b + d
    return a + b


@bare_kernel
def _forward(
    odds: np.ndarray,
    tops: np.ndarray,
    moves: np.ndarray,
    k: int,
    bounds: np.ndarray,
    alpha: np.ndarray,
    scores: np.ndarray,
) -> bool:
    """Return whether the result is exact. A rescaled step has its ``odds`` rescaled too."""
    width, risky = odds.shape[1], False
    for i in range(k):
        for j in range(k):
            risky |= moves[i, j] < _SAFE
    for s in range(len(scores)):
        score, mass = 0.0, 1.0
        for step in range(bounds[s], bounds[s + 1]):
            t = np.uint64(step)
            for j in range(0, width, 8):
                if step == bounds[s]:
                    store8(alpha, step, j, load8(odds, step, j))
                    continue
                predicted = _times(alpha, np.uint64(step - 1), moves, k, j)
                if risky:
                    store8(alpha, step, j, predicted)
                    for i in range(j, min(j + 8, k)):
                        if alpha[t, np.uint64(i)] < _SAFE * mass:
                            return False
                store8(alpha, step, j, predicted * load8(odds, step, j))
            mass = 0.0
            for i in range(k):
                mass += alpha[t, i]
            score += tops[0, t]
            if not _RESCALE < mass < 1 / _RESCALE:
                if not 0 < mass < np.inf:
                    return False
                for j in range(0, width, 8):
                    store8(alpha, step, j, load8(alpha, step, j) * (1 / mass))
                    store8(odds, step, j, load8(odds, step, j) * (1 / mass))
                score, mass = score + np.log(mass), 1.0
        scores[s] = score + np.log(mass)
    return True


@bare_kernel
def _backward(
    odds: np.ndarray,
    alpha: np.ndarray,
    back: np.ndarray,
    bounds: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Write the smoothed shares to ``table``. ``odds`` become each share over its prediction, or zero at a start."""
    k, width = len(table), odds.shape[1]
    for s in range(len(weights)):
        end, least = bounds[s + 1] - 1, _NEGLIGIBLE * abs(weights[s])
        mass = 0.0
        for i in range(k):
            mass += alpha[end, i]
        scale = weights[s] / mass
        for step in range(end, bounds[s] - 1, -1):
            for j in range(0, width, 8):
                if step == end:
                    store8(shares, 0, j, load8(alpha, step, j) * scale)
                    store8(odds, step, j, load8(odds, step, j) * scale)
                else:
                    beta = _times(odds, np.uint64(step + 1), back, k, j)
                    store8(shares, 0, j, load8(alpha, step, j) * beta)
                    store8(odds, step, j, load8(odds, step, j) * beta)
            for i in range(k):
                table[i, np.uint64(step)] = shares[0, i] if abs(shares[0, i]) > least else 0.0
        for j in range(width):
            odds[bounds[s], j] = 0.0


@kernel
def _add_pairs(alpha: np.ndarray, ratios: np.ndarray, k: int, out: np.ndarray) -> None:
    """``out += alpha[:-1].T @ ratios[1:]``."""
    for start in range(1, len(alpha), _BLOCK):
        for i in range(0, k, 4):
            for j in range(0, k, 8):
                a, b, c, d = load8(out, i, j), load8(out, i + 1, j), load8(out, i + 2, j), load8(out, i + 3, j)
                for step in range(start, min(start + _BLOCK, len(alpha))):
                    value, t = load8(ratios, step, j), np.uint64(step - 1)
                    a += alpha[t, np.uint64(i)] * value
                    b += alpha[t, np.uint64(i + 1)] * value
                    c += alpha[t, np.uint64(i + 2)] * value
                    d += alpha[t, np.uint64(i + 3)] * value
                for offset, sums in enumerate((a, b, c, d)):
                    store8(out, i + offset, j, sums)


@numba.njit(inline="always")
def _log_times(logs: np.ndarray, t: Any, matrix: np.ndarray, best: bool, out: np.ndarray) -> None:
    """``logs[t] @ matrix`` with sums for products, and maxima or log-sum-exps for sums."""
    k = len(matrix)
    for j in range(k):
        out[j] = logs[t, 0] + matrix[0, j]
    for i in range(1, k):
        here = logs[t, np.uint64(i)]
        for j in range(k):
            value = here + matrix[np.uint64(i), j]
            out[j] = value if value > out[j] else out[j]
    for j in range(0 if best else k):
        mass = 0.0
        for i in range(k):
            if logs[t, i] + matrix[i, j] > out[j] - 40:
                mass += np.exp(logs[t, i] + matrix[i, j] - out[j])
        out[j] += np.log(mass)


@kernel
def _log_total(logs: np.ndarray) -> float:
    top, mass = -1e308, 0.0
    for value in logs:
        top = max(top, value)
    for value in logs:
        mass += np.exp(value - top)
    return top + np.log(mass)


@bare_kernel
def _log_forward(
    table: np.ndarray,
    moves: np.ndarray,
    bounds: np.ndarray,
    best: bool,
    alpha: np.ndarray,
    scores: np.ndarray,
    ahead: np.ndarray,
) -> None:
    k = len(table)
    for s in range(len(scores)):
        score = 0.0
        for i in range(k):
            ahead[i] = 0.0
        for step in range(bounds[s], bounds[s + 1]):
            t, top = np.uint64(step), -np.inf
            if step > bounds[s]:
                _log_times(alpha, np.uint64(step - 1), moves, best, ahead)
            for i in range(k):
                ahead[i] += table[i, t]
                top = top if ahead[i] <= top else ahead[i]
            for i in range(k):
                alpha[t, i] = ahead[i] - top if top > -np.inf else 0.0
            score += top
        scores[s] = score + _log_total(alpha[bounds[s + 1] - 1, :k])


@kernel
def _log_backward(
    table: np.ndarray, alpha: np.ndarray, back: np.ndarray, bounds: np.ndarray, weights: np.ndarray, pairs: np.ndarray
) -> None:
    k = len(table)
    beta, later, joint = np.empty(k), np.empty((1, k)), np.empty(k)
    for s in range(len(weights)):
        for i in range(k):
            beta[i] = 0.0
        for t in range(bounds[s + 1] - 1, bounds[s] - 1, -1):
            is_last = t == bounds[s + 1] - 1
            if not is_last:
                _log_times(later, 0, back, False, beta)
            for i in range(k):
                joint[i] = alpha[t, i] + beta[i]
            whole = _log_total(joint)
            for i in range(k):
                share = weights[s] * np.exp(joint[i] - whole) if joint[i] > whole - 48 else 0.0
                for j in range(k if share != 0 and not is_last else 0):
                    if back[j, i] + later[0, j] > beta[i] - 48:
                        pairs[i, j] += share * np.exp(back[j, i] + later[0, j] - beta[i])
                joint[i], table[i, t] = table[i, t] + beta[i] - whole, share
            for i in range(k):
                later[0, i] = joint[i]


@kernel
def _trace_back(
    alpha: np.ndarray,
    back: np.ndarray,
    in_logs: bool,
    bounds: np.ndarray,
    uniforms: np.ndarray,
    path: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Draw each state given the next. Without ``uniforms``, take the most probable."""
    k = len(pairs)
    odds = np.empty(k)
    for s in range(len(bounds) - 1):
        following = -1
        for step in range(bounds[s + 1] - 1, bounds[s] - 1, -1):
            t, state, top = np.uint64(step), 0, -np.inf
            for i in range(k):
                value = alpha[t, i]
                if following >= 0:
                    move = back[np.uint64(following), i]
                    value = value + move if in_logs else value * move
                odds[i] = value
                state, top = (i, value) if value > top else (state, top)
            if len(uniforms):
                mass, state = 0.0, 0
                for i in range(k):
                    mass += np.exp(odds[i] - top) if in_logs else odds[i]
                    odds[i] = mass
                for i in range(k - 1):
                    state += odds[i] <= uniforms[t] * mass
                if following >= 0:
                    pairs[state, following] += 1
            path[t] = following = state


@kernel
def run(
    tables: np.ndarray,
    entries: np.ndarray,
    log_starts: np.ndarray,
    log_moves: np.ndarray,
    bounds: np.ndarray,
    weights: np.ndarray,
    uniforms: np.ndarray,
    mode: int,
    out: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """The first sequence starts from ``entries``. Filtered or smoothed shares overwrite ``tables``."""
    scores, exits, pairs, paths = out
    batch, k, n = tables.shape
    width = (k + 7) // 8 * 8
    odds, alpha, tops = aligned_zeros(0 if mode == BEST else n, width), aligned_zeros(n, width), np.empty((1, n))
    moves, back, sums, log_back = (
        aligned_zeros(width, width),
        aligned_zeros(width, width),
        aligned_zeros(width, width),
        np.empty((k, k)),
    )
    room = aligned_zeros(1, width)
    for b in range(batch):
        table, scaled = tables[b], mode != BEST
        for i in range(k):
            for s in range(len(bounds) - 1):
                table[i, bounds[s]] += log_starts[b, i] if s else entries[b, i]
            for j in range(k):
                log_back[j, i] = log_moves[b, i, j]
                moves[i, j] = back[j, i] = np.exp(log_moves[b, i, j])
        if scaled:
            _to_odds(table, odds, tops)
            scaled = _forward(odds, tops, moves, k, bounds, alpha, scores[b])
        if not scaled:
            _log_forward(table, log_moves[b], bounds, mode == BEST, alpha, scores[b], room[0])
        for t in range(0 if mode == FILTER else n - 1, n):
            whole = alpha[t, :k].sum() if scaled else _log_total(alpha[t, :k])
            for i in range(k):
                table[i, t] = (
                    table[i, t] if mode != FILTER else alpha[t, i] / whole if scaled else np.exp(alpha[t, i] - whole)
                )
                if t == n - 1:
                    exits[b, i] = np.log(alpha[t, i] / whole) if scaled else alpha[t, i] - whole
        if mode == SMOOTH and scaled:
            _backward(odds, alpha, back, bounds, weights, table, room)
            _add_pairs(alpha, odds, k, sums)
            for i in range(width):
                for j in range(width):
                    if i < k and j < k:
                        pairs[b, i, j] = sums[i, j] * moves[i, j]
                    sums[i, j] = 0.0
        elif mode == SMOOTH:
            _log_backward(table, alpha, log_back, bounds, weights, pairs[b])
        elif mode >= DRAW:
            _trace_back(alpha, back if scaled else log_back, not scaled, bounds, uniforms[b], paths[b], pairs[b])
        if not np.isfinite(scores[b].sum()):  # a broken restart must leave nothing in the padding
            odds[:], alpha[:] = 0.0, 0.0


@kernel
def walk(start: np.ndarray, moves: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """State paths, one for each row of ``uniforms``, from cumulative probabilities."""
    paths = np.empty((len(uniforms), uniforms.shape[1]), np.int64)
    for s in range(len(paths)):
        state = 0
        for t in range(paths.shape[1]):
            running = moves[state] if t else start
            point, state = uniforms[s, t] * running[-1], 0
            for i in range(len(start) - 1):
                state += running[i] <= point
            paths[s, t] = state
    return paths
