"""A linear Gaussian autoregression over standardised sequences with gaps.

A *window* u is ``order + 1`` steps in a row, oldest first, and then a 1. Its last step has the log density -u' F u / 2
plus a constant, where the *form* F follows from the parameters. A sequence's first ``order`` steps are standard normal.
The hidden cells are then Gaussian with a banded precision. They are numbered from the end, so that a forecast of any
length is factorised without cancellation.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from ppl_models.kernels.compiled import autoregression as compiled
from ppl_models.kernels.gaussian import invert_lower, log_determinant
from ppl_models.kernels.gradients import with_gradient
from ppl_models.kernels.sequences import Sequences


def form_of(weights: Tensor, roots: Tensor) -> Tensor:
    """For ``weights`` (D, order * D + 1) on the earlier steps and the 1, and the root of the noise's precision."""
    identity = torch.eye(len(weights)).to(weights)
    white = roots.T @ torch.cat([-weights[:, :-1], identity, -weights[:, -1:]], 1)
    return white.T @ white


class Completed(NamedTuple):
    cells: np.ndarray  # flat, with the hidden ones at their mean or drawn
    factor: np.ndarray  # the band of the Cholesky factor of their precision


class Windows:
    """Standardised sequences, and where their windows and hidden cells are.

    A cell with a finite ``trust`` is hidden too: it was observed with noise of that precision.
    """

    def __init__(self, x: Sequences, mean: Tensor, scale: Tensor, order: int, trust: np.ndarray | None = None) -> None:
        self.mean, self.scale, self.n, d = mean.numpy(force=True), scale.numpy(force=True), len(x), x.shape[1]
        steps = (x.steps.numpy(force=True) - self.mean) / self.scale
        gaps, is_first, owners = np.isnan(steps), x.positions < order, np.arange(len(x)).repeat(x.lengths)
        steps[gaps] = 0.0
        trusts = np.where(gaps, 0.0, np.inf if trust is None else trust).ravel()
        self.hidden = np.flatnonzero(trusts < np.inf)[::-1]
        self.index = np.full(steps.size, -1)
        self.index[self.hidden] = np.arange(len(self.hidden))
        self.cells = np.where(self.index < 0, steps.ravel(), 0.0)
        self.diagonal, self.pull = (
            trusts[self.hidden] + is_first[self.hidden // d],
            trusts[self.hidden] * steps.ravel()[self.hidden],
        )
        self.starts, self.owners, self.hidden_owners = (
            (np.flatnonzero(~is_first) - order) * d,
            owners[~is_first],
            owners[self.hidden // d],
        )
        is_first[: x.given], gaps[: x.given] = False, True  # nothing below counts the steps that are only context
        self.first, self.first_owners, self.width = np.flatnonzero(is_first), owners[is_first], (order + 1) * d
        self.counts = np.bincount(self.owners, minlength=self.n)  # of each sequence's windows
        self.known: tuple | None = None
        self.sees_any = np.logical_or.reduceat(~gaps.all(1), x.bounds[:-1])
        self.constants = -np.bincount(owners, np.einsum("td,d->t", ~gaps, np.log(self.scale * math.sqrt(2 * math.pi))))

    def complete(self, form: np.ndarray, rng: np.random.Generator | None = None) -> Completed:
        band, pull, cells = np.zeros((self.width, len(self.hidden))), self.pull.copy(), self.cells
        if not len(pull):
            return Completed(cells, band)
        band[0] = self.diagonal
        compiled.assemble(cells, self.index, self.starts, form, band, pull)
        factor, failed = scipy.linalg.lapack.dpbtrf(band, lower=1)
        white = scipy.linalg.lapack.dtbtrs(factor, pull[:, None], uplo="L")[0]
        white += np.nan if failed else 0.0 if rng is None else rng.standard_normal(white.shape)
        cells = cells.copy()
        cells[self.hidden] = scipy.linalg.lapack.dtbtrs(factor, white, uplo="L", trans="T")[0][:, 0]
        return Completed(cells, np.ascontiguousarray(np.full_like(factor, np.nan) if failed else factor))

    def sums(self, form: np.ndarray, found: Completed, weights: np.ndarray | None, spread: bool = True) -> tuple:
        """Each sequence's score, less the noise's log determinant; with ``weights``, also the windows' products."""
        gram, each = np.zeros_like(form), np.empty(0) if weights is None else weights[self.owners]
        covariance = compiled.invert_band(found.factor if spread and len(each) else found.factor[:, :0].copy())
        forms = compiled.window_sums(found.cells, self.index, self.starts, form, each, covariance, gram)
        firsts = (found.cells.reshape(-1, len(self.mean))[self.first] ** 2).sum(1)
        terms = (self.owners, forms / 2), (self.first_owners, firsts / 2), (self.hidden_owners, np.log(found.factor[0]))
        return self.constants - sum(np.bincount(owners, values, self.n) for owners, values in terms), gram

    def total(self, form: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """``sums``, with the scores added up. If nothing is hidden, the products serve for every later form."""
        if self.known is not None and np.array_equal(self.known[0], weights):
            return self.known[1] - (form * self.known[2]).sum() / 2, self.known[2].copy()
        scores, gram = self.sums(form, self.complete(form), weights)
        total = (scores * weights).sum()
        if not len(self.hidden):
            self.known = weights, total + (form * gram).sum() / 2, gram.copy()
        return total, gram

    def log_likelihoods(self, weights: Tensor, roots: Tensor) -> Tensor:
        """It is differentiable."""

        def sums(form: Tensor, outer: Tensor | None) -> tuple:
            matrix = ((form + form.T) / 2).numpy(force=True)
            return self.sums(matrix, self.complete(matrix), None if outer is None else outer.numpy(force=True))

        scores = with_gradient(
            lambda form: torch.from_numpy(sums(form, None)[0]).to(form),
            lambda outer, form: [torch.from_numpy(-0.5 * sums(form, outer)[1]).to(form)],
            form_of(weights, roots),
        )
        return scores + torch.from_numpy(self.counts).to(roots) * log_determinant(roots)

    def steps(self, found: Completed) -> Tensor:
        """In the data's units."""
        return torch.from_numpy(found.cells.reshape(-1, len(self.mean)) * self.scale + self.mean)

    def deviations(self, found: Completed) -> Tensor:
        """Each cell's posterior standard deviation, in the data's units."""
        variances = np.zeros(len(self.cells))
        variances[self.hidden] = compiled.invert_band(found.factor)[0]
        return torch.from_numpy(np.sqrt(variances).reshape(-1, len(self.mean)) * self.scale)


def simulate(weights: Tensor, roots: Tensor, n: int, length: int, rng: np.random.Generator) -> Tensor:
    """Standardised sequences, shape (n, length, D)."""
    d = len(weights)
    order, noise = (weights.shape[1] - 1) // d, rng.standard_normal((n, length, d))
    noise[:, order:] = np.einsum("ntd,de->nte", noise[:, order:], invert_lower(roots).numpy(force=True))
    compiled.recurse(noise.reshape(n, length * d), np.ascontiguousarray(weights.numpy(force=True)))
    return torch.from_numpy(noise).to(weights)
