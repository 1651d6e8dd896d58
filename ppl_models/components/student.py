"""Numeric columns with heavy tails: any of the Gaussian components, with a hidden precision for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import stats
from torch import Tensor

from ppl_models.components.base import Params, Quantity, as_parameter, require
from ppl_models.components.diagonal import DiagonalGaussian, SphericalGaussian
from ppl_models.components.gaussian import FullGaussian, GaussianColumns, TiedGaussian, copies_of
from ppl_models.distributions.rows import Student
from ppl_models.kernels import student
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.mixing import one_hot
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows

_FIRST_EXCESS = 4.0


def _df(params: Params) -> Tensor:
    return student.LEAST_DF + params["log_excess_df"].exp()


class HeavyTails(GaussianColumns):
    """A multivariate Student's t. Each state learns its degrees of freedom, which stay above 2.

    A row is Gaussian once its precision has been multiplied by u ~ Gamma(df / 2, df / 2). A far row gets a small u, and
    the Gaussian's own steps then give it little weight. The weak prior on df is that of Juárez and Steel (2010).
    """

    def sample_parameters(self) -> Params:
        prior = dist.Gamma(self.prior["df_shape"], self.prior["df_rate"], validate_args=False)
        excess = self.site("excess_df", prior.expand([self.n_states]).to_event(1))
        return self._gaussian.sample_parameters() | {"log_excess_df": excess.log()}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return Student(self._gaussian.distribution(params, z), _df(params))

    @property
    def _gaussian(self) -> Any:
        """The methods of the Gaussian that comes after this class among the bases."""
        return super()

    def sites(self, params: Params) -> Params:
        return self._gaussian.sites(params) | {"excess_df": params["log_excess_df"].exp()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._gaussian.shapes | {"log_excess_df": (self.n_states,)}

    @property
    def n_parameters(self) -> int:
        return self._gaussian.n_parameters + self.n_states

    def weak_prior(self, rows: Rows) -> Params:
        return super().weak_prior(rows) | {"df_shape": rows.x.new_tensor(2.0), "df_rate": rows.x.new_tensor(0.1)}

    def check_prior(self, prior: Params) -> None:
        super().check_prior(prior)
        require(prior["df_shape"] > 1, "prior['df_shape'] must exceed 1, or the posterior has no mode.")
        require(prior["df_rate"] > 0, "prior['df_rate'] must be positive.")

    def log_prior(self, params: Params) -> Tensor:
        logs = params["log_excess_df"]
        own = (self.prior["df_shape"] - 1) * logs - self.prior["df_rate"] * logs.exp()
        return self._gaussian.log_prior(params) + own.sum(-1)

    def _distances(self, params: Params, x: Tensor) -> student.Distances:
        return student.distances(
            x, params["means"], lambda rows, means: self._gaussian.log_density(params | {"means": means}, rows)
        )

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return student.log_density(self._distances(params, x), _df(params))

    def _sums(self, params: Params, x: Tensor, weights: Tensor, u: Tensor, log_u: Tensor) -> Sums:
        """A row's deviation counts u times, but the row itself and the spread of its gaps count once."""
        pull, counts, centred = weights * u, weights.sum(-1), student.at_the_mean(x)
        pulled = pull.sum(-1)
        sums = self._gaussian.statistics(params, x, pull)
        rest = weights - pull if len(centred) > 1 else (counts - pulled)[..., None][..., : len(centred)]
        more = self._gaussian.statistics(params | {"means": torch.zeros_like(params["means"])}, centred, rest)
        return sums | {
            "second": sums["second"] + more["second"],
            "members": sums["rows"] + more["rows"],
            "tail_rows": counts,
            "tail_total": torch.linalg.vecdot(weights, log_u) - pulled,
        }

    def members(self, sums: Sums) -> Tensor:
        return sums["members"]

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        return self._sums(params, x, weights, *student.expected_precisions(self._distances(params, x), _df(params)))

    def _draw_precisions(
        self, params: Params, x: Tensor, states: Tensor, rows: Tensor, rng: np.random.Generator
    ) -> Tensor:
        found, df = self._distances(params, x), _df(params)[states]
        return 2 * gamma((df + found.seen.expand(len(x))[rows]) / 2, rng) / (df + found.distance[states, rows])

    def _filled(self, params: Params, x: Tensor, states: Tensor, u: Tensor, rng: np.random.Generator) -> Tensor:
        if not x.isnan().any():
            return x
        centre = self.impute(params, x, one_hot(states, len(params["means"])))
        return centre + (self._gaussian.draw_gaps(params, x, states, rng) - centre) * u.rsqrt()[:, None]

    def drawn_statistics(self, params: Params, x: Tensor, counts: Tensor, rng: np.random.Generator) -> Sums:
        own, (states, rows) = {name: params[name].flatten(0, 1) for name in self.shapes}, copies_of(counts)
        u = self._draw_precisions(own, x, states, rows, rng)
        sums = self._sums(
            own, self._filled(own, x[rows], states, u, rng), one_hot(states, len(own["means"])), u, u.log()
        )
        return {name: value.unflatten(0, counts.shape[:2]) for name, value in sums.items()}

    def _evidence(self, sums: Sums) -> student.Evidence:
        prior = (1.0, 0.0) if self.flat else (float(self.prior["df_shape"]), float(self.prior["df_rate"]))
        return student.Evidence(sums["tail_rows"].numpy(force=True), sums["tail_total"].numpy(force=True), *prior)

    def mode(self, params: Params, sums: Sums) -> Params:
        logs = torch.from_numpy(np.log(self._evidence(sums).mode())).to(self.device)
        return self._gaussian.mode(params, sums) | {"log_excess_df": logs}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        excess = self._evidence(sums).step(params["log_excess_df"].exp().numpy(force=True), rng)
        return self._gaussian.draw(params, sums, rng) | {
            "log_excess_df": torch.from_numpy(np.log(excess)).to(self.device)
        }

    def _drawn_in(self, x: Tensor) -> Tensor:
        """Far cells would take the seeds and swell the starting covariances, so they are moved nearer for that."""
        low, high = x.nanquantile(x.new_tensor([0.05, 0.95]), 0)
        margin = (high - low).maximum(self.prior["scale"])
        return x.clamp(low - margin, high + margin)

    def features(self, x: Tensor) -> Tensor:
        return super().features(self._drawn_in(x))

    def start(self, x: Tensor, weights: Tensor) -> Params:
        logs = weights.new_full(weights.shape[:-1], np.log(_FIRST_EXCESS))
        return self._gaussian.start(self._drawn_in(x), weights) | {"log_excess_df": logs}

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        u = self._draw_precisions(params, x, states, torch.arange(len(x), device=x.device), rng)
        return self._filled(params, x, states, u, rng)

    def _noisy_nodes(self, params: Params, noise: Tensor, x: Tensor) -> tuple[list[Params], Tensor]:
        """A t plus Gaussian noise is no t. These are Gaussians that stand for it, and log p(u, x | state) for each."""
        u, log_weights = student.nodes(_df(params))
        gaussians = [self.sharpened(params, factor) for factor in u]
        densities = [self._gaussian.log_density(self.corrupt(one, noise), x) for one in gaussians]
        return gaussians, torch.stack(densities) + log_weights[..., None]

    def noisy_density(self, params: Params, noise: Tensor, x: Tensor) -> Tensor:
        return self._noisy_nodes(params, noise, x)[1].logsumexp(0)

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        gaussians, joint = self._noisy_nodes(params, noise, x)
        clean = torch.zeros_like(x)
        for one, shares in zip(gaussians, joint.softmax(0) * weights):
            clean += self._gaussian.denoise(one, noise, x, shares)
        return clean

    def marginals(self, params: Params) -> dict[Any, Any]:
        df = _df(params).numpy(force=True)
        return {name: stats.t(df, one.mean(), one.std()) for name, one in super().marginals(params).items()}

    def quantities(self, params: Params) -> dict[str, Quantity]:
        found = self._gaussian.quantities(params)
        df = Quantity(_df(params), {"component": None})
        return {"means": found["means"], "dispersions": found["covariances"], "df": df}

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        require(given["df"] is not None and given["dispersions"] is not None, "Student's t needs dispersions and df.")
        require(given["covariances"] is None, "Student's t takes dispersions instead of covariances.")
        df = as_parameter(given["df"], "df")
        require(df.numel() in (1, self.n_states), f"df must be one number or {self.n_states}, got {df.numel()}.")
        require(df > student.LEAST_DF, "df must exceed 2.")
        logs = (df.flatten().expand(self.n_states) - student.LEAST_DF).log()
        return self._gaussian.from_quantities({**given, "covariances": given["dispersions"]}) | {"log_excess_df": logs}


class FullStudent(HeavyTails, FullGaussian):
    pass


class TiedStudent(HeavyTails, TiedGaussian):
    pass


class DiagonalStudent(HeavyTails, DiagonalGaussian):
    pass


class SphericalStudent(HeavyTails, SphericalGaussian):
    pass
