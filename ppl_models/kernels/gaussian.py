"""Gaussians with a full covariance, over rows with gaps.

A state has a mean and a *root*: the lower-triangular R whose product R R' is the precision P. For a row whose gaps are
the columns m, let d be its deviation from the mean, with zeros in the gaps. Given the observed cells, the gaps'
deviations are Gaussian with precision P[m, m] and mean -P[m, m]^-1 (P d)[m]. With that mean put into d,

    log p(observed) = log N(d; 0, P^-1) + |m| log(2 pi) / 2 - log det P[m, m] / 2.

Shapes: ``x`` (N, D); ``means`` (..., K, D); ``roots`` (..., K, D, D), or (..., 1, D, D) if the states share one;
``weights`` (..., K, N). The ``plain_`` functions are the differentiable torch twins of the compiled kernels.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled import gaussian as compiled
from ppl_models.kernels.compiled.gaps import find_gaps

_BLOCK = 1024  # rows


class Moments(NamedTuple):
    """Weighted sums of 1, d and d d', where d is a row's deviation from the state's mean."""

    rows: Tensor
    first: Tensor
    second: Tensor


class _Conditional(NamedTuple):
    deviations: Tensor  # (..., K, N, D), gaps at their expectation
    picks: Tensor  # (N, M, D): one-hot rows that pick out the gaps, then rows of zeros
    factors: Tensor  # (..., K, N, M, M): Cholesky factors of the gaps' precision, padded with the identity


def _condition(x: Tensor, means: Tensor, roots: Tensor) -> _Conditional:
    if 1 < roots.shape[-3] < means.shape[-2]:  # runs of states share a root
        roots = roots.repeat_interleave(means.shape[-2] // roots.shape[-3], -3)
    gaps = x.isnan()
    if not (most := int(gaps.sum(-1).max()) if len(x) else 0):
        deviations = x - means[..., None, :]
        return _Conditional(deviations, x[:, None][:, :0], deviations.new_zeros(*deviations.shape[:-1], 0, 0))
    real, holes = (part[:, :most] for part in gaps.to(x.dtype).sort(dim=-1, descending=True, stable=True))
    picks = torch.nn.functional.one_hot(holes, x.shape[-1]) * real[..., None]
    deviations = torch.where(gaps, 0.0, x.nan_to_num() - means[..., None, :])
    precisions = roots @ roots.mT
    block = precisions[..., holes[:, :, None], holes[:, None, :]] * (real[:, :, None] * real[:, None, :])
    factors = torch.linalg.cholesky_ex(block + torch.diag_embed(1 - real)).L
    pull = torch.einsum("nmd,...nd->...nm", picks, deviations @ precisions)
    shift = torch.cholesky_solve(pull[..., None], factors)[..., 0]
    return _Conditional(deviations - torch.einsum("nmd,...nm->...nd", picks, shift), picks, factors)


def _operands(x: Tensor, means: Tensor, roots: Tensor) -> tuple:
    d = x.shape[-1]
    rows = array(x)
    gaps = find_gaps(rows)
    precisions = roots @ roots.mT if len(gaps[2]) else roots  # not read when there are no gaps
    return rows, gaps, array(means, -1, d), array(precisions, -1, d, d)


def log_determinant(roots: Tensor) -> Tensor:
    """The log determinant of triangular matrices."""
    return roots.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)


def plain_log_density(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    deviations, _, factors = _condition(x, means, roots)
    observed = (~x.isnan()).sum(-1).to(x.dtype)
    distance = (deviations @ roots).square().sum(-1)
    volume = log_determinant(roots)[..., None] - log_determinant(factors)
    return torch.where(observed > 0, volume - 0.5 * (distance + observed * math.log(2 * math.pi)), 0.0)


def log_density(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    """The exact log density of each row's observed cells under each state, shape (..., K, N)."""
    if not serves(x, means, roots):
        return plain_log_density(x, means, roots)
    rows, gaps, centres, precisions = _operands(x, means, roots)
    out = np.empty((len(centres), len(x)))
    compiled.log_density(rows, gaps, centres, array(roots, *precisions.shape), precisions, out)
    return torch.from_numpy(out.reshape(*means.shape[:-1], len(x)))


def _outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """``a.mT @ b``. A GPU gives each product of a batch to few of its cores, so long ones are cut into blocks."""
    block = max(_BLOCK, a.shape[-1])
    whole = a.shape[-2] - a.shape[-2] % block
    blocks = [part[..., :whole, :].unflatten(-2, (whole // block, block)) for part in (a, b)]
    return (blocks[0].mT @ blocks[1]).sum(-3) + a[..., whole:, :].mT @ b[..., whole:, :]


def plain_moments(x: Tensor, weights: Tensor, means: Tensor, roots: Tensor) -> Moments:
    deviations, picks, factors = _condition(x, means, roots)
    weighted = deviations * weights[..., None]
    second = _outer_sum(weighted, deviations)
    if picks.numel():
        spread = torch.cholesky_inverse(factors) * weights[..., None, None]
        second = second + torch.einsum("nad,...nae->...de", picks, spread @ picks)
    return Moments(weights.sum(-1), weighted.sum(-2), second)


def moments(x: Tensor, weights: Tensor, means: Tensor, roots: Tensor) -> Moments:
    """The expected sufficient statistics. Taking them about each state's mean keeps far-off clusters precise."""
    if not serves(x, weights, means, roots):
        return plain_moments(x, weights, means, roots)
    rows, gaps, centres, precisions = _operands(x, means, roots)
    out = _compiled_moments(rows, gaps, array(weights, len(centres), len(x)), centres, precisions)
    return Moments(*(torch.from_numpy(part.reshape(*means.shape[:-1], *part.shape[1:])) for part in out))


def _compiled_moments(
    x: np.ndarray, gaps: tuple, weights: np.ndarray, means: np.ndarray, precisions: np.ndarray
) -> tuple:
    states, d = means.shape
    out = np.empty(states), np.empty((states, d)), np.empty((states, d, d))
    compiled.moments(x, gaps, weights, means, precisions, out)
    return out


def complete_moments(x: np.ndarray, weights: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and second ``moments`` of one state, without looking for gaps: one makes its column's sums NaN."""
    no_gaps = np.arange(len(x)), np.zeros(len(x), np.int64), np.empty((0, 1), np.int64)
    _, first, second = _compiled_moments(x, no_gaps, weights, mean, np.empty((1, 0, 0)))
    return first[0], second[0]


def plain_fill(x: Tensor, weights: Tensor, means: Tensor, roots: Tensor, noise: Tensor | None = None) -> Tensor:
    deviations, picks, factors = _condition(x, means, roots)
    if noise is not None:
        scatter = torch.linalg.solve_triangular(factors.mT, picks @ noise[..., None], upper=True)
        deviations = deviations + (picks.mT @ scatter)[..., 0]
    return torch.where(x.isnan(), torch.einsum("kn,knd->nd", weights, deviations + means[:, None]), x)


def fill(x: Tensor, weights: Tensor, means: Tensor, roots: Tensor, noise: Tensor | None = None) -> Tensor:
    """``x`` with its gaps at the weighted average of the states' conditional means. There are no leading axes.

    With one-hot ``weights`` and standard normal ``noise`` of the shape of ``x``, it is a draw from the conditional.
    """
    if not serves(x, weights, means, roots):
        return plain_fill(x, weights, means, roots, noise)
    rows, gaps, centres, precisions = _operands(x, means, roots)
    out = np.where(np.isnan(rows), 0.0, rows)
    compiled.fill(rows, gaps, array(weights), centres, precisions, rows[:0] if noise is None else array(noise), out)
    return torch.from_numpy(out)


def plain_colour(white: Tensor, states: Tensor, means: Tensor, factors: Tensor) -> Tensor:
    out = means[states]
    for state in states.unique():
        out[states == state] += white[states == state] @ factors[state]
    return out


def colour(white: Tensor, states: Tensor, means: Tensor, factors: Tensor) -> Tensor:
    """``means[state] + row @ factors[state]`` for each row, where the factors are lower triangular."""
    if not serves(white, means, factors):
        return plain_colour(white, states, means, factors)
    return torch.from_numpy(compiled.colour(array(white), array(states), array(means), array(factors.mT)))


def plain_precision_roots(covariances: Tensor) -> Tensor:
    factors, failed = torch.linalg.cholesky_ex(covariances.flip(-1, -2))
    return torch.where(failed[..., None, None] > 0, torch.nan, invert_lower(factors).flip(-1, -2).mT)


def precision_roots(covariances: Tensor) -> Tensor:
    """The roots that belong to ``covariances``. A singular matrix gives a root that is not finite."""
    d = covariances.shape[-1]
    if not serves(covariances):
        return plain_precision_roots(covariances)
    out = np.empty(covariances.shape)
    compiled.precision_roots(array(covariances, -1, d, d), out.reshape(-1, d, d))
    return torch.from_numpy(out)


def invert_lower(factors: Tensor) -> Tensor:
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    return torch.linalg.solve_triangular(factors, identity, upper=False)


def covariances_of(roots: Tensor) -> Tensor:
    inverse = invert_lower(roots)
    return inverse.mT @ inverse


def exceeds_floor(roots: Tensor, floor: Tensor) -> Tensor:
    """Whether each covariance exceeds ``diag(floor ** 2)`` in every direction."""
    scaled = roots * floor[:, None]
    if (surely := torch.linalg.vector_norm(scaled, dim=(-1, -2)) <= 1).all():  # the trace bounds the largest eigenvalue
        return surely
    return torch.linalg.cholesky_ex(torch.eye(len(floor)).to(roots) - scaled @ scaled.mT).info == 0


def raise_to_floor(roots: Tensor, floor: Tensor) -> Tensor:
    """Widen each covariance just enough that it exceeds ``diag(floor ** 2)`` in every direction.

    Of all covariances that do, the result has the highest Gaussian likelihood, so an M-step stays exact.
    """
    scaled = roots * floor[:, None]
    trace = scaled.square().sum((-1, -2))  # bounds the largest eigenvalue
    suspect = (trace > 1) & trace.isfinite()
    if not suspect.any():
        return roots
    excess, directions = torch.linalg.eigh(scaled[suspect].mT @ scaled[suspect])
    axes = invert_lower(roots[suspect]).mT @ directions
    return roots.index_put((suspect,), precision_roots((axes * excess.clamp(min=1)[:, None, :]) @ axes.mT))
