"""What PCA, PPCA and factor analysis share: fitting, codes and figures."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from ppl_models.components.base import Component, Params, as_parameter, require
from ppl_models.components.lowrank import IsotropicLowRank, LowRankGaussian
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.partitioned import by_partition
from ppl_models.inference import em
from ppl_models.inference.family import ConjugateFamily, Fit, Settings, select
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.kernels import lowrank
from ppl_models.kernels.rows import LARGE, Rows
from ppl_models.kernels.spectrum import Scatter, condensed, summarised
from ppl_models.kernels.spread import Spread
from ppl_models.models.linear.family import Linear, only_state
from ppl_models.models.states import StateModel, name_columns

_MOST_MERGED = 2**13  # cells
_SCREE, _SHUFFLES, _SCREE_ROWS = 20, 20, 20_000


@dataclass(eq=False, repr=False)
class LinearModel(TransformerMixin, StateModel):
    _kinds = ("real",)
    _methods = ("auto", "em", "svi")
    _noise: ClassVar[type[LowRankGaussian]] = IsotropicLowRank
    _stem: ClassVar[str] = "factor"  # of the codes' names

    n_components: Any = 1
    _: KW_ONLY
    method: Any = "auto"

    @property
    def _linear(self) -> Linear:
        self._check_fitted()
        assert isinstance(self.family_, Linear)
        return self.family_

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> LowRankGaussian:
        return self._noise(columns, 1, device, checks.whole_number(self.n_components, "n_components"))

    def _structure(self, component: Component, prior: Params) -> Linear:
        raise NotImplementedError

    def _sized(self, n_factors: int) -> Self:
        twin = copy.copy(self)
        twin.n_components = n_factors
        return twin

    def _saved_family(self, schema: Schema, tensors: Params) -> ConjugateFamily:
        return StateModel._saved_family(self._sized(tensors["params.loadings"].shape[-1]), schema, tensors)

    def _size_for(self, scatter: Scatter) -> Any:
        """``n_components``, in the light of the data."""
        return self.n_components

    def _fit_size(
        self, schema: Schema, rows: Rows, scatter: Scatter, settings: Settings, rng: np.random.Generator
    ) -> tuple[Linear, Fit]:
        component = self._component(schema.columns, rows.x.device)
        family = self._structure(component, checks.override_prior(component.prior_around(scatter), self.prior))
        family.starts_at_random = family.is_isotropic and self.method == "em"
        family.has_local_optima = not family.is_isotropic and (settings.n_init or 1) > 1
        direct = self.method == "auto" and scatter.complete and settings.tol and not family.has_local_optima
        if direct:
            fit = family.solve(scatter, settings)
            if fit.converged and not isinstance(self.prior, Mapping):
                return family, fit._replace(params=family.rotated(fit.params))
            fit = em.climb(family, fit.params, condensed(rows, scatter), settings)
            return family, fit._replace(params=family.canonical(fit.params, rows))
        return family, self._run(family, rows if self.method == "svi" else condensed(rows, scatter), settings, rng)

    def _fit_by_bic(
        self, schema: Schema, rows: Rows, scatter: Scatter, settings: Settings, rng: np.random.Generator
    ) -> Learned:
        """Add factors until two in a row have made BIC worse, or they outnumber the covariance's entries."""
        tried: list[dict[str, Any]] = []
        few, d = condensed(rows, scatter), len(schema.columns)
        for q in range(1, max(2, min(d, rows.n - 1))):
            family, fit = self._sized(q)._fit_size(schema, rows, scatter, settings, rng)
            total = float(few.summed(partial(family.expect, select(fit.params, None)))["log_likelihood"])
            bic = -2 * total + family.n_parameters * float(np.log(scatter.total))
            if all(bic < other["bic"] for other in tried):
                best = family, fit
            tried.append({"n_components": q, "log_likelihood": total, "n_parameters": family.n_parameters, "bic": bic})
            if q >= best[0].component.n_factors + 2 or family.n_parameters == d * (d + 3) // 2:
                break
        return Learned(*best, {"selection": tried})

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        rows = every = given.rows(x)
        if self._noise is LowRankGaussian and math.prod(x.shape) <= _MOST_MERGED:  # weights and repeats take one route
            rows = rows.pilot().merged()
        is_spread = isinstance(rows.x, Spread)
        scatter = Scatter(rows.pilot() if is_spread else rows)
        if (is_spread or (rows.n > LARGE and not scatter.complete)) and self.method != "svi":
            scatter.complete = False
            if few := summarised(rows):
                rows, scatter = few, Scatter(few)
        rows = (rows if scatter.complete else rows.merged()).to(checks.usable_device(self.device))
        if isinstance(self.n_components, str):
            checks.one_of(self.n_components, "n_components, if it is not a number,", ("bic",))
            family, fit, attributes = self._fit_by_bic(schema, rows, scatter, settings, rng)
        else:
            sized = self._sized(self._size_for(scatter))
            (family, fit), attributes = sized._fit_size(schema, rows, scatter, settings, rng), {}
        assert isinstance(family, Linear)
        return Learned(family, fit, attributes | self._review(family, fit.params, rows)), every.to(
            rows.x.device
        ) if is_spread or every.n > LARGE else rows

    @classmethod
    def _known_factors(cls, mean: Any, components: Any, noise: Any, columns: Sequence | None, options: dict) -> Self:
        directions, centre = as_parameter(components, "components"), as_parameter(mean, "mean").reshape(1, -1)
        require(directions.dim() == 2, f"components must have shape (factors, columns), got {tuple(directions.shape)}.")
        given = {
            "means": centre,
            "components": directions[None],
            "noise_variance": as_parameter(noise, "noise_variance")[None],
        }
        numbers = [Column(name, "real") for name in name_columns(columns, centre.shape[1])]
        options.setdefault("n_components", len(directions))
        return cls(**options)._from(numbers, columns is not None, given)

    @property
    def n_components_(self) -> int:
        """The length of the code, as it was given or chosen."""
        return self._linear.component.n_factors

    @property
    def mean_(self) -> np.ndarray:
        """Of each column."""
        return self._parameter("means")

    @property
    def components_(self) -> np.ndarray:
        """Shape (factors, columns)."""
        return self._parameter("loadings").T

    @property
    def noise_variance_(self) -> Any:
        """One number; in factor analysis, one for each column."""
        return self._parameter("noise_variance")[()]

    @property
    def selection_(self) -> pd.DataFrame:
        """The sizes that ``n_components="bic"`` tried."""
        self._check_fitted()
        if "selection" not in self._attributes:
            raise AttributeError("selection_ needs a fit with n_components='bic'.")
        return pd.DataFrame(self._attributes["selection"]).set_index("n_components")

    def get_covariance(self) -> np.ndarray:
        """The model's covariance matrix."""
        self._check_fitted()
        factors = only_state(self.params_)
        return (factors.loadings @ factors.loadings.T + torch.diag(factors.noise)).numpy(force=True)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of ``transform``."""
        return np.array([f"{self._stem}_{i}" for i in range(self.n_components_)], dtype=object)

    def _projection(self) -> Tensor:
        """The matrix that takes a complete row's deviation from the mean to its code."""
        raise NotImplementedError

    def _codes(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _code_covariances(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _infer(self, x: Tensor) -> lowrank.Posterior:
        return lowrank.infer(x, only_state(self.params_))

    @by_partition
    def transform(self, X: Any) -> Any:
        """The expected code of each row, given its observed cells."""
        table, _, x = self._read(X)
        weights = self._once("projection", lambda: self._projection().numpy(force=True))
        codes = x.numpy() @ weights
        codes -= self._once("offset", lambda: self.mean_ @ weights)
        if len(gappy := np.flatnonzero(np.isnan(codes[:, 0]))):
            codes[gappy] = self._by_chunk(x[gappy], codes.shape[1:], lambda rows, _: self._codes(rows)).numpy()
        return table.beside(codes, list(self.get_feature_names_out()))

    def code_covariances(self, X: Any) -> np.ndarray:
        """The posterior covariance of each row's code, shape (rows, factors, factors). Gaps widen it."""
        x, q = self._read(X)[2], self.n_components_
        return self._by_chunk(x, (q, q), lambda rows, _: self._code_covariances(rows)).numpy()

    def inverse_transform(self, Z: Any) -> Any:
        """The expected row for each code."""
        table, codes = self._read_codes(Z, list(self.get_feature_names_out()))
        return self._decoded(
            torch.addmm(torch.from_numpy(self.mean_), codes, torch.from_numpy(self.components_)), table
        )

    def _shown_loadings(self) -> np.ndarray:
        """Shape (columns, factors)."""
        return self.components_.T

    def plot_scree(self, X: Any) -> Any:
        """Draw the eigenvalues of ``X`` beside those with each column shuffled (Horn's parallel analysis).

        Factor analysis takes them from the correlations, and the others from the covariances. Gaps count as the mean.
        """
        from ppl_models.plots.factors import plot_scree

        x, rng = self._read(X)[2].numpy(), np.random.default_rng(self._seed)
        x = x[rng.permutation(len(x))[:_SCREE_ROWS]]

        def eigenvalues(cells: np.ndarray, rough: bool) -> np.ndarray:
            scatter = Scatter(Rows(torch.from_numpy(cells), torch.ones(len(x), dtype=torch.float64)))
            return scatter.leading(
                min(_SCREE, *x.shape), None if self._linear.is_isotropic else scatter.sd, rough
            ).values

        chance = np.quantile([eigenvalues(rng.permuted(x, axis=0), True) for _ in range(_SHUFFLES)], 0.95, axis=0)
        return plot_scree(eigenvalues(x, False), chance, self.n_components_)

    def plot_loadings(self) -> Any:
        """Draw the loadings as a heat map. Those of factor analysis are standardised."""
        from ppl_models.plots.factors import plot_loadings

        return plot_loadings(self._shown_loadings(), self._linear.component.names, list(self.get_feature_names_out()))

    def plot_biplot(self, X: Any, hue: Any = None, factors: tuple[int, int] = (0, 1)) -> Any:
        """Draw the rows' codes on two ``factors``, with an arrow for each column.

        ``hue`` labels the rows, or names the column of ``X`` that does.
        """
        from ppl_models.plots.factors import hue_of, plot_biplot

        shown, q = list(factors), self.n_components_
        require(
            len(shown) == 2 and set(shown) <= set(range(q)),
            f"A biplot needs two of the model's {q} factors, numbered from 0, but got {factors}.",
        )
        codes = np.asarray(self.transform(X))[:, shown]
        labels = hue_of(X, hue, len(codes))
        names = self._linear.component.names
        return plot_biplot(
            codes, labels, self._shown_loadings()[:, shown], names, list(self.get_feature_names_out()[shown])
        )
