"""Gaussians with independent columns. ``kernels.diagonal`` states the formulas."""

import math

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import WIDTH, get, if_at_least, new_tile, put, read, splat, total, write

_BLOCK = 8  # tiles whose terms are summed before the lanes are added up


@kernel
def _load(x: np.ndarray, start: int, tile: np.ndarray, offset: int) -> None:
    for j in range(x.shape[1]):
        for lane in range(min(WIDTH, len(x) - start)):
            tile[np.uint64(offset + j), lane] = x[np.uint64(start + lane), j]


@kernel
def log_density(x: np.ndarray, means: np.ndarray, log_variances: np.ndarray, out: np.ndarray) -> None:
    n, d = x.shape
    raw = new_tile(d)
    constants, precisions = np.empty(means.shape), np.empty(means.shape)
    for s in range(len(means)):
        for j in range(d):
            constants[s, j] = -math.log(2 * math.pi) - log_variances[s, j]
            precisions[s, j] = np.exp(-log_variances[s, j])
    for start in range(0, n, WIDTH):
        _load(x, start, raw, 0)
        for s in range(len(means)):
            score = splat(0.0)
            for j in range(d):
                value = get(raw, j) - means[s, j]
                score += if_at_least(value, value, constants[s, j] - precisions[s, j] * value * value, 0.0)
            write(out, s, start, 0.5 * score)


@kernel
def moments(x: np.ndarray, weights: np.ndarray, means: np.ndarray, out: np.ndarray) -> None:
    n, d = x.shape
    raw, shares = new_tile(_BLOCK * d), new_tile(_BLOCK)
    for start in range(0, n, _BLOCK * WIDTH):
        tiles = min(_BLOCK, (n - start + WIDTH - 1) // WIDTH)
        for t in range(tiles):
            _load(x, start + t * WIDTH, raw, t * d)
        for s in range(len(means)):
            for t in range(tiles):
                put(shares, t, read(weights, s, start + t * WIDTH))
            for j in range(d):
                count, first, second = splat(0.0), splat(0.0), splat(0.0)
                for t in range(tiles):
                    value = get(raw, t * d + j) - means[s, j]
                    share = if_at_least(value, value, get(shares, t), 0.0)
                    value = if_at_least(value, value, value, 0.0)
                    count += share
                    first += share * value
                    second += share * value * value
                out[0, s, j] += total(count)
                out[1, s, j] += total(first)
                out[2, s, j] += total(second)


@kernel
def column_moments(x: np.ndarray, weights: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted sums of each column's deviations and of their squares, for wide rows without gaps."""
    first, second = np.zeros(len(origin)), np.zeros(len(origin))
    for row in range(len(x)):
        for j in range(len(origin)):
            value = x[row, j] - origin[j]
            first[j] += weights[row] * value
            second[j] += weights[row] * value * value
    return first, second
