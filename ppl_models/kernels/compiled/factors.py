"""Work on a factor graph that looks at one variable at a time: Gibbs sampling and the pseudo-likelihood."""

import math
from typing import Any

import numpy as np

from ppl_models.kernels.compiled import bare_kernel, kernel
from ppl_models.kernels.compiled.uniforms import uniform_at


@kernel
def strides(sizes: np.ndarray, bounds: np.ndarray, scopes: np.ndarray) -> np.ndarray:
    out = np.ones(len(scopes), np.int64)
    for f in range(len(bounds) - 1):
        for i in range(bounds[f + 1] - 2, bounds[f] - 1, -1):
            out[i] = out[i + 1] * sizes[scopes[i + 1]]
    return out


@kernel
def ancestral(bounds: np.ndarray, scopes: np.ndarray, order: np.ndarray, marked: np.ndarray) -> np.ndarray:
    out = marked.copy()
    for v in order[::-1]:
        for i in range(bounds[v], bounds[v + 1] if out[v] else 0):
            out[scopes[i]] = True
    return out


@bare_kernel
def _locate(graph: Any, states: np.ndarray, entries: np.ndarray) -> None:
    """Where each factor's table is read."""
    sizes, _, bounds, scopes, starts = graph
    for f in range(len(entries)):
        shift = 0
        for i in range(bounds[f], bounds[f + 1]):
            v = np.uint64(scopes[np.uint64(i)])
            shift = shift * sizes[v] + np.int64(states[v])
        entries[f] = starts[f] + shift


@bare_kernel
def _conditional(v: int, now: int, incidence: Any, entries: Any, logs: Any, beta: float, probs: Any) -> float:
    """Turn ``probs`` from log likelihoods into v's distribution given the rest. Return the log of its entry ``now``."""
    first, factors, steps = incidence
    high, total = -math.inf, 0.0
    for state in range(len(probs)):
        logit = 0.0
        for i in range(np.uint64(first[v]), np.uint64(first[v + 1])):
            logit += logs[np.uint64(entries[np.uint64(factors[i])] + (state - now) * steps[i])]
        probs[state] += beta * logit
        high = max(high, probs[state])
    own = probs[now] - high
    for state in range(len(probs)):
        probs[state] = math.exp(probs[state] - high) if probs[state] < high else 1.0
        total += probs[state]
    for state in range(len(probs)):
        probs[state] /= total
    return own - math.log(total)


@kernel
def gibbs(graph: Any, incidence: Any, logs: Any, free: Any, field: Any, beta: float, seed: int, chains: Any) -> Any:
    """One sweep of each chain over its row of ``free``, or the only one. Return its log potential before the sweep.

    ``chains`` is their states, and for each a tally of the states' probabilities and one of the entries that are read.
    The tallies may have no columns.
    """
    (sizes, firsts), (first, factors, steps), (states, marginals, counts) = graph[:2], incidence, chains
    entries, room, before = np.empty(len(graph[2]) - 1, np.int64), np.empty(sizes.max()), np.zeros(len(states))
    for chain in range(len(states)):
        _locate(graph, states[chain], entries)
        for entry in entries:
            before[chain] += logs[entry]
            if counts.shape[1]:
                counts[chain, entry] += 1
        for v in range(len(sizes)):
            if not free[chain % len(free), v]:
                continue
            probs, now, new = room[: sizes[v]], np.int64(states[chain, v]), 0
            for state in range(sizes[v]):
                probs[state] = field[firsts[v] + state]
            _conditional(v, now, incidence, entries, logs, beta, probs)
            left = uniform_at(seed, chain * len(sizes) + v)
            for state in range(sizes[v]):
                new, left = state if left >= 0 and probs[state] > 0 else new, left - probs[state]
                if marginals.shape[1]:
                    marginals[chain, firsts[v] + state] += probs[state]
            states[chain, v] = new
            for i in range(first[v], first[v + 1] if new != now else 0):
                entries[factors[i]] += (new - now) * steps[i]
    return before


@kernel
def pseudo_likelihood(graph: Any, incidence: Any, logs: np.ndarray, x: np.ndarray, weights: np.ndarray) -> tuple:
    """The weighted sum, over complete rows and their cells, of log p(cell | the others); and its gradient."""
    sizes, (first, factors, steps) = graph[0], incidence
    entries, room = np.empty(len(graph[2]) - 1, np.int64), np.empty(sizes.max())
    total, slopes = 0.0, np.zeros(len(logs))
    for row in range(len(x)):
        _locate(graph, x[row], entries)
        for v in range(len(sizes)):
            probs, now = room[: sizes[v]], np.int64(x[row, v])
            for state in range(sizes[v]):
                probs[state] = 0.0
            total += weights[row] * _conditional(v, now, incidence, entries, logs, 1.0, probs)
            for state in range(sizes[v]):
                slope = weights[row] * ((state == now) - probs[state])
                for i in range(np.uint64(first[v]), np.uint64(first[v + 1])):
                    slopes[np.uint64(entries[np.uint64(factors[i])] + (state - now) * steps[i])] += slope
    return total, slopes
