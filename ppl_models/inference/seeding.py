"""Rough assignments of rows to states, from which restarts begin.

Restarts take turns among three geometries. Standardised columns suit round clusters. Whitened columns find clusters
that lie side by side along a strong correlation, which k-means otherwise cuts across. Randomly weighted columns
without refinement give the variety that latent class models need.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels import gaussian
from ppl_models.kernels.alignment import best_orders
from ppl_models.kernels.chunks import WORTH_A_THREAD, in_threads
from ppl_models.kernels.compiled import array
from ppl_models.kernels.compiled.kmeans import cluster
from ppl_models.kernels.mixing import one_hot
from ppl_models.kernels.rows import Rows

_MOST_WHITENED = 256
_LLOYD_PASSES = 10


def _whiten(features: Tensor, weights: Tensor) -> Tensor:
    n, d = features.shape
    if d > min(_MOST_WHITENED, n / 2):
        return features
    shares, identity = (weights / weights.sum())[None], torch.eye(d, dtype=features.dtype)
    mean, root = features.new_zeros(1, d), identity[None]
    for _ in range(10 if features.isnan().any() else 1):  # EM for one Gaussian
        _, first, second = gaussian.moments(features, shares, mean, root)
        covariance = second[0] - first.T @ first
        mean, root = (
            mean + first,
            gaussian.precision_roots(covariance + 1e-9 * (1 + covariance.diag()) * identity)[None],
        )
    axes, scales, _ = torch.linalg.svd(root[0])
    white = (gaussian.fill(features, torch.ones_like(shares), mean, root) - mean) @ (axes * scales)
    # Whitening gives noise as much room as structure. An axis flatter than a Gaussian, a sign of clusters, gets more.
    kurtosis = shares @ white**4 / (shares @ white**2).square().clamp(min=1e-12)
    return white * (1 + (3 - kurtosis).clamp(min=0))


def _respect_labels(states: Tensor, rows: Rows, n_states: int) -> Tensor:
    """Renumber the clusters to agree best with the known states, then let the known states prevail."""
    assert rows.labels is not None
    overlap = (one_hot(states, n_states) * rows.weights) @ one_hot(rows.labels, n_states).T
    renumbered = best_orders(overlap.mT).gather(1, states)
    return torch.where(rows.labels.isnan(), renumbered, rows.labels)


def seed_weights(features: Tensor, rows: Rows, n_states: int, numbers: range, rng: np.random.Generator) -> Tensor:
    """Each row's weight, placed on one state, for each restart: shape (restarts, states, rows)."""
    features, on_cpu = features.cpu(), rows.to("cpu")
    weights, plain = array(on_cpu.weights, 1, -1), array(features.T)
    white = array(_whiten(features, on_cpu.weights).T) if any(number % 3 == 1 for number in numbers) else plain

    def job(number: int) -> tuple:
        if number % 3 == 2:
            return plain * rng.exponential(size=(len(plain), 1)), weights, rng.random((n_states, 1)), 0
        return (
            white if number % 3 else plain,
            weights,
            rng.random((n_states, 2 + int(math.log(n_states)))),
            _LLOYD_PASSES,
        )

    run = in_threads if plain.size * n_states * _LLOYD_PASSES > WORTH_A_THREAD else map
    states = torch.from_numpy(np.array(list(run(lambda args: cluster(*args), [job(n) for n in numbers])), np.int64))
    if rows.labels is not None:
        states = _respect_labels(states, on_cpu, n_states)
    return one_hot(states.to(rows.x.device), n_states) * rows.weights
