"""Probabilistic PCA and factor analysis."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy.special
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, as_parameter, require
from ppl_models.components.gaussian import roots_of
from ppl_models.components.lowrank import LowRankGaussian
from ppl_models.estimator import checks
from ppl_models.inference.family import ConjugateFamily
from ppl_models.inference.runtime import warn
from ppl_models.io.columns import preview
from ppl_models.kernels.rotation import ROTATIONS
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.spectrum import orthonormal
from ppl_models.kernels.uniquenesses import MOST_NEWTON_COLUMNS
from ppl_models.models.linear.base import LinearModel
from ppl_models.models.linear.family import Linear, only_state
from ppl_models.models.single import Gaussian

_HEYWOOD = 0.005  # a uniqueness


class LikelihoodRatioTest(NamedTuple):
    statistic: float
    df: int
    pvalue: float


def _redundant_columns(x: Tensor) -> list[int]:
    """Going by the complete rows, if there are enough of them."""
    complete = x[~x.isnan().any(1)].numpy()
    if len(complete) <= x.shape[1] + 1:
        return []
    centred = complete - complete[0]
    centred -= centred.mean(0)
    return np.flatnonzero(np.abs(np.linalg.qr(centred).R.diagonal()) <= 1e-7 * np.linalg.norm(centred, axis=0)).tolist()


@dataclass(eq=False, repr=False)
class FactorModel(LinearModel):
    """The codes are standard normal, so the factors can be rotated."""

    _: KW_ONLY
    rotation: str | None = None

    def _structure(self, component: Component, prior: Params) -> Linear:
        assert isinstance(component, LowRankGaussian)
        checks.one_of(self.rotation, "rotation", (None, *ROTATIONS))
        return Linear(component, prior, self.prior is None, self.rotation)

    @property
    def _unturn(self) -> Tensor:
        """The matrix that takes the story's codes to the rotated ones."""
        return self._once("unturn", lambda: torch.linalg.inv(self._linear.turn(self.params_)))

    def _projection(self) -> Tensor:
        factors = only_state(self.params_)
        return (
            factors.loadings / factors.noise[:, None] @ self._infer(factors.means[None]).covariances[0] @ self._unturn.T
        )

    def _codes(self, x: Tensor) -> Tensor:
        return self._infer(x).codes @ self._unturn.T

    def _code_covariances(self, x: Tensor) -> Tensor:
        return self._unturn @ self._infer(x).covariances @ self._unturn.T

    @property
    def factor_correlations_(self) -> np.ndarray:
        """The identity, unless the rotation is oblique."""
        return (self._unturn @ self._unturn.T).numpy(force=True)

    @property
    def communalities_(self) -> np.ndarray:
        """The share of each column's variance that the factors explain."""
        return (self._linear.standardised(self.params_) ** 2).sum(-1)

    @property
    def uniquenesses_(self) -> np.ndarray:
        """The share of each column's variance that is noise."""
        return 1 - self.communalities_

    @property
    def loadings_(self) -> pd.DataFrame:
        """The rotated loadings in units of each column's standard deviation, as R prints them."""
        values = self._linear.standardised(self.params_) @ np.linalg.inv(self._unturn.numpy(force=True))
        return pd.DataFrame(values, pd.Index(self._linear.component.names, name="column"), self.get_feature_names_out())

    def summary(self) -> pd.DataFrame:
        """For each column, its standardised loadings, communality and uniqueness."""
        return self.loadings_.assign(communality=self.communalities_, uniqueness=self.uniquenesses_)

    def likelihood_ratio_test(self, X: Any, sample_weight: Any = None) -> LikelihoodRatioTest:
        """Test this number of factors against a full covariance, with Bartlett's correction.

        Both are fitted to ``X`` by maximum likelihood, with its gaps. A small p-value says that more are needed.
        """
        x, (_, d, q) = self._read(X)[2], self._linear.shapes["loadings"]
        df, weights = d * (d + 3) // 2 - self.n_parameters_, checks.row_weights(sample_weight, len(x))
        n = float(np.sum((1 if weights is None else weights) * ~x.isnan().all(1).numpy()))
        require(df > 0, f"{q} factors leave no degree of freedom among {d} columns, so there is nothing to test.")
        require(n > d + 1, f"The test needs more rows than the {d} columns, but X has {n:g}.")
        if redundant := [self._linear.component.names[j] for j in _redundant_columns(x)]:
            raise ValueError(
                f"The columns {preview(redundant)} are constant or follow from the others, so a full covariance has no "
                "maximum likelihood. Drop them."
            )
        options: dict[str, Any] = {"prior": None, "tol": 1e-8, "progress": self.progress, "random_state": 0}
        fits = Gaussian(**options), type(self)(q, n_init=self._fitted_options["n_init"], **options)
        full, few = (model.fit(x, sample_weight=weights).score(x, sample_weight=weights) for model in fits)
        rows = len(x) if weights is None else weights.sum()
        statistic = max(0.0, 2 * (full - few) * rows / n * (n - 1 - (2 * d + 5) / 6 - 2 * q / 3))
        return LikelihoodRatioTest(float(statistic), df, float(scipy.special.chdtrc(df, statistic)))

    @classmethod
    def from_params(
        cls,
        mean: Any,
        components: Any,
        noise_variance: Any,
        factor_correlations: Any = None,
        *,
        columns: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model with these parameters. ``components`` has one row for each factor.

        The factors are uncorrelated unless ``factor_correlations`` is given, which an oblique ``rotation`` needs.
        """
        is_oblique = options.get("rotation") in ("promax", "oblimin")
        require(factor_correlations is not None or not is_oblique, "An oblique rotation needs factor_correlations.")
        if factor_correlations is not None:
            pattern = as_parameter(components, "components")
            correlations = as_parameter(factor_correlations, "factor_correlations", (len(pattern),) * 2)
            roots_of(correlations, "factor_correlations")
            values, axes = torch.linalg.eigh(correlations)
            components = axes * values.sqrt() @ axes.T @ pattern  # the nearest uncorrelated factors
        return cls._known_factors(mean, components, noise_variance, columns, options)


class PPCA(FactorModel):
    """Probabilistic PCA: factors, and the same noise in every column. ``docs/linear.md`` lists the options.

    The story::

        z[i] ~ Normal(0, I)
        x[i] ~ Normal(mean + components' z[i], noise_variance * I)

    >>> PPCA.from_params(mean=[0, 0], components=[[1, 1]], noise_variance=1).impute([[2.0, np.nan]])
    array([[2., 1.]])
    """


class FactorAnalysis(FactorModel):
    """Factors, and each column's own noise. ``docs/linear.md`` lists the options.

    The story::

        z[i] ~ Normal(0, I)
        x[i] ~ Normal(mean + components' z[i], diag(noise_variance))

    >>> import ppl_models as ppl
    >>> test = FactorAnalysis(3).fit(scores := ppl.datasets.load_abilities()).likelihood_ratio_test(scores)
    >>> round(test.statistic, 2), test.df
    (22.38, 12)
    """

    _noise = LowRankGaussian

    def _shown_loadings(self) -> np.ndarray:
        return self.loadings_.to_numpy()

    def _review(self, family: ConjugateFamily, params: Params, rows: Rows) -> dict[str, Any]:
        # The prior holds a noise variance away from zero. One scoring step shows where it would go without that.
        assert isinstance(family, Linear)
        _, loadings, logs = (part.numpy(force=True) for part in only_state(params))
        white = loadings * np.exp(-logs / 2)[:, None]
        uniquenesses = 1 / (1 + (white**2).sum(1))
        pull = family.component.scatter.numpy(force=True) * np.exp(-logs) / rows.total * (not family.component.flat)
        axes = orthonormal(white.T).T
        if len(axes) > MOST_NEWTON_COLUMNS:
            step = pull / ((1 - (axes**2).sum(1)) ** 2 + pull / 2 + 1e-12)
        else:
            step = np.linalg.solve((np.eye(len(axes)) - axes @ axes.T) ** 2 + np.diag(pull / 2 + 1e-12), pull)
        suspects = np.flatnonzero((uniquenesses * (1 - step) < _HEYWOOD) & (uniquenesses < 0.2))
        if names := [family.component.names[j] for j in suspects]:
            warn(
                f"Heywood case: the factors explain all of {preview(names)}, whose noise is held just above zero. "
                "Try fewer factors, or drop a column that repeats another."
            )
        return {"heywood_columns": names}

    @property
    def heywood_columns_(self) -> list:
        """The columns whose uniqueness the data alone would put below 0.005."""
        self._check_fitted()
        return list(self._attributes.get("heywood_columns", []))
