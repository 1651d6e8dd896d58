"""Gaussians with independent columns, over rows with gaps. A gap drops out of every sum.

Shapes: ``x`` (N, D); ``means`` and ``log_variances`` (..., K, D); ``weights`` (..., K, N).
"""

import math

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled import diagonal as compiled
from ppl_models.kernels.gaussian import Moments


def plain_log_density(x: Tensor, means: Tensor, log_variances: Tensor) -> Tensor:
    deviations, logs = x.nan_to_num() - means[..., None, :], log_variances[..., None, :]
    cells = -0.5 * (math.log(2 * math.pi) + logs + deviations.square() * (-logs).exp())
    return cells.masked_fill(x.isnan(), 0.0).sum(-1)


def log_density(x: Tensor, means: Tensor, log_variances: Tensor) -> Tensor:
    """The exact log density of each row's observed cells under each state, shape (..., K, N)."""
    if not serves(x, means, log_variances):
        return plain_log_density(x, means, log_variances)
    n, d = x.shape
    out = np.empty((means.shape[:-1].numel(), n))
    compiled.log_density(array(x), array(means, -1, d), array(log_variances, -1, d), out)
    return torch.from_numpy(out.reshape(*means.shape[:-1], n))


def plain_moments(x: Tensor, weights: Tensor, means: Tensor) -> Moments:
    deviations = (x - means[..., None, :]).nan_to_num()
    weighted = deviations * weights[..., None]
    return Moments(weights @ (~x.isnan()).to(x.dtype), weighted.sum(-2), (weighted * deviations).sum(-2))


def moments(x: Tensor, weights: Tensor, means: Tensor) -> Moments:
    """Each column's weighted count, and its sum and sum of squares about ``means``, all of shape (..., K, D)."""
    if not serves(x, weights, means):
        return plain_moments(x, weights, means)
    n, d = x.shape
    out = np.zeros((3, *means.shape))
    compiled.moments(array(x), array(weights, -1, n), array(means, -1, d), out.reshape(3, -1, d))
    return Moments(*torch.from_numpy(out))
