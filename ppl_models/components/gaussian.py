"""Numeric columns: what the four covariance types share, and the two that keep correlations."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import stats
from torch import Tensor

from ppl_models.components.base import MOST_PARAMETERS, Component, Params, Quantity, as_parameter, require
from ppl_models.components.scales import measure
from ppl_models.distributions.priors import Wishart, Within
from ppl_models.distributions.rows import MultivariateNormal
from ppl_models.distributions.supports import Located, PrecisionMatrices
from ppl_models.io.columns import Column
from ppl_models.kernels import diagonal, gaussian
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.mixing import one_hot
from ppl_models.kernels.noise import bartlett, normal
from ppl_models.kernels.rows import Rows

_WEAK = 0.01
_TRIES = 64
SINGULAR = 1e-7  # of a column's scale: without a prior, a narrower state has collapsed and is marked with NaN


def copies_of(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The state and the row of each copy that ``counts`` (chains, K, N) hold. States are numbered across the chains."""
    copies = counts.flatten(0, 1).long()
    states, rows = copies.nonzero().repeat_interleave(copies[copies > 0], 0).T
    return states.contiguous(), rows


class GaussianColumns(Component):
    """A normal-Wishart prior, or its counterpart for independent columns.

    The weak prior adds one row to each state, a tenth of the columns' local scale away from its mean; further, up
    to the whole scale, where rows are scarce. With several states it also keeps each standard deviation above the
    column's grain, so that none collapses onto tied values.
    """

    @property
    def rows_needed(self) -> int:
        """With fewer rows than this, the sample covariances are singular."""
        return 2 * self.n_states

    def weak_prior(self, rows: Rows) -> Params:
        scales = measure(rows, self.names)
        covariance = min(1.0, max(_WEAK, (self.rows_needed / rows.total) ** 2)) * scales.local.square()
        binds = (self.n_states > 1) & (scales.grain.square() * (rows.total + 1) > covariance)
        return {
            "mean": scales.mean,
            "mean_precision": _WEAK * (scales.local / scales.sd).min().square(),
            "degrees_of_freedom": covariance.new_tensor(len(self.columns) + 1),
            "covariance": covariance,
            "min_sd": scales.grain * binds,
            "scale": scales.local,
        }

    def check_prior(self, prior: Params) -> None:
        d = len(self.columns)
        freedom = prior.get("degrees_of_freedom", math.inf)
        require(freedom > d, f"prior['degrees_of_freedom'] must exceed the {d} numeric columns.")
        require(prior["min_sd"] >= 0, "prior['min_sd'] must not be negative.")
        for name in ("mean_precision", "scale"):
            require(prior[name] > 0, f"prior[{name!r}] must be positive.")
        if prior["covariance"].dim() == 2:
            roots_of(prior["covariance"], "prior['covariance']")
        else:
            require(prior["covariance"] > 0, "prior['covariance'] must be positive.")

    @cached_property
    def floor(self) -> Tensor:
        return self.prior["min_sd"] * (not self.flat)

    @cached_property
    def has_floor(self) -> bool:
        return bool(self.floor.any())

    @cached_property
    def extra_rows(self) -> float:
        """The rows that the prior on the covariance is worth."""
        return float(self.prior["degrees_of_freedom"]) - len(self.columns)

    @cached_property
    def prior_variances(self) -> Tensor:
        covariance = self.prior["covariance"]
        return covariance.diagonal() if covariance.dim() == 2 else covariance

    def means_site(self, build: Any, batch: tuple[int, ...]) -> Tensor:
        support = Located(self.prior["mean"], self.prior["scale"])
        return self.site("means", Within(build, (*batch, *self.shapes["means"]), support).to_event(1))

    def shifts(self, means: Tensor, count: Tensor, first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The M-step's move of the means, the weight behind it, and the way from the old means to the prior's."""
        to_prior, pull = self.prior["mean"] - means, self.prior["mean_precision"]
        if not self.flat:
            count, first = count + pull, first + pull * to_prior
        return first / count.clamp(min=1e-300), count, to_prior

    def above_floor(
        self,
        draw: Callable[[Tensor, tuple], Tensor],
        scatter: Tensor,
        widen: Callable[[], Tensor],
        allowed: Callable[[Tensor], Tensor],
        log_weight: Callable[[Tensor, Tensor], Tensor],
        old: Tensor,
        rng: np.random.Generator,
    ) -> tuple[Tensor, Params]:
        """One exact step for a posterior that the floor truncates.

        A plain draw serves if it lies above the floor. Otherwise one is picked by weight among ``old`` and draws with a
        wider scatter, whose mode is on the floor.

        Args:
            draw: draws for a scatter, with these leading axes.
            allowed: which values lie above the floor.
            log_weight: of values, given the extra scatter.
        """
        new = draw(scatter, ())
        if not self.has_floor or (inside := allowed(new)).all():
            return new, {}
        wider = widen()
        candidates = torch.cat([old[None], draw(wider, (_TRIES,))])
        weights = log_weight(candidates, wider - scatter).masked_fill(~allowed(candidates), -torch.inf)
        picks = (weights + torch.from_numpy(rng.gumbel(size=tuple(weights.shape))).to(weights)).argmax(0, keepdim=True)
        return new.where(inside, candidates.take_along_dim(picks, 0)[0]), {"held": ~inside & (picks[0] == 0)}

    def members(self, sums: Sums) -> Tensor:
        """The rows behind the scatter. They differ from those behind the means if rows have precisions of their own."""
        return sums["rows"]

    def variances(self, params: Params) -> Tensor:
        """Of the columns in each state, in a shape that broadcasts to the means'."""
        raise NotImplementedError

    def sharpened(self, params: Params, factors: Tensor) -> Params:
        """The parameters with each state's precision multiplied by its factor."""
        raise NotImplementedError

    def marginals(self, params: Params) -> dict[Any, Any]:
        means, sds = (
            params["means"].numpy(force=True),
            self.variances(params).sqrt().expand_as(params["means"]).numpy(force=True),
        )
        return dict(zip(self.names, map(stats.norm, means.T, sds.T)))

    def features(self, x: Tensor) -> Tensor:
        return (x - x.nanmean(0).nan_to_num()) / self.prior["scale"]

    def rough_moments(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each state's means, and its variances shrunk towards the average state's."""
        centre = x.nanmean(0).where(~x.isnan().all(0), self.prior["mean"])
        means = centre.expand(*weights.shape[:-1], -1)
        count, first, _ = diagonal.moments(x, weights, means)
        means = means + first / count.clamp(min=1e-300)
        count, _, second = diagonal.moments(x, weights, means)
        pooled = (second.sum(-2, keepdim=True) + self.prior_variances) / (count.sum(-2, keepdim=True) + 1)
        return means, (second + 3 * pooled) / (count + 3)


class FullGaussian(GaussianColumns):
    """Each state has its own mean and covariance matrix."""

    tied = False

    def sample_parameters(self) -> Params:
        def wishart() -> Any:
            return Wishart(self.prior["degrees_of_freedom"], self.scatter_factor)

        def normal_around_prior_mean() -> Any:
            precision = self.prior["mean_precision"] * precisions
            return dist.MultivariateNormal(self.prior["mean"], precision_matrix=precision, validate_args=False)

        precisions = self.site("precisions", Within(wishart, self.shapes["roots"], self.support).to_event(1))
        means = self.means_site(normal_around_prior_mean, precisions.shape[:-3])
        return {"means": means, "roots": torch.linalg.cholesky(precisions)}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return MultivariateNormal(params["means"], params["roots"], z)

    def __init__(self, columns: Sequence[Column], n_states: int, device: torch.device) -> None:
        super().__init__(columns, n_states, device)
        d = len(columns)
        self.n_matrices = 1 if self.tied else n_states
        self.state_cost = d * (d + 3) / 2
        require(
            n_states * d * d <= MOST_PARAMETERS,
            f"{n_states} covariance matrices over {d:,} columns need {n_states * d * d:,} numbers, and the limit is "
            f"{MOST_PARAMETERS:,}. Use covariance_type='diag'.",
        )

    @property
    def rows_needed(self) -> int:
        return self.n_states + self.n_matrices * len(self.columns)

    @cached_property
    def scatter(self) -> Tensor:
        covariance = self.prior["covariance"]
        return covariance if covariance.dim() == 2 else torch.diag(covariance)

    @cached_property
    def scatter_factor(self) -> Tensor:
        return torch.linalg.cholesky(self.scatter)

    @cached_property
    def support(self) -> PrecisionMatrices:
        return PrecisionMatrices(self.prior["scale"], self.floor)

    def sites(self, params: Params) -> Params:
        return {"precisions": params["roots"] @ params["roots"].mT, "means": params["means"]}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        d = len(self.columns)
        return {"means": (self.n_states, d), "roots": (self.n_matrices, d, d)}

    @property
    def n_parameters(self) -> int:
        d = len(self.columns)
        return self.n_states * d + self.n_matrices * d * (d + 1) // 2

    @cached_property
    def _extra_rows_per_matrix(self) -> float:
        """The Wishart's share, and one row for each mean that the matrix governs."""
        return self.extra_rows - 1 + self.n_states / self.n_matrices

    def log_prior(self, params: Params) -> Tensor:
        roots = params["roots"]
        volume = (roots.diagonal(dim1=-2, dim2=-1).square() * self.prior_variances).log().sum((-1, -2))
        if self.prior["covariance"].dim() == 2:
            trace = (self.scatter @ roots * roots).sum((-1, -2, -3))
        else:
            trace = (torch.linalg.vector_norm(roots, dim=-1).square() * self.prior_variances).sum((-1, -2))
        distance = ((params["means"] - self.prior["mean"])[..., None, :] @ roots).square().sum((-1, -2, -3))
        return 0.5 * (self._extra_rows_per_matrix * volume - trace - self.prior["mean_precision"] * distance)

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return gaussian.log_density(x, params["means"], params["roots"])

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        return gaussian.moments(x, weights, params["means"], params["roots"])._asdict()

    def drawn_statistics(self, params: Params, x: Tensor, counts: Tensor, rng: np.random.Generator) -> Sums:
        if not math.isnan(x.sum()):
            return self.statistics(params, x, counts)
        gappy = x.isnan().any(1)
        # All chains' states are treated as the states of one component, so that their gaps are drawn in one call.
        own, shape = {name: params[name].flatten(0, 1) for name in self.shapes}, counts.shape[:2]
        states, rows = copies_of(counts[..., gappy])
        filled = self.draw_gaps(own, x[gappy][rows], states, rng)
        completed = self.statistics(own, filled, one_hot(states, shape.numel()))
        sums = self.statistics(params, x[~gappy], counts[..., ~gappy])
        return {name: value + completed[name].unflatten(0, shape) for name, value in sums.items()}

    def _floored(self, roots: Tensor) -> Tensor:
        return gaussian.raise_to_floor(roots, self.floor) if self.has_floor else roots

    def _update(self, params: Params, sums: Sums) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The conjugate update: the means and the rows behind them, then the scatter and the rows behind that."""
        count = self.members(sums)[..., None]
        shift, weight, to_prior = self.shifts(params["means"], sums["rows"][..., None], sums["first"])
        scatter = sums["second"].addcmul((weight * shift)[..., None], shift[..., None, :], value=-1)
        if not self.flat:
            scatter.addcmul_((self.prior["mean_precision"] * to_prior)[..., None], to_prior[..., None, :])
        if self.tied:
            scatter, count = scatter.sum(-3, keepdim=True), count.sum(-2, keepdim=True)
        return params["means"] + shift, weight, scatter if self.flat else scatter.add_(self.scatter), count[..., None]

    def mode(self, params: Params, sums: Sums) -> Params:
        means, _, scatter, count = self._update(params, sums)
        roots = gaussian.precision_roots(scatter.div_(count if self.flat else count + self._extra_rows_per_matrix))
        if self.flat:
            roots.masked_fill_((roots * self.prior["scale"][:, None]).abs() > 1 / SINGULAR, torch.nan)
        return {"means": means, "roots": self._floored(roots)}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        means, weight, scatter, count = self._update(params, sums)
        freedom = count + self.prior["degrees_of_freedom"]

        def wishart(scatter: Tensor, batch: tuple) -> Tensor:
            white = bartlett(freedom.view(freedom.shape[:-2]).expand(batch + freedom.shape[:-2]), len(self.names), rng)
            return gaussian.precision_roots(scatter) @ white

        def widen() -> Tensor:
            return freedom * gaussian.covariances_of(self._floored(gaussian.precision_roots(scatter / freedom)))

        def allowed(roots: Tensor) -> Tensor:
            return gaussian.exceeds_floor(roots, self.floor)[..., None, None]

        def log_weight(roots: Tensor, extra: Tensor) -> Tensor:
            return 0.5 * (extra @ roots * roots).sum((-1, -2), keepdim=True)

        roots, held = self.above_floor(wishart, scatter, widen, allowed, log_weight, params["roots"], rng)
        white = normal(means.shape, means, rng) / weight.sqrt()
        offsets = torch.linalg.solve_triangular(roots.mT, white[..., None], upper=True)[..., 0]
        return {"means": means + offsets, "roots": roots} | held

    def start(self, x: Tensor, weights: Tensor) -> Params:
        means, variances = self.rough_moments(x, weights)
        count, _, scatter = gaussian.moments(x, weights, means, torch.diag_embed(variances.rsqrt()))
        count = count[..., None, None]
        pooled = (scatter.sum(-3, keepdim=True) + self.scatter) / (count.sum(-3, keepdim=True) + 1)
        extra = len(self.columns) + 2
        covariances = pooled if self.tied else scatter.add_(extra * pooled).div_(count + extra)
        return {"means": means, "roots": self._floored(gaussian.precision_roots(covariances))}

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return gaussian.fill(x, weights, params["means"], params["roots"])

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        weights = one_hot(states, len(params["means"]))
        return gaussian.fill(x, weights, params["means"], params["roots"], normal(x.shape, x, rng))

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        covariances = gaussian.covariances_of(params["roots"]) + torch.diag(noise.square())
        return {"means": params["means"], "roots": gaussian.precision_roots(covariances)}

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        # Tweedie's formula: the clean row is the noisy one, moved by the noise variance times the score.
        noisy, out = self.corrupt(params, noise), torch.zeros_like(x)
        for mean, root, share in zip(noisy["means"], noisy["roots"].expand(self.n_states, -1, -1), weights):
            filled = gaussian.fill(x, torch.ones_like(share)[None], mean[None], root[None])
            out += share[:, None] * (filled - (filled - mean) @ root @ root.T * noise.square())
        return out

    def variances(self, params: Params) -> Tensor:
        return gaussian.covariances_of(params["roots"]).diagonal(dim1=-2, dim2=-1)

    def sharpened(self, params: Params, factors: Tensor) -> Params:
        return {"means": params["means"], "roots": params["roots"] * factors.sqrt()[:, None, None]}

    def quantities(self, params: Params) -> dict[str, Quantity]:
        covariances = gaussian.covariances_of(params["roots"])
        axes = {"column": self.names, "other_column": self.names}
        return {
            "means": Quantity(params["means"], {"component": None, "column": self.names}),
            "covariances": (
                Quantity(covariances[..., 0, :, :], axes)
                if self.tied
                else Quantity(covariances, {"component": None, **axes})
            ),
        }

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        shape = self.shapes["roots"]
        covariances = as_parameter(given["covariances"], "covariances", shape[1:] if self.tied else shape)
        means = as_parameter(given["means"], "means", self.shapes["means"])
        return {"means": means, "roots": roots_of(covariances.reshape(shape), "covariances")}


class TiedGaussian(FullGaussian):
    """The states share one covariance matrix."""

    tied = True


def roots_of(covariances: Tensor, name: str) -> Tensor:
    """Check a user's covariance matrices, and factorise them."""
    sd = covariances.diagonal(dim1=-2, dim2=-1).abs().sqrt()
    require(
        (covariances - covariances.mT).abs() <= 1e-6 * sd[..., None] * sd[..., None, :], f"{name} must be symmetric."
    )
    roots = gaussian.precision_roots(covariances)
    require(roots.isfinite(), f"{name} must be positive definite.")
    return roots
