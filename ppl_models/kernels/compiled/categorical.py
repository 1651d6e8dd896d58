"""Independent categorical columns, with one state to a lane. ``kernels.categorical`` states the layout."""

from typing import Any

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import aligned_zeros, load8, store8

_BLOCK = 64  # rows


@kernel
def _find_entries(cells: np.ndarray, offsets: np.ndarray, spare: int, out: np.ndarray) -> None:
    """Each cell's entry in the table. A gap points past the end, at one of eight spare rows."""
    for i in range(len(cells)):
        out[i] = np.int32(spare + i % 8 if np.isnan(cells[i]) else cells[i] + offsets[i])


@kernel
def _workspace(x: np.ndarray, starts: np.ndarray, states: int) -> Any:
    """A table for each eight states, one block's values for them, and what ``_find_entries`` needs."""
    offsets = np.empty((_BLOCK, x.shape[1]))
    for row in range(_BLOCK):
        for j in range(x.shape[1]):
            offsets[row, j] = starts[j]
    table = aligned_zeros((states + 7) // 8 * (starts[-1] + 8), 8)
    return table, aligned_zeros(_BLOCK, 8), offsets.ravel(), np.empty(offsets.size, np.int32)


@kernel
def log_density(x: np.ndarray, starts: np.ndarray, log_probs: np.ndarray, out: np.ndarray) -> None:
    (n, d), states, spare = x.shape, len(log_probs), starts[-1]
    table, scores, offsets, entries = _workspace(x, starts, states)
    for s in range(states):
        for entry in range(spare):
            table[s // 8 * (spare + 8) + entry, s % 8] = log_probs[s, entry]
    for start in range(0, n, _BLOCK):
        rows = min(_BLOCK, n - start)
        _find_entries(x[start : start + rows].ravel(), offsets, spare, entries)
        for first in range(0, states, 8):
            base = first // 8 * (spare + 8)
            for row in range(rows):
                score = load8(table, spare, 0)
                for j in range(d):
                    score += load8(table, base + entries[np.uint64(row * d + j)], 0)
                store8(scores, row, 0, score)
            for lane in range(min(8, states - first)):
                for row in range(rows):
                    out[np.uint64(first + lane), np.uint64(start + row)] = scores[row, lane]


@kernel
def counts(x: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    (n, d), states, spare = x.shape, len(weights), starts[-1]
    table, shares, offsets, entries = _workspace(x, starts, states)
    for start in range(0, n, _BLOCK):
        rows = min(_BLOCK, n - start)
        _find_entries(x[start : start + rows].ravel(), offsets, spare, entries)
        for first in range(0, states, 8):
            base = first // 8 * (spare + 8)
            for lane in range(min(8, states - first)):
                for row in range(rows):
                    shares[row, lane] = weights[np.uint64(first + lane), np.uint64(start + row)]
            for row in range(rows):
                share = load8(shares, row, 0)
                for j in range(d):
                    entry = base + entries[np.uint64(row * d + j)]
                    store8(table, entry, 0, load8(table, entry, 0) + share)
    for s in range(states):
        for entry in range(spare):
            out[s, entry] = table[s // 8 * (spare + 8) + entry, s % 8]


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
