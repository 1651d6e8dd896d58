"""Gaussians of the form x = mean + A z + e, with z standard normal and independent noise e, over rows with gaps.

With a row's gaps left out of A and of the noise variances V, its code z has the precision I + A' V^-1 A. Everything
follows from that small matrix, so no array has an entry for each pair of columns.

Shapes: ``x`` (N, D); ``means`` (..., D); ``loadings`` (..., D, Q); ``log_variances`` (..., D) or (..., 1);
``weights`` (..., N).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels import gaussian
from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled import lowrank as compiled
from ppl_models.kernels.noise import normal

MOST_PRODUCTS = 2**27  # columns times factors squared, which gaps need


class Factors(NamedTuple):
    means: Tensor
    loadings: Tensor
    log_variances: Tensor

    @property
    def noise(self) -> Tensor:
        """The noise variance of every column."""
        return self.log_variances.exp().expand_as(self.means)

    def decode(self, codes: Tensor) -> Tensor:
        return codes @ self.loadings.mT + self.means[..., None, :]

    def roots(self) -> Tensor:
        """The same Gaussians as ``kernels.gaussian`` takes them."""
        return gaussian.precision_roots(self.loadings @ self.loadings.mT + torch.diag_embed(self.noise))


class Posterior(NamedTuple):
    """What each row's observed cells say about its code and its noise."""

    codes: Tensor  # (..., N, Q)
    covariances: Tensor  # of the codes: (..., N, Q, Q), or (..., 1, Q, Q) if no row has a gap
    residuals: Tensor  # (..., N, D): the expected noise, which is zero in a gap
    seen: Tensor | None  # (N, D): 1 for an observed cell; None if all are
    scores: Tensor  # (..., N): log p(observed cells)


class Regression(NamedTuple):
    """Weighted sums for regressing the noise e on u = (z, 1). They stay precise however small it is."""

    gram: Tensor  # u u'
    cross: Tensor  # e u'
    squares: Tensor  # e e, column by column


def plain_invert_shifted(matrices: Tensor) -> tuple[Tensor, Tensor]:
    factors = torch.linalg.cholesky_ex(matrices + torch.eye(matrices.shape[-1]).to(matrices)).L
    inverse = gaussian.invert_lower(factors)
    return inverse.mT @ inverse, 2 * gaussian.log_determinant(factors)


def invert_shifted(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse and the log determinant of the identity plus each positive semi-definite matrix."""
    q = matrices.shape[-1]
    if not serves(matrices) or math.prod(matrices.shape[:-2]) < q:
        return plain_invert_shifted(matrices)
    inverses, volumes = np.empty(matrices.shape), np.empty(matrices.shape[:-2])
    compiled.invert_shifted(array(matrices, -1, q * q), q, inverses.reshape(-1, q * q), volumes.reshape(1, -1))
    return torch.from_numpy(inverses), torch.from_numpy(volumes)


def _deviations(x: Tensor, centres: Tensor) -> tuple[Tensor, Tensor | None]:
    """``x - centres`` with zeros in the gaps, and ``Posterior.seen``."""
    if not math.isnan(x.sum()):
        return x - centres, None
    seen = x.isnan().logical_not_().to(x)
    return (x.nan_to_num() - centres).mul_(seen), seen


def _condition(deviations: Tensor, seen: Tensor | None, factors: Factors) -> Posterior:
    """It overwrites ``deviations``, unless a gradient needs them."""
    loadings, logs = factors.loadings, factors.log_variances.expand_as(factors.means)
    (d, q), precisions = loadings.shape[-2:], (-logs).exp()[..., None]
    weighted, constants = loadings * precisions, logs + math.log(2 * math.pi)
    if seen is None:
        covariances, volumes = invert_shifted((weighted.mT @ loadings)[..., None, :, :])
        codes, volumes = deviations @ weighted @ covariances[..., 0, :, :], volumes + constants.sum(-1, keepdim=True)
    elif d * q * q > MOST_PRODUCTS:
        raise ValueError(
            f"With gaps, {q:,} factors over {d:,} columns need {d * q * q:,} numbers, and the limit is "
            f"{MOST_PRODUCTS:,}. Use fewer factors."
        )
    else:
        products = (weighted[..., None] * loadings[..., None, :]).flatten(-2)
        covariances, volumes = invert_shifted((seen @ products).unflatten(-1, (q, q)))
        codes, volumes = ((deviations @ weighted)[..., None, :] @ covariances)[..., 0, :], volumes + constants @ seen.T
    residuals = deviations.clone() if codes.requires_grad else deviations
    residuals.view(-1, *residuals.shape[-2:]).baddbmm_(
        codes.reshape(-1, *codes.shape[-2:]), loadings.reshape(-1, d, q).mT, alpha=-1
    )
    if seen is not None:
        residuals.mul_(seen)
    distances = (residuals.square() @ precisions)[..., 0] + codes.square().sum(-1)
    return Posterior(codes, covariances, residuals, seen, -0.5 * (volumes + distances))


def infer(x: Tensor, factors: Factors) -> Posterior:
    return _condition(*_deviations(x.contiguous(), factors.means[..., None, :].contiguous()), factors)


def draw(x: Tensor, factors: Factors, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A draw of each row's code and noise given its observed cells: a free draw, corrected by how far it missed."""
    shape = (*factors.means.shape[:-1], len(x))
    codes = normal((*shape, factors.loadings.shape[-1]), x, rng)
    noise = normal((*shape, x.shape[1]), x, rng).mul_(factors.noise.sqrt()[..., None, :])
    miss = _condition(*_deviations(x.contiguous(), factors.decode(codes).add_(noise)), factors)
    return codes.add_(miss.codes), noise.add_(miss.residuals)


def regression(codes: Tensor, noise: Tensor, weights: Tensor) -> Regression:
    """The sums for known codes and noise. It overwrites ``noise``."""
    inputs = torch.nn.functional.pad(codes, (0, 1), value=1.0)
    weighted = (inputs * weights[..., None]).mT
    return Regression(weighted @ inputs, (weighted @ noise).mT, (weights[..., None, :] @ noise.square_())[..., 0, :])


def _with_spread(sums: Regression, loadings: Tensor, spread: Tensor, pulled: Tensor) -> Regression:
    """Add the codes' summed covariance, and its product with the loadings over the rows that observe each column."""
    sums.gram[..., :-1, :-1] += spread
    sums.cross[..., :-1] -= pulled
    sums.squares.add_((pulled * loadings).sum(-1))
    return sums


def expected_regression(found: Posterior, weights: Tensor, factors: Factors) -> Regression:
    """The sums, averaged over the posterior. It overwrites ``found``."""
    sums, loadings = regression(found.codes, found.residuals, weights), factors.loadings
    if found.seen is None:
        spread = found.covariances[..., 0, :, :] * weights.sum(-1)[..., None, None]
        return _with_spread(sums, loadings, spread, loadings @ spread)
    each = found.covariances.mul_(weights[..., None, None])
    by_column = (found.seen.T @ each.flatten(-2)).unflatten(-1, each.shape[-2:])
    sums.squares.add_((weights.sum(-1, keepdim=True) - weights @ found.seen) * factors.noise)
    return _with_spread(sums, loadings, each.sum(-3), (by_column @ loadings[..., None])[..., 0])


def dense_regression(x: Tensor, weights: Tensor, factors: Factors) -> Regression:
    """``expected_regression`` through the full covariance, which is faster for many states over few columns."""
    roots, loadings = factors.roots(), factors.loadings
    rows, first, second = gaussian.moments(x, weights, factors.means, roots)
    precision = roots @ roots.mT
    to_noise, to_codes = factors.noise[..., None] * precision, loadings.mT @ precision
    rows, first = rows[..., None, None], first[..., None]
    with_inputs = torch.cat([second @ to_codes.mT, first], -1)
    gram = torch.cat([to_codes @ with_inputs, torch.cat([(to_codes @ first).mT, rows], -1)], -2)
    sums = Regression(gram, to_noise @ with_inputs, (to_noise @ second * to_noise).sum(-1))
    spread = rows * invert_shifted(loadings.mT @ (loadings / factors.noise[..., None]))[0]
    return _with_spread(sums, loadings, spread, loadings @ spread)


def principal_axes(factors: Factors) -> tuple[Tensor, Tensor]:
    """For isotropic noise: orthonormal axes (..., D, Q) that point the way of the loadings, and their variances."""
    axes, lengths, turn = torch.linalg.svd(factors.loadings, full_matrices=False)
    signs = 1 - 2.0 * (turn.diagonal(dim1=-2, dim2=-1) < 0)
    return axes * signs[..., None, :], lengths.square() + factors.log_variances.exp()
