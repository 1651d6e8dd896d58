"""Bayes' rule over states. ``kernels.mixing`` states the contract."""

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import (
    WIDTH,
    exp,
    get,
    if_at_least,
    log,
    new_tile,
    put,
    read,
    splat,
    total,
    write,
)

NEGLIGIBLE = -50.0  # log of the smallest ratio to the leading state that is not rounded to zero


@kernel
def bayes_rule(
    table: np.ndarray,
    log_weights: np.ndarray,
    row_weights: np.ndarray,
    scores: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
) -> None:
    batch, states = log_weights.shape
    odds = new_tile(states)
    for b in range(batch):
        sums, log_likelihood = new_tile(states), splat(0.0)
        for start in range(0, table.shape[1], WIDTH):
            top = splat(-1e308)
            for k in range(states):
                joint = read(table, b * states + k, start) + log_weights[b, k]
                put(odds, k, joint)
                top = if_at_least(top, joint, top, joint)
            evidence = splat(0.0)
            for k in range(states):
                behind = get(odds, k) - top
                ratio = if_at_least(NEGLIGIBLE, behind, 0.0, exp(behind))
                put(odds, k, ratio)
                evidence += ratio
            score, weight = top + log(evidence), read(row_weights, 0, start)
            write(scores, b, start, score)
            log_likelihood += if_at_least(0.0, weight, 0.0, score * weight)
            scale = if_at_least(0.0, evidence, 0.0, weight / evidence)
            for k in range(states):
                share = get(odds, k) * scale
                write(table, b * states + k, start, share)
                put(sums, k, get(sums, k) + share)
        for k in range(states):
            counts[b, k] = total(get(sums, k))
        totals[b] = total(log_likelihood)


@kernel
def deal(shares: np.ndarray, copies: np.ndarray, uniforms: np.ndarray, out: np.ndarray) -> None:
    batch, states, n = shares.shape
    for b in range(batch):
        used = 0
        for row in range(n):
            for _ in range(copies[row]):
                point, state = uniforms[b, np.uint64(used)] * copies[row], 0
                for k in range(states - 1):
                    point -= shares[b, k, row]
                    state += point >= 0
                out[b, np.uint64(state), row] += 1
                used += 1
