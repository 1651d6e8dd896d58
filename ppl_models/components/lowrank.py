"""Numeric columns whose correlations come from a few factors: x = mean + loadings @ code + noise."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity, as_parameter, require
from ppl_models.components.diagonal import DiagonalGaussian, SphericalGaussian
from ppl_models.distributions.priors import AnyDirection, Plateau, Within
from ppl_models.distributions.rows import LowRankNormal
from ppl_models.distributions.supports import Loadings, Variances
from ppl_models.io.columns import Column
from ppl_models.kernels import gaussian, lowrank
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.compiled import serves
from ppl_models.kernels.lowrank import Factors
from ppl_models.kernels.noise import bartlett, normal, uniform
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.spectrum import Scatter

_MOST_DENSE = 64  # columns over which scores, and a mixture's statistics, come faster from the full covariance
_NOISE_SHARE = 0.05  # of a column's variance, which the weak prior adds to the scatter of its noise
_SHORTEST = 1e-5  # factor, beside the longest


def factors_of(params: Params, index: Any = ...) -> Factors:
    return Factors(*(params[name][index] for name in Factors._fields))


class LowRankGaussian(DiagonalGaussian):
    """Each state has its own mean, loadings and noise variances, which are independent under the prior.

    Both steps regress the columns on the codes, draw or fit the noise, and then move the codes' mean and covariance
    into the parameters (Liu, Rubin and Wu 1998). Without that last move, small noise would all but freeze them.
    """

    def sample_parameters(self) -> Params:
        def normal_around_prior_mean() -> Any:
            sd = self.prior["scale"] / self.prior["mean_precision"].sqrt()
            return dist.Normal(self.prior["mean"], sd, validate_args=False).to_event(1)

        means = self.means_site(normal_around_prior_mean, ())
        directions = AnyDirection(Loadings(self.prior["scale"], self.n_factors), self._tightness[0], self.n_states)
        loadings = self.site("loadings", directions.to_event(1))
        support = Variances(self.support.scale, self.support.floor)
        noise = Within(lambda: self._plateau.to_event(1), self.shapes["log_variances"], support)
        return {"means": means, "loadings": loadings, "log_variances": self.site("noise", noise.to_event(1)).log()}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return LowRankNormal(factors_of(params), z)

    def __init__(self, columns: Sequence[Column], n_states: int, device: torch.device, n_factors: int) -> None:
        super().__init__(columns, n_states, device)
        d = len(columns)
        require(n_factors <= d, f"{n_factors} factors need as many columns, but X has {d} feature(s).")
        self.n_factors, self.is_dense = n_factors, n_states > 1 and d <= _MOST_DENSE
        self.state_cost = d * (d + 3) / 2 if self.is_dense else d * (2 * n_factors + 8)
        self.state_width = 1 if self.is_dense else d + min(n_factors**2, 4 * d)

    def sites(self, params: Params) -> Params:
        return {"means": params["means"], "loadings": params["loadings"], "noise": params["log_variances"].exp()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return super().shapes | {"loadings": (self.n_states, len(self.columns), self.n_factors)}

    @property
    def n_parameters(self) -> int:
        """Rotations do not count, nor does anything beyond a full covariance."""
        d, q = len(self.columns), self.n_factors
        return self.n_states * (d + min(d * q - q * (q - 1) // 2 + d // self._sharing, d * (d + 1) // 2))

    @property
    def rows_needed(self) -> int:
        return self.n_states * (self.n_factors + 2)

    def weak_prior(self, rows: Rows) -> Params:
        if self.n_states == 1:
            return self.prior_around(Scatter(rows))
        prior = super().weak_prior(rows)
        del prior["degrees_of_freedom"]
        return prior | {"loading_precision": prior["mean_precision"]}

    def _noise_prior(self, scatter: Scatter) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior's ``scale``, ``covariance`` and ``min_sd``."""
        sd = scatter.sd
        return sd, _NOISE_SHARE * sd**2, 1e-4 * sd

    def prior_around(self, scatter: Scatter) -> Params:
        """The weak prior of a single state."""
        values = dict(zip(["scale", "covariance", "min_sd"], self._noise_prior(scatter)))
        values |= {"mean": scatter.mean, "mean_precision": np.array(0.01), "loading_precision": np.array(0.01)}
        return {name: torch.from_numpy(value).to(self.device) for name, value in values.items()}

    def check_prior(self, prior: Params) -> None:
        super().check_prior(prior)
        require(prior["loading_precision"] > 0, "prior['loading_precision'] must be positive.")

    @cached_property
    def floor(self) -> Tensor:
        """One state keeps its floor even without a prior, since a column that the factors explain is no collapse."""
        return self.prior["min_sd"] * (self.n_states == 1 or not self.flat)

    @cached_property
    def extra_rows(self) -> float:
        return 1.0

    @cached_property
    def _plateau(self) -> Plateau:
        return Plateau(self.scatter, 100 * (self.support.scale.square() + self.scatter))

    @cached_property
    def _tightness(self) -> Tensor:
        """The prior's precision for each loading of a column, and then for its mean, in units of ``scale``."""
        loadings = (self.prior["loading_precision"] / len(self.columns)).expand(self.n_factors)
        return torch.cat([loadings, self.prior["mean_precision"][None]])

    def _coefficients(self, params: Params) -> Tensor:
        """The loadings, and the mean's offset from the prior's as a last column."""
        return torch.cat([params["loadings"], (params["means"] - self.prior["mean"])[..., None]], -1)

    def _penalty(self, coefficients: Tensor) -> Tensor:
        return 0.5 * (coefficients / self.prior["scale"][:, None]).square().sum(-2) @ self._tightness

    def log_prior(self, params: Params) -> Tensor:
        noise = (self._plateau.log_prob(params["log_variances"].exp()) + self._plateau.high.log()).sum((-1, -2))
        return noise - self._penalty(self._coefficients(params)).sum(-1)

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        factors = factors_of(params)
        if len(self.columns) <= _MOST_DENSE and serves(x, *factors):
            roots = factors.roots()
            if self.is_dense or (roots * self.prior["scale"][:, None]).abs().max() < 1e3:  # tiny noise would round away
                return gaussian.log_density(x, factors.means, roots)
        return lowrank.infer(x, factors).scores

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        factors = factors_of(params)
        if self.is_dense:
            return lowrank.dense_regression(x, weights, factors)._asdict()
        return lowrank.expected_regression(lowrank.infer(x, factors), weights, factors)._asdict()

    def drawn_statistics(self, params: Params, x: Tensor, counts: Tensor, rng: np.random.Generator) -> Sums:
        copies = counts[0].sum(0).round().long()
        if copies.max() > 1:  # each copy of a row has a code of its own
            rows = torch.repeat_interleave(copies)
            turn, ends = (
                torch.arange(len(rows)).to(rows) - (copies.cumsum(0) - copies)[rows],
                counts.cumsum(-2)[..., rows],
            )
            x, counts = x[rows], ((ends - counts[..., rows] <= turn) & (turn < ends)).double()
        return lowrank.regression(*lowrank.draw(x, factors_of(params), rng), counts)._asdict()

    def _regress(
        self, params: Params, sums: Sums, tightness: Tensor, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The coefficients' mode or a draw given the old noise, then the scatter left and the cells behind that."""
        gram, cross, noise = sums["gram"], sums["cross"], factors_of(params).noise[..., None]
        old, ratios = self._coefficients(params), noise / self.prior["scale"][:, None].square() * (not self.flat)
        # Column j has the matrix gram + ratios[j] * tightness. One basis makes all of those diagonal.
        least = ratios.amin(-2, keepdim=True)
        white = gaussian.precision_roots(gram + least * tightness)
        bends, turn = torch.linalg.eigh((white.mT @ tightness @ white).nan_to_num(0.0, 0.0, 0.0))
        basis, diagonal = white @ turn, 1 + (ratios - least) * bends[..., None, :].clamp(min=0)
        step = (cross - ratios * (old @ tightness)) @ basis / diagonal
        if rng is not None:
            step += (noise / diagonal).sqrt() * normal(step.shape, step, rng)
        step = step @ basis.mT
        scatter = self._pool(sums["squares"] + (step * (step @ gram - 2 * cross)).sum(-1)).clamp(min=0)
        return old + step, scatter, gram[..., -1, -1:] * self._sharing

    @staticmethod
    def _code_moments(gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The number, mean and covariance of the codes, each with two trailing axes."""
        count = gram[..., -1:, -1:]
        mean = gram[..., :-1, -1:] / count
        return count, mean, gram[..., :-1, :-1] / count - mean * mean.mT

    def _absorb(self, coefficients: Tensor, shift: Tensor, factor: Tensor, allowance: Tensor) -> Params:
        """Move the codes' mean ``shift`` and spread ``factor`` into each state whose prior loses less than allowed."""
        moved = coefficients[..., :-1] @ torch.cat([factor, shift], -1)
        moved[..., -1] += coefficients[..., -1]
        loss = 0.0 if self.flat else self._penalty(moved) - self._penalty(coefficients)
        chosen = moved.where((loss < allowance)[..., None, None], coefficients)
        return {"means": chosen[..., -1] + self.prior["mean"], "loadings": chosen[..., :-1].contiguous()}

    def mode(self, params: Params, sums: Sums) -> Params:
        coefficients, scatter, cells = self._regress(params, sums, torch.diag(self._tightness))
        variances = scatter / cells if self.flat else self._plateau.mode_given(scatter, cells)
        if self.flat and self.n_states > 1:
            variances = self._unless_collapsed(variances)
        count, shift, spread = _, mean, covariance = self._code_moments(sums["gram"])
        if not self.flat:  # the prior's pull on the move, to first order
            plain = coefficients / self.prior["scale"][:, None]
            products = covariance @ (plain.mT @ plain)[..., :-1, :] / count
            shift = mean - self._tightness[-1] * (products[..., :-1] @ mean + products[..., -1:])
            spread = covariance - self._tightness[0] * products[..., :-1] @ covariance
        factor, failed = torch.linalg.cholesky_ex(spread)
        inverse = gaussian.invert_lower(factor)
        before = covariance.diagonal(dim1=-2, dim2=-1).sum(-1) + mean.square().sum((-1, -2))
        after = (inverse @ (covariance + (mean - shift) * (mean - shift).mT) * inverse).sum((-1, -2))
        gain = count[..., 0, 0] * (0.5 * (before - after) - gaussian.log_determinant(factor) + 1e-14)
        moved = self._absorb(coefficients, shift, factor, gain.where(failed == 0, torch.nan))
        return moved | {"log_variances": self._floored(variances)}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        # Given these extra vectors, the prior that is uniform in direction is a Gaussian one.
        d, q = len(self.columns), self.n_factors
        plain = params["loadings"] / self.prior["scale"][:, None]
        _, lengths, axes = torch.linalg.svd(plain, full_matrices=False)
        # A mode can hold a factor of no length, which no draw does. Its inverse would swamp the regression.
        roots = axes.mT / lengths.maximum(_SHORTEST * (1 + lengths[..., :1]))[..., None, :]
        extra = torch.nn.functional.pad(roots @ normal((*roots.shape[:-1], d - q), plain, rng), (0, 0, 0, 1))
        coefficients, scatter, cells = self._regress(params, sums, torch.diag(self._tightness) + extra @ extra.mT, rng)
        scatter += self._plateau.extra_scatter(params["log_variances"].exp(), rng)
        variances, held = self._draw_variances(params, scatter, cells.expand_as(scatter), rng)
        # The move is a Metropolis step, whose proposal is exact but for the prior.
        count, mean, covariance = self._code_moments(sums["gram"])
        enough = count[..., 0, 0] > 2 * q + 1
        wishart = bartlett((count[..., 0, 0] - q - 1).clamp(min=q), q, rng)
        factor = torch.linalg.cholesky_ex(count * covariance).L @ gaussian.invert_lower(wishart).mT
        shift = mean + factor @ normal(mean.shape, mean, rng) / count.sqrt()
        allowance = (-uniform(enough.shape, mean, rng).log()).where(enough, torch.nan)
        return self._absorb(coefficients, shift, factor, allowance) | {"log_variances": variances.log()} | held

    def start(self, x: Tensor, weights: Tensor) -> Params:
        means, variances = self.rough_moments(x, weights)
        loadings = variances.sqrt()[..., None] * normal(self.shapes["loadings"][1:], x, np.random.default_rng(0))
        noise = {"log_variances": self._floored(self._pool(variances / 2) / self._sharing)}
        params, smooth = {"means": means, "loadings": loadings} | noise, self.with_prior(self.prior, False)
        for _ in range(3):
            params = smooth.mode(params, self.statistics(params, x, weights + 1e-4 * weights.mean())) | noise
        return params

    def canonical(self, params: Params) -> Params:
        """Factors that the data inform independently, strongest first, each with its largest loading positive."""
        loadings = params["loadings"]
        white = loadings * (-0.5 * params["log_variances"]).exp()[..., None]
        loadings = loadings @ torch.linalg.svd(white, full_matrices=False).Vh.mT
        largest = loadings.take_along_dim((loadings / self.prior["scale"][:, None]).abs().argmax(-2, keepdim=True), -2)
        return params | {"loadings": loadings.where(largest >= 0, -loadings)}

    def _overlap(self, params: Params, pivot: Params) -> Tensor:
        return (pivot["loadings"] / self.prior["scale"][:, None].square()).mT @ params["loadings"]

    def align(self, draws: Params, pivot: Params) -> Params:
        left, _, right = torch.linalg.svd(self._overlap(draws, pivot))
        return draws | {"loadings": draws["loadings"] @ (left @ right).mT}

    def anchor(self, params: Params, pivot: Params) -> Tensor:
        # Rotating the loadings rotates ``turn`` alike, so this factor's integral over rotations is constant.
        overlap = torch.linalg.solve_ex(self._overlap(pivot, pivot), self._overlap(params, pivot)).result
        turn = gaussian.invert_lower(torch.linalg.cholesky_ex(overlap @ overlap.mT).L) @ overlap
        return (turn.diagonal(dim1=-2, dim2=-1) - 1).sum()

    def _expected(self, params: Params, x: Tensor, weights: Tensor, kept: Tensor | None = None) -> Tensor:
        """The expected mean + loadings @ code, plus the share ``kept`` (K, D) of the expected noise."""
        out = torch.zeros_like(x)
        for k, share in enumerate(weights):
            factors = factors_of(params, k)
            found = lowrank.infer(x, factors)
            out += share[:, None] * (factors.decode(found.codes) + (0 if kept is None else kept[k] * found.residuals))
        return out

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return self._expected(params, x, weights).where(x.isnan(), x)

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        out = x.clone(memory_format=torch.contiguous_format)
        for k in states.unique():
            factors, own = factors_of(params, k), states == k
            codes, noise = lowrank.draw(out[own], factors, rng)
            out[own] = factors.decode(codes) + noise
        return out.where(x.isnan(), x)

    def variances(self, params: Params) -> Tensor:
        return super().variances(params) + params["loadings"].square().sum(-1)

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        return super().corrupt(params, noise) | {"loadings": params["loadings"]}

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        noisy = self.corrupt(params, noise)
        return self._expected(noisy, x, weights, (params["log_variances"] - noisy["log_variances"]).exp())

    def quantities(self, params: Params) -> dict[str, Quantity]:
        means, noise = super().quantities(params).values()
        loadings = Quantity(params["loadings"], {**means.axes, "factor": range(self.n_factors)})
        return {"means": means, "loadings": loadings, "noise_variance": noise}

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        variances = as_parameter(given["noise_variance"], "noise_variance", self._given_shape())
        require(variances > 0, "noise_variance must be positive.")
        k, d, q = self.shapes["loadings"]
        loadings = as_parameter(given["components"], "components", (k, q, d)).mT
        return super().from_quantities({"means": given["means"], "covariances": variances}) | {"loadings": loadings}


class IsotropicLowRank(LowRankGaussian, SphericalGaussian):
    """The columns share one noise variance, so they should share a unit."""

    def _noise_prior(self, scatter: Scatter) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Noise that the prior adds would hide the smaller axes, so it adds some only if the factors can fit every cell.
        sd, d, q = scatter.sd, len(self.columns), self.n_factors
        unit, saturated = (
            np.full(d, np.sqrt(sd @ sd / d)),
            q < d and scatter.cells <= (q + 1) * (d - q) + q * scatter.total,
        )
        least = np.maximum(1e-6 * sd.min(), (3e-8 if scatter.complete else 1e-6) * unit)  # where rounding takes over
        return unit, np.full(d, (_NOISE_SHARE if saturated else 1e-8) * sd.min() ** 2), least
