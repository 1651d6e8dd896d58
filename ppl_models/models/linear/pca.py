"""Principal component analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, as_parameter, require
from ppl_models.components.lowrank import LowRankGaussian
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.inference.family import Settings
from ppl_models.io.schema import Schema
from ppl_models.kernels.lowrank import principal_axes
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.spectrum import Scatter
from ppl_models.models.linear.base import LinearModel
from ppl_models.models.linear.family import Principal, only_state


@dataclass(eq=False, repr=False)
class PCA(LinearModel):
    """The plane that holds the most variance. ``docs/linear.md`` lists the options.

    ``n_components`` is a number of axes, a share of the variance, ``"bic"``, or None for all. The story, in which the
    rows of ``components`` are orthonormal::

        z[i]    ~ Normal(0, explained_variance)
        step[i] ~ Normal(0, noise_variance * I)
        x[i]    = mean + components' z[i] + (I - components' components) step[i]

    >>> import ppl_models as ppl
    >>> PCA(2).fit(ppl.datasets.load_iris().drop(columns="species")).explained_variance_ratio_.round(3)
    array([0.925, 0.053])
    """

    _stem = "pc"
    n_components: Any = None

    def _structure(self, component: Component, prior: Params) -> Principal:
        assert isinstance(component, LowRankGaussian)
        return Principal(component, prior, self.prior is None, rotation=None)

    @property
    def _is_share(self) -> bool:
        return isinstance(self.n_components, float | np.floating) and 0 < float(self.n_components) < 1

    def _axes_for_share(self, variances: np.ndarray, total: float) -> int:
        return min(len(variances), 1 + int(np.searchsorted(variances.cumsum(), self.n_components * total)))

    def _size_for(self, scatter: Scatter) -> Any:
        most = max(1, min(len(scatter.mean), round(scatter.total)))
        if self._is_share:
            return self._axes_for_share(scatter.leading(most).values, scatter.variances.sum())
        return most if self.n_components is None else self.n_components

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        learned, rows = super()._learn(given, schema, x, settings, rng)
        if (
            self._is_share and rows.pilot().x.isnan().any()
        ):  # gaps flatten the first spectrum, so that fit had axes to spare
            factors = only_state(learned.fit.params)
            variances, total = principal_axes(factors)[1], factors.loadings.square().sum() + factors.noise.sum()
            if (enough := self._axes_for_share(variances.numpy(force=True), float(total))) < len(variances):
                return self._sized(enough)._learn(given, schema, x, settings, rng)
        return learned, rows

    @property
    def explained_variance_(self) -> np.ndarray:
        """The variance along each axis. It divides by the number of rows, where scikit-learn divides by one less."""
        return self._parameter("explained_variance")

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        """Each axis's share of the variance."""
        explained = self.explained_variance_
        return explained / (explained.sum() + (len(self.schema_.columns) - len(explained)) * self.noise_variance_)

    def _projection(self) -> Tensor:
        return self._once("axes", lambda: principal_axes(only_state(self.params_))[0])

    def _codes(self, x: Tensor) -> Tensor:
        return (self.family_.impute(self.params_, x) - self.params_["means"]) @ self._projection()

    def _code_covariances(self, x: Tensor) -> Tensor:
        # A code is the projection of the row, so only its gaps are uncertain.
        factors, axes, q = only_state(self.params_), self._projection(), self.n_components_
        in_gaps = (x.isnan().to(x) @ (axes[:, :, None] * axes[:, None]).flatten(1)).unflatten(1, (q, q))
        reach = in_gaps @ (axes.T @ factors.loadings)
        return reach @ self._infer(x).covariances @ reach.mT + factors.noise[0] * in_gaps

    @classmethod
    def from_params(
        cls,
        mean: Any,
        components: Any,
        explained_variance: Any,
        noise_variance: Any,
        *,
        columns: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model with these parameters. ``components`` has one orthonormal row for each axis."""
        axes, noise = as_parameter(components, "components"), as_parameter(noise_variance, "noise_variance", ())
        is_orthonormal = axes.dim() == 2 and (axes @ axes.T - torch.eye(len(axes))).abs().max() < 1e-5
        require(is_orthonormal, "components must be a matrix with orthonormal rows.")
        excess = as_parameter(explained_variance, "explained_variance", (len(axes),)) - noise
        require(excess > 0, "explained_variance must exceed noise_variance.")
        require(excess.diff() <= 0, "explained_variance must list the largest first.")
        return cls._known_factors(mean, excess.sqrt()[:, None] * axes, noise, columns, options)
