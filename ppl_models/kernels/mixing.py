"""Bayes' rule over the states of a mixture."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled import mixing as compiled


class Assignment(NamedTuple):
    scores: Tensor  # (..., N): log p(row); minus infinity for an impossible row, whose shares are all zero
    shares: Tensor  # (..., K, N): p(state | row) times the row's weight
    counts: Tensor  # (..., K): the shares added over the rows
    log_likelihood: Tensor  # (...): the weighted sum of the scores


def plain_bayes_rule(log_densities: Tensor, log_weights: Tensor, row_weights: Tensor) -> Assignment:
    joint = log_densities + log_weights[..., None]
    scores = joint.logsumexp(-2)
    shares = (joint - scores.clamp(min=-1e308)[..., None, :]).exp() * row_weights
    return Assignment(scores, shares, shares.sum(-1), scores @ row_weights)


def bayes_rule(log_densities: Tensor, log_weights: Tensor, row_weights: Tensor) -> Assignment:
    """Weigh the states of each row. It may overwrite ``log_densities``.

    Shares below 1e-21 of a row's largest may come back as zero, which lets other kernels skip them.

    Args:
        log_densities: log p(row | state), shape (..., K, N).
        log_weights: log p(state), shape (..., K).
        row_weights: shape (N,).
    """
    if not serves(log_densities, log_weights):
        return plain_bayes_rule(log_densities, log_weights, row_weights)
    *batch, states, n = log_densities.shape
    table, weights = array(log_densities), array(log_weights, -1, states)
    scores, counts, totals = np.empty((*batch, n)), np.empty((*batch, states)), np.empty(batch)
    out = scores.reshape(len(weights), n), counts.reshape(weights.shape), totals.reshape(-1)
    compiled.bayes_rule(table.reshape(weights.size, n), weights, array(row_weights, 1, n), *out)
    return Assignment(*map(torch.from_numpy, (scores, table, counts, totals)))


def log_ratio(part: Tensor, whole: Tensor) -> Tensor:
    """``log(part / whole)``. Torch's ``log`` wakes its threads, which doubles the time of a small model's EM pass."""
    if not serves(part, whole):
        return (part / whole).log()
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.log(part.numpy() / whole.numpy()))


def pick(weights: Tensor, uniforms: Tensor, dim: int = -1) -> Tensor:
    """Invert the distribution functions that ``weights`` give along the axis ``dim``, which ``uniforms`` lack."""
    running, last = weights.cumsum(dim), weights.shape[dim] - 1
    return (running.narrow(dim, 0, last) <= uniforms.unsqueeze(dim) * running.narrow(dim, last, 1)).sum(dim)


def draw_counts(shares: Tensor, copies: Tensor, rng: np.random.Generator) -> Tensor:
    """Deal the ``copies`` (N,) of each row in proportion to ``shares`` (..., K, N), which sum to them."""
    if not serves(shares):
        return draw_counts(shares.cpu(), copies.cpu(), rng).to(shares.device)
    whole = copies.numpy().astype(np.int64)
    if (total := whole.sum()) > 4 * len(whole):  # too many to deal one at a time
        probs = (shares / shares.sum(-2, keepdim=True)).mT.numpy()
        return torch.from_numpy(rng.multinomial(whole, probs)).double().mT
    out = np.zeros(shares.shape)
    flat = out.reshape(-1, *out.shape[-2:])
    compiled.deal(array(shares, *flat.shape), whole, rng.random((len(flat), total)), flat)
    return torch.from_numpy(out)


def one_hot(states: Tensor, n_states: int) -> Tensor:
    """States (..., N) as weights (..., K, N)."""
    return (states[..., None, :] == torch.arange(n_states, device=states.device)[:, None]).double()
