"""Independent categorical columns, with one state to a lane. ``kernels.categorical`` states the layout."""

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import WIDTH, get, new_tile, put, splat


@kernel
def _entries(x: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each cell's entry in the table. A gap points one past the end, at a spare row."""
    out = np.empty(x.shape, np.int32)
    for row in range(len(x)):
        for j in range(x.shape[1]):
            out[row, j] = starts[-1] if np.isnan(x[row, j]) else starts[j] + np.int32(x[row, j])
    return out


@kernel
def log_density(x: np.ndarray, starts: np.ndarray, log_probs: np.ndarray, out: np.ndarray) -> None:
    entries, table, scores = _entries(x, starts), new_tile(starts[-1] + 1), new_tile(WIDTH)
    for first in range(0, len(log_probs), WIDTH):
        lanes = min(WIDTH, len(log_probs) - first)
        for lane in range(lanes):
            for entry in range(starts[-1]):
                table[entry, lane] = log_probs[first + lane, entry]
        for start in range(0, len(x), WIDTH):
            rows = min(WIDTH, len(x) - start)
            for row in range(rows):
                score = splat(0.0)
                for j in range(x.shape[1]):
                    score += get(table, entries[np.uint64(start + row), j])
                put(scores, row, score)
            for lane in range(lanes):
                for row in range(rows):
                    out[np.uint64(first + lane), np.uint64(start + row)] = scores[row, lane]


@kernel
def counts(x: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    entries = _entries(x, starts)
    for first in range(0, len(weights), WIDTH):
        lanes = min(WIDTH, len(weights) - first)
        table, shares = new_tile(starts[-1] + 1), new_tile(WIDTH)
        for start in range(0, len(x), WIDTH):
            rows = min(WIDTH, len(x) - start)
            for lane in range(lanes):
                for row in range(rows):
                    shares[row, lane] = weights[np.uint64(first + lane), np.uint64(start + row)]
            for row in range(rows):
                share = get(shares, row)
                for j in range(x.shape[1]):
                    entry = entries[np.uint64(start + row), j]
                    put(table, entry, get(table, entry) + share)
        for lane in range(lanes):
            for entry in range(starts[-1]):
                out[first + lane, entry] = table[entry, lane]


@kernel
def draw(probs: np.ndarray, starts: np.ndarray, states: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    out = np.empty_like(uniforms)
    for row in range(len(states)):
        for j in range(len(starts) - 1):
            running, passed = 0.0, 0
            for entry in range(starts[j], starts[j + 1] - 1):
                running += probs[np.uint64(states[row]), np.uint64(entry)]
                passed += running <= uniforms[row, j]
            out[row, j] = passed
    return out


@kernel
def fill(x: np.ndarray, starts: np.ndarray, probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = x.copy()
    for row in range(len(x)):
        for j in range(x.shape[1]):
            if np.isnan(x[row, j]):
                highest = -1.0
                for entry in range(starts[j], starts[j + 1]):
                    probability = 0.0
                    for k in range(weights.shape[1]):
                        probability += weights[row, k] * probs[np.uint64(entry), k]
                    if probability > highest:
                        highest, out[row, j] = probability, entry - starts[j]
    return out
