"""Numeric columns that are independent within a state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity, as_parameter, keep_where_empty, require
from ppl_models.components.gaussian import SINGULAR, GaussianColumns
from ppl_models.distributions.priors import Within
from ppl_models.distributions.rows import Normals
from ppl_models.distributions.supports import Precisions
from ppl_models.kernels import diagonal
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.noise import gamma, normal


class DiagonalGaussian(GaussianColumns):
    """Each column of each state has its own mean and variance."""

    def sample_parameters(self) -> Params:
        def gammas() -> Any:
            return dist.Gamma((self.extra_rows + 1) / 2, self.scatter / 2, validate_args=False).to_event(1)

        def normal_around_prior_mean() -> Any:
            sd = (self.prior["mean_precision"] * precisions).rsqrt()
            return dist.Normal(self.prior["mean"], sd, validate_args=False).to_event(1)

        precisions = self.site("precisions", Within(gammas, self.shapes["log_variances"], self.support).to_event(1))
        means = self.means_site(normal_around_prior_mean, precisions.shape[:-2])
        return {"means": means, "log_variances": -precisions.log()}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return Normals(params["means"], (params["log_variances"] / 2).exp(), z)

    def _pool(self, values: Tensor) -> Tensor:
        """Add up the columns that share a variance."""
        return values

    @cached_property
    def _sharing(self) -> int:
        return len(self.columns) // self.shapes["log_variances"][1]

    @cached_property
    def scatter(self) -> Tensor:
        return self._pool(self.prior_variances) / self._sharing

    @cached_property
    def support(self) -> Precisions:
        scale = (self._pool(self.prior["scale"].square()) / self._sharing).sqrt()
        return Precisions(scale, self.floor.reshape(len(scale), -1).amin(1))

    def sites(self, params: Params) -> Params:
        return {"precisions": (-params["log_variances"]).exp(), "means": params["means"]}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(["means", "log_variances"], (self.n_states, len(self.columns)))

    @property
    def n_parameters(self) -> int:
        return self.n_states * (len(self.columns) + self.shapes["log_variances"][1])

    def log_prior(self, params: Params) -> Tensor:
        precisions = (-params["log_variances"]).exp()
        volume = (self.extra_rows - 1 + self._sharing) * (precisions * self.scatter).log()
        distance = self.prior["mean_precision"] * self._pool((params["means"] - self.prior["mean"]).square())
        return 0.5 * (volume - precisions * (self.scatter + distance)).sum((-1, -2))

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return diagonal.log_density(x, params["means"], params["log_variances"].expand_as(params["means"]))

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        return diagonal.moments(x, weights, params["means"])._asdict()

    def _floored(self, variances: Tensor) -> Tensor:
        return (variances.maximum(self.support.floor.square()) if self.has_floor else variances).log()

    def _update(self, params: Params, sums: Sums) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The conjugate update: the means and the rows behind them, then the scatter and the cells behind that."""
        shift, weight, to_prior = self.shifts(params["means"], sums["rows"], sums["first"])
        scatter = self._pool(sums["second"] - weight * shift.square())
        if not self.flat:
            scatter = scatter + self.prior["mean_precision"] * self._pool(to_prior.square()) + self.scatter
        return params["means"] + shift, weight, scatter, self._pool(self.members(sums))

    def _unless_collapsed(self, variances: Tensor) -> Tensor:
        return variances.masked_fill(variances < (SINGULAR * self.support.scale).square(), torch.nan)

    def mode(self, params: Params, sums: Sums) -> Params:
        means, _, scatter, count = self._update(params, sums)
        if not self.flat:
            return {
                "means": means,
                "log_variances": self._floored(scatter / (count + self.extra_rows - 1 + self._sharing)),
            }
        logs = self._unless_collapsed(scatter / count).log()
        return {"means": means, "log_variances": keep_where_empty(logs, params["log_variances"], count)}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        means, weight, scatter, count = self._update(params, sums)
        variances, held = self._draw_variances(params, scatter, count, rng)
        offsets = (variances / weight).sqrt() * normal(means.shape, means, rng)
        return {"means": means + offsets, "log_variances": variances.log()} | held

    def _draw_variances(
        self, params: Params, scatter: Tensor, count: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Params]:
        shape, least = (count + self.extra_rows + 1) / 2, self.support.floor.square()
        return self.above_floor(
            lambda scatter, batch: scatter / 2 / gamma(shape.expand(batch + shape.shape), rng),
            scatter,
            lambda: scatter.maximum(2 * shape * least),
            lambda variances: variances >= least,
            lambda variances, extra: 0.5 * extra / variances,
            params["log_variances"].exp(),
            rng,
        )

    def start(self, x: Tensor, weights: Tensor) -> Params:
        means, variances = self.rough_moments(x, weights)
        return {"means": means, "log_variances": self._floored(self._pool(variances) / self._sharing)}

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return torch.where(x.isnan(), weights.T @ params["means"], x)

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        draws = params["means"][states] + (params["log_variances"] / 2).exp()[states] * normal(x.shape, x, rng)
        return torch.where(x.isnan(), draws, x)

    def variances(self, params: Params) -> Tensor:
        return params["log_variances"].exp()

    def sharpened(self, params: Params, factors: Tensor) -> Params:
        return {"means": params["means"], "log_variances": params["log_variances"] - factors.log()[:, None]}

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        return {"means": params["means"], "log_variances": (params["log_variances"].exp() + noise.square()).log()}

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        trust = (params["log_variances"] - self.corrupt(params, noise)["log_variances"]).exp()
        observed = (weights.T @ trust) * x + weights.T @ ((1 - trust) * params["means"])
        return self.impute(params, observed, weights)

    def quantities(self, params: Params) -> dict[str, Quantity]:
        axes = {"component": None, "column": self.names}
        return {"means": Quantity(params["means"], axes), "covariances": Quantity(params["log_variances"].exp(), axes)}

    def _given_shape(self) -> tuple[int, ...]:
        return self.shapes["log_variances"]

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        variances = as_parameter(given["covariances"], "covariances", self._given_shape())
        require(variances > 0, "covariances must be positive.")
        means = as_parameter(given["means"], "means", self.shapes["means"])
        return {"means": means, "log_variances": variances.reshape(self.n_states, -1).log()}


class SphericalGaussian(DiagonalGaussian):
    """The columns of a state share one variance, so they should share a unit."""

    def _pool(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return super().shapes | {"log_variances": (self.n_states, 1)}

    def features(self, x: Tensor) -> Tensor:
        return super().features(x) * (self.prior["scale"] / self.support.scale)

    def quantities(self, params: Params) -> dict[str, Quantity]:
        variances = Quantity(params["log_variances"][..., 0].exp(), {"component": None})
        return super().quantities(params) | {"covariances": variances}

    def _given_shape(self) -> tuple[int, ...]:
        return (self.n_states,)
