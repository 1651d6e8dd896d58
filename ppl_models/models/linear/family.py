"""The linear story, its guide, and the fits that need no EM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity
from ppl_models.components.lowrank import IsotropicLowRank, LowRankGaussian, factors_of
from ppl_models.distributions.rows import Normal, WithGaps
from ppl_models.inference.family import Fit, Settings, stack
from ppl_models.inference.guides import PointGuide
from ppl_models.kernels import lowrank
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.lowrank import Factors
from ppl_models.kernels.rotation import ROTATIONS, settle
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.spectrum import Scatter
from ppl_models.kernels.uniquenesses import MOST_NEWTON_COLUMNS, alternate, newton_uniquenesses
from ppl_models.models.states import StateFamily, count_rows

_START_ROWS, _TURNS = 4096, 40


class Linear(StateFamily):
    component: LowRankGaussian

    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Each row draws a code ``z``, maps it linearly to the columns, and adds noise to each."""
        mean, loadings, log_variance = only_state(self.component.sample_parameters())
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            z = pyro.sample("z", Normal(mean.new_zeros(loadings.shape[-1]), 1.0).to_event(1))
            cells = Normal(mean + times(loadings, z), (log_variance / 2).exp())
            return pyro.sample("x", WithGaps(cells), obs=x)

    def guide(
        self, encoder: Callable[[], Params], normal: Callable, x: Tensor | None = None, *_: Tensor, **__: object
    ) -> None:
        """The amortised guide. Its mean is linear in a row's observed cells, by weights that all rows share."""
        if x is not None:
            found = lowrank.infer(x, only_state(self.params_from(encoder())))
            spread = torch.linalg.cholesky(found.covariances)
            with pyro.plate("rows", len(x), dim=-1):
                pyro.sample("z", normal(found.codes, scale_tril=spread, validate_args=False))

    def __init__(self, component: LowRankGaussian, prior: Params, flat: bool, rotation: str | None) -> None:
        super().__init__(component, prior, flat)
        self.rotation, self.is_isotropic = rotation, isinstance(component, IsotropicLowRank)
        self.has_local_optima = self.starts_at_random = False

    def local_guide(self, params: Params, prefix: str, fitting: bool = False) -> Callable | None:
        space = PointGuide.at(self.story, self.sites(params), prefix).space
        encoder = PointGuide(space, f"{prefix}.encoder", emit=lambda name, value, _: value)
        return partial(self.guide, encoder, partial(_Mirrored, []) if fitting else dist.MultivariateNormal)

    def _expect_chunk(self, params: Params, rows: Rows, rng: np.random.Generator | None) -> Sums:
        if rng is not None:
            return super()._expect_chunk(params, rows, rng)
        found = lowrank.infer(rows.x, factors := factors_of(params))
        sums = lowrank.expected_regression(found, rows.weights, factors)._asdict()
        return sums | {"log_likelihood": found.scores[..., 0, :] @ rows.weights}

    def _params(self, mean: np.ndarray, loadings: np.ndarray, noise: np.ndarray) -> Params:
        largest = np.abs(loadings / self.prior["scale"].numpy(force=True)[:, None]).argmax(0)
        signs = np.copysign(1.0, loadings[largest, np.arange(len(largest))])
        values = zip(Factors._fields, (mean, loadings * signs, np.log(noise)))
        return {name: torch.from_numpy(value[None].copy()).to(self.component.device) for name, value in values}

    def _noise_terms(self, scatter: Scatter) -> tuple[np.ndarray, np.ndarray]:
        """What the prior adds to each noise variance, and their floor."""
        extra = self.component.scatter.numpy(force=True) * (not self.component.flat) / scatter.total
        return extra, self.component.support.floor.numpy(force=True) ** 2

    def _closed_form(self, scatter: Scatter, rough: bool) -> Fit:
        """Tipping and Bishop 1999: the loadings are the leading eigenvectors, and the noise is what those leave."""
        (_, d, q), (extra, least) = self.shapes["loadings"], self._noise_terms(scatter)
        values, axes, exact = scatter.leading(q, rough=rough)
        left = max(scatter.variances.sum() - values.sum(), 0.0)
        noise = np.maximum((left + extra) / (d - q) if q < d else values[-1:] / 2, least)
        squares = np.maximum(values - noise, 1e-6 * values + 1e-12 * noise)  # never zero, so that the axis is kept
        spread = squares + noise
        deviance = (
            d * np.log(2 * np.pi) + (np.log(spread) + values / spread).sum() + (d - q) * np.log(noise) + left / noise
        )
        return Fit(self._params(scatter.mean, axes * np.sqrt(squares), noise), -0.5 * deviance, exact)

    def _given_noise(self, scatter: Scatter, noise: np.ndarray, rough: bool) -> Params:
        """The best loadings for these noise variances."""
        values, axes, _ = scatter.leading(self.component.n_factors, np.sqrt(noise), rough)
        return self._params(scatter.mean, np.sqrt(noise)[:, None] * axes * np.sqrt(np.maximum(values - 1, 1e-6)), noise)

    def solve(self, scatter: Scatter, settings: Settings | None = None) -> Fit:
        """The maximum for complete rows, if it can be had directly; otherwise, or without ``settings``, a start."""
        if self.is_isotropic:
            return self._closed_form(scatter, rough=settings is None)
        (extra, least), units = self._noise_terms(scatter), scatter.sd**2
        q, constant = self.component.n_factors, 0.5 * len(units) * np.log(2 * np.pi)
        tol, most = (1e-1, 5) if settings is None else (settings.tol, settings.max_iter)
        has_newton = scatter.covariance is not None
        if not has_newton or len(units) > MOST_NEWTON_COLUMNS:
            noise, loadings, history, converged = alternate(scatter, q, extra, least, tol, min(most, _TURNS))
            if converged or not has_newton or settings is None:
                return Fit(self._params(scatter.mean, loadings, noise), history - constant, converged)
        correlation = scatter.covariance / np.sqrt(units * units[:, None])
        left_by_others = 1 / np.linalg.inv(correlation + np.diag((extra + least) / units)).diagonal()
        start = (1 - 0.5 * q / len(units)) * left_by_others
        shares, history, converged = newton_uniquenesses(correlation, q, extra / units, least / units, start, tol, most)
        history -= constant + 0.5 * np.log(units).sum()
        return Fit(self._given_noise(scatter, shares * units, rough=False), history, converged)

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        scatter, starts = Scatter(rows.sample(_START_ROWS, rng)), []
        units = np.maximum(scatter.sd**2, self._noise_terms(scatter)[1])
        for number in numbers:
            if self.starts_at_random:
                loadings = np.sqrt(units)[:, None] * rng.standard_normal(self.shapes["loadings"][1:])
                starts.append(self._params(scatter.mean, loadings, 1e-4 * units.min(keepdims=True)))
            elif number:
                starts.append(self._given_noise(scatter, units * rng.uniform(0.05, 1, len(units)), rough=True))
            else:
                starts.append(self.solve(scatter).params)
        return stack(starts)

    def standardised(self, params: Params) -> np.ndarray:
        """The loadings in units of each column's standard deviation under the model."""
        return (params["loadings"] / self.component.variances(params).sqrt()[..., None])[..., 0, :, :].numpy(force=True)

    def turn(self, params: Params) -> Tensor:
        """The matrix that takes the story's loadings to the rotated ones."""
        loadings = self.standardised(params)
        matrix = np.eye(loadings.shape[-1]) if self.rotation is None else ROTATIONS[self.rotation](loadings)
        return torch.from_numpy(matrix.copy()).to(self.component.device)

    def canonical(self, params: Params, rows: Rows) -> Params:
        return self.rotated(super().canonical(params, rows))

    def rotated(self, params: Params) -> Params:
        if self.rotation is None:
            return params
        turn = torch.from_numpy(settle(self.standardised(params), self.rotation)).to(self.component.device)
        return params | {"loadings": params["loadings"] @ turn}

    def quantities(self, params: Params) -> dict[str, Quantity]:
        if self.rotation is None:
            return super().quantities(params)
        turn, factors = self.turn(params), range(self.component.n_factors)
        found = super().quantities(params | {"loadings": params["loadings"] @ turn[..., None, :, :]})
        if self.rotation != "varimax":
            correlations = torch.linalg.inv(turn.mT @ turn).round(decimals=12)
            found["factor_correlations"] = Quantity(correlations, {"factor": factors, "other_factor": factors})
        return found


class Principal(Linear):
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Each row takes one Gaussian step within the principal plane, and another at right angles to it.

        Neither step has a density over all the columns, so observed rows are scored by the Gaussian that is their sum.
        """
        params = self.component.sample_parameters()
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            if x is not None:
                return pyro.sample("x", self.component.distribution(params, x.new_zeros(()).long()), obs=x)
            factors = only_state(params)
            axes, variances = lowrank.principal_axes(factors)
            z = pyro.sample("z", Normal(0.0, variances.sqrt()).to_event(1))
            step = pyro.sample("step", Normal(0.0, factors.noise.sqrt()).to_event(1))
            row = times(axes, z - times(axes.mT, step)) + step + factors.means  # less the step's part in the plane
            return pyro.sample("x", dist.Delta(row, event_dim=1, validate_args=False))

    def local_guide(self, params: Params, prefix: str, fitting: bool = False) -> None:
        return None

    def quantities(self, params: Params) -> dict[str, Quantity]:
        found, (axes, variances) = super().quantities(params), lowrank.principal_axes(factors_of(params))
        explained = Quantity(variances, {"component": None, "factor": range(self.component.n_factors)})
        return found | {"loadings": found["loadings"]._replace(values=axes), "explained_variance": explained}


def times(matrix: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrix.T if matrix.dim() == 2 else torch.einsum("...ij,...j->...i", matrix, vectors)


def only_state(params: Params) -> Factors:
    return Factors(params["means"][..., 0, :], params["loadings"][..., 0, :, :], params["log_variances"][..., 0, :])


class _Mirrored(dist.MultivariateNormal):
    """Its draws have noise of plus or minus one, and every second draw mirrors the one before.

    The ELBO is quadratic in the code, so that leaves it unbiased and cancels most of its gradient's noise.
    """

    def __init__(self, pending: list[Tensor], loc: Tensor, **options: Any) -> None:
        super().__init__(loc, **options)
        self.pending = pending

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> "_Mirrored":
        return self

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        if not self.pending:
            signs = torch.randn_like(self.loc).sign()
            self.pending += [signs, -signs]
        return self.loc + times(self.scale_tril, self.pending.pop())
