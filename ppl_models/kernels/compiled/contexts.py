"""Walking a tree of contexts, and the lattice of its states that gaps open up. See ``kernels.contexts``."""

from typing import Any

import numpy as np

from ppl_models.kernels.compiled import kernel


@kernel
def _follow(tree: Any, slots: np.ndarray, node: int, symbol: int) -> tuple[int, float, int]:
    """A step's slot or -1, the log of its frozen factor, and the next node."""
    slot, offset, top = -1, 0.0, len(tree.links) + 1 - len(slots)
    while True:
        low, high = tree.firsts[node], tree.firsts[node + 1]
        entry, above = low, high
        while entry < above:
            middle = (entry + above) // 2
            entry, above = (middle + 1, above) if tree.symbols[middle] < symbol else (entry, middle)
        found = entry < high and tree.symbols[entry] == symbol
        if node >= top:
            slot = slots[node - top] + (entry if found else high) - low
        if found:
            return slot, offset + tree.log_probs[entry], tree.targets[entry]
        if tree.links[node] < 0:  # past the last position
            return -1, -np.inf, node
        offset, node = offset + tree.log_backoffs[node], tree.links[node]


@kernel
def every_step(tree: Any, slots: np.ndarray, out: tuple[np.ndarray, np.ndarray, np.ndarray]) -> None:
    for node in range(len(tree.links)):
        for symbol in range(out[0].shape[1]):
            out[0][node, symbol], out[1][node, symbol], out[2][node, symbol] = _follow(tree, slots, node, symbol)


@kernel
def walk(
    tree: Any, slots: np.ndarray, log_probs: np.ndarray, symbols: np.ndarray, bounds: np.ndarray, uniforms: np.ndarray
) -> None:
    """Draw each of ``symbols`` that is -1, given those before it."""
    for s in range(len(bounds) - 1):
        node = tree.start[0]
        for t in range(bounds[s], bounds[s + 1]):
            point = uniforms[t]
            for symbol in range(tree.firsts[1] if symbols[t] < 0 else 0):
                slot, offset, _ = _follow(tree, slots, node, symbol)
                chance = np.exp(offset + log_probs[slot])
                symbols[t], point = symbol if chance > 0 else symbols[t], point - chance
                if point < 0:
                    break
            node = _follow(tree, slots, node, symbols[t])[2]


@kernel
def build(
    tree: Any,
    slots: np.ndarray,
    symbols: np.ndarray,
    bounds: np.ndarray,
    most: int,
    firsts: np.ndarray,
    edges: Any,
    offsets: np.ndarray,
) -> int:
    """Return the number of edges, or more than ``most``. They are written only if there is room for them."""
    n_edges, n_states = 0, 0
    state_of = np.full(len(tree.links), -1)
    active, reached = np.empty(len(tree.links), np.int64), np.empty(len(tree.links), np.int64)
    for s in range(len(bounds) - 1):
        active[0], width, base = tree.start[0], 1, n_states
        n_states += 1
        for t in range(bounds[s], bounds[s + 1]):
            low, high = (0, tree.firsts[1]) if symbols[t] < 0 else (symbols[t], symbols[t] + 1)
            fresh = n_states
            for i in range(width):
                for symbol in range(low, high):
                    slot, offset, node = _follow(tree, slots, active[i], symbol)
                    if state_of[node] < fresh:
                        state_of[node], reached[n_states - fresh] = n_states, node
                        n_states += 1
                    if n_edges < len(offsets):
                        edges[0, n_edges], edges[1, n_edges] = base + i, state_of[node]
                        edges[2, n_edges], edges[3, n_edges], offsets[n_edges] = slot, symbol, offset
                        edges[4, n_edges] = node
                    n_edges += 1
                if n_edges > most:
                    return n_edges
            firsts[t + 1], width, base = n_edges, n_states - fresh, fresh
            for i in range(width):
                active[i] = reached[i]
    return n_edges


@kernel
def _log_add(a: float, b: float) -> float:
    a, b = max(a, b), min(a, b)
    return a + np.log1p(np.exp(b - a)) if b > a - 40 else a


@kernel
def run(
    sources: np.ndarray,
    targets: np.ndarray,
    firsts: np.ndarray,
    bounds: np.ndarray,
    logs: np.ndarray,
    weights: np.ndarray,
    uniforms: np.ndarray,
    scores: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Score each sequence. If there are ``shares``, write each edge's weighted posterior, or mark a drawn path."""
    n_states = targets.max() + 1 if len(targets) else 0
    alpha, beta = np.full(n_states, -np.inf), np.full(n_states if len(shares) else 0, -np.inf)
    for s in range(len(scores)):
        begin, end = firsts[bounds[s]], firsts[bounds[s + 1]]
        if begin == end:
            scores[s] = 0.0
            continue
        last, score = firsts[bounds[s + 1] - 1], -np.inf
        alpha[sources[begin]] = 0.0
        for e in range(begin, end):
            alpha[targets[e]] = _log_add(alpha[targets[e]], alpha[sources[e]] + logs[e])
            if e >= last:
                score = _log_add(score, alpha[sources[e]] + logs[e])
        scores[s], state = score, -1
        if not len(shares) or score == -np.inf:
            continue
        if len(uniforms):
            for t in range(bounds[s + 1] - 1, bounds[s] - 1, -1):
                point, whole, chosen = uniforms[t], score if state < 0 else alpha[state], firsts[t]
                for e in range(firsts[t], firsts[t + 1]):
                    if (state < 0 or targets[e] == state) and point >= 0 and alpha[sources[e]] + logs[e] > -np.inf:
                        chosen, point = e, point - np.exp(alpha[sources[e]] + logs[e] - whole)
                shares[chosen], state = 1.0, sources[chosen]
            continue
        for e in range(end - 1, begin - 1, -1):
            after = logs[e] + (0.0 if e >= last else beta[targets[e]])
            beta[sources[e]] = _log_add(beta[sources[e]], after)
            shares[e] = np.exp(alpha[sources[e]] + after - score)
        for t in range(bounds[s], bounds[s + 1]):  # each step's shares sum to the weight, whatever rounding built up
            mass = 0.0
            for e in range(firsts[t], firsts[t + 1]):
                mass += shares[e]
            for e in range(firsts[t], firsts[t + 1]):
                shares[e] *= weights[s] / mass
