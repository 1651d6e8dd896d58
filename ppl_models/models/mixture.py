"""Mixtures: each row picks a component, then is drawn from it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from ppl_models.components.base import Component, Params, Quantity, as_parameter, as_probabilities, require
from ppl_models.components.product import component_for
from ppl_models.distributions.rows import Choice
from ppl_models.estimator import checks
from ppl_models.estimator.labels import encode_labels, name_states
from ppl_models.inference.family import ConjugateFamily, select
from ppl_models.io.columns import Column
from ppl_models.io.tables import Table, as_table
from ppl_models.kernels.alignment import best_orders, probe_rows, reorder
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.mixing import log_ratio
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows
from ppl_models.models.states import StateFamily, StateModel, categorical_columns, count_rows, name_columns


class Mixed(StateFamily):
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Each row picks a component ``z``, then is drawn from it. ``y`` holds ``z`` where it is known, else NaN."""
        weights = self.component.site("weights", dist.Dirichlet(self.prior["weight_concentration"]))
        params = self.component.sample_parameters()
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            z = pyro.sample("z", Choice(weights), infer={"enumerate": "parallel"})
            if y is not None:
                pyro.factor("y", (y.isnan() | (y == z)).double().log())
            return pyro.sample("x", self.component.distribution(params, z), obs=x)

    def __init__(self, component: Component, prior: Params, flat: bool) -> None:
        super().__init__(component, prior, flat)
        require(prior["weight_concentration"] >= 1, "prior['weight_concentration'] must be at least 1.")
        self.extra_rows = (prior["weight_concentration"] - 1) * (not flat)
        self.shapes = self.shapes | {"log_weights": (self.n_states,)}
        self.n_parameters += self.n_states - 1
        self.has_local_optima = self.n_states > 1

    def log_weights(self, params: Params) -> Tensor:
        return params["log_weights"]

    def sites(self, params: Params) -> Params:
        return {"weights": params["log_weights"].exp()} | super().sites(params)

    def params_from(self, sites: Params) -> Params:
        return super().params_from(sites) | {"log_weights": sites["weights"].log()}

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        x, weights = self._seeds(rows, numbers, rng)
        return self.component.start(x, weights) | self._weights_from(weights.sum(-1) + 0.01 / self.n_states)

    @staticmethod
    def _weights_from(counts: Tensor) -> Params:
        return {"log_weights": log_ratio(counts, counts.sum(-1, keepdim=True))}

    def maximise(self, params: Params, sums: Sums) -> Params:
        return super().maximise(params, sums) | self._weights_from(sums["state_counts"] + self.extra_rows)

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        draws = gamma(sums["state_counts"] + self.prior["weight_concentration"], rng)
        return super().draw(params, sums, rng) | self._weights_from(draws)

    def align(self, draws: Params, pivot: Params, rows: Rows) -> Params:
        """Renumber each draw's components so that they claim the same rows as the pivot's."""
        if self.extra_rows.min() < self.extra_rows.max():
            return super().align(draws, pivot, rows)
        probes = rows.sample(probe_rows(self.n_states), np.random.default_rng(0))
        target = self.assign(pivot, probes).shares / probes.weights
        batches = self._batches(draws, probes.n)
        overlaps = torch.cat([self.assign(select(draws, batch), probes).shares @ target.T for batch in batches])
        named = [] if rows.labels is None else rows.labels[~rows.labels.isnan()].unique().long().tolist()
        order = best_orders(overlaps, fixed=named)
        draws = {name: reorder(value, order, 1) if value.shape[1] > 1 else value for name, value in draws.items()}
        return super().align(draws, pivot, rows)

    def log_prior(self, params: Params) -> Tensor | float:
        if self.component.flat:
            return 0.0
        return super().log_prior(params) + params["log_weights"].clamp(min=-1e300) @ self.extra_rows

    def canonical(self, params: Params, rows: Rows) -> Params:
        """The largest component comes first, unless labels or the prior tell the components apart."""
        params = super().canonical(params, rows)
        if rows.labels is not None or self.extra_rows.min() < self.extra_rows.max():
            return params
        order = params["log_weights"].round(decimals=9).argsort(descending=True, stable=True)
        return {name: value[order] if len(value) == self.n_states else value for name, value in params.items()}

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return {"weights": Quantity(params["log_weights"].exp(), {"component": None})} | super().quantities(params)

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        weights = as_probabilities(given["weights"], "weights", (self.n_states,))
        return super().from_quantities(given) | {"log_weights": weights.log()}


@dataclass(eq=False, repr=False)
class MixtureModel(TransformerMixin, StateModel):
    """The verbs that concern the hidden component."""

    _uses_y = True
    n_components: int = 1

    def _n_states(self) -> int:
        n_states = checks.whole_number(self.n_components, "n_components")
        require(n_states <= 2**16, f"n_components is {n_states:,}, and the limit is {2**16:,}.")
        return n_states

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return component_for(columns, self._n_states(), device, getattr(self, "covariance_type", "full"))

    def _weak_prior(self, component: Component, rows: Rows) -> Params:
        concentration = rows.x.new_full((component.n_states,), 1 + 1 / component.n_states)
        return {"weight_concentration": concentration} | component.weak_prior(rows)

    def _structure(self, component: Component, prior: Params) -> StateFamily:
        return Mixed(component, prior, flat=self.prior is None)

    def _labels(self, y: Table | None) -> tuple[Tensor | None, dict[str, Any]]:
        if y is None:
            return None, {}
        if checks.whole_number(self.n_components, "n_components") == 1:
            warnings.warn("y is ignored, since n_components=1 leaves nothing to label.", stacklevel=4)
            return None, {}
        names = name_states(y, self.n_components)
        return encode_labels(y, names), {"classes": names}

    def _known(self, y: Table | None) -> Tensor | None:
        return None if y is None else encode_labels(y, self._state_labels())

    def _review(self, family: ConjugateFamily, params: Params, rows: Rows) -> dict[str, Any]:
        assert isinstance(family, Mixed)
        sizes = params["log_weights"].exp() * (rows.total + family.extra_rows.sum()) - family.extra_rows
        idle = sizes < 0.5
        if rows.n < 10 * family.n_states:  # with few distinct rows, components can also be copies of each other
            winners = family.assign(params, rows).shares.max(0).indices
            idle |= torch.bincount(winners, minlength=family.n_states) == 0
        if unused := idle.nonzero()[:, 0].tolist():
            warnings.warn(f"Components {unused} explain no row. Use a smaller n_components.", stacklevel=4)
        return {"unused_components": unused}

    def _state_labels(self) -> list:
        self._check_fitted()
        return self._attributes.get("classes") or list(range(self.family_.n_states))

    @property
    def classes_(self) -> np.ndarray:
        """The components' names: the labels of ``y`` if it was given, else their numbers."""
        return pd.Series(self._state_labels()).to_numpy()

    @property
    def unused_components_(self) -> list[int]:
        """The components that explain no training row."""
        self._check_fitted()
        return list(self._attributes.get("unused_components", []))

    @property
    def weights_(self) -> np.ndarray:
        """Each component's probability. Without labels, the largest comes first."""
        return self._parameter("weights")

    def _memberships(self, x: Tensor) -> Tensor:
        shape = (self.family_.n_states,)
        return self._by_chunk(x, shape, lambda rows, _: self.family_.state_probabilities(self.params_, rows).T)

    def _hues(self, x: Tensor) -> tuple[np.ndarray, Sequence]:
        def most_probable(rows: Tensor, _: slice) -> Tensor:
            return self.family_.state_probabilities(self.params_, rows).max(0).indices

        return self._by_chunk(x, (), most_probable).numpy().astype(int), self._state_labels()

    def predict_proba(self, X: Any, target: Any = None) -> Any:
        """Each component's probability given a row's observed cells.

        With ``target``, the probabilities of that column's categories instead, given the other cells.
        """
        if target is not None:
            return self._predict_target_proba(X, target)
        table, _, x = self._read(X)
        return table.beside(self._memberships(x).numpy(), self._state_labels())

    def predict(self, X: Any, target: Any = None) -> Any:
        """Each row's most probable component; with ``target``, that column's most probable category."""
        if target is not None:
            return self._predict_target(X, target)
        table, _, x = self._read(X)
        return table.beside(self.classes_[self._hues(x)[0]], "component")

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """``fit``, then ``predict``."""
        return self.fit(X, y, sample_weight).predict(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of ``transform``."""
        return np.array([f"component_{label}" for label in self._state_labels()], dtype=object)

    def transform(self, X: Any) -> Any:
        """The latent code of each row, which is its components' probabilities."""
        table, _, x = self._read(X)
        return table.beside(self._memberships(x).numpy(), list(self.get_feature_names_out()))

    def inverse_transform(self, Z: Any) -> Any:
        """The expected row for each row of component probabilities, with categories at their mode."""
        self._check_fitted()
        table, width = as_table(Z), len(self.schema_.columns)
        shape = (table.n, self.family_.n_states)
        codes = as_probabilities(table.numbers(list(range(table.width))), "Z", shape)

        def decode(shares: Tensor, _: slice) -> Tensor:
            return self.family_.component.impute(
                self.params_, shares.new_full((len(shares), width), torch.nan), shares.T
            )

        return self._decoded(self._by_chunk(codes, (width,), decode), table)


@dataclass(eq=False, repr=False)
class GaussianMixture(MixtureModel):
    """A mixture of multivariate normal distributions. ``docs/estimators.md`` lists the options.

    The story, for ``covariance_type="full"``. ``"tied"`` draws one precision for all components, and ``"diag"`` and
    ``"spherical"`` draw theirs from a gamma::

        weights       ~ Dirichlet(weight_concentration)
        precisions[k] ~ Wishart(degrees_of_freedom, covariance^-1)
        means[k]      ~ Normal(mean, (mean_precision * precisions[k])^-1)
        z[i]          ~ Categorical(weights)
        x[i]          ~ Normal(means[z[i]], precisions[z[i]]^-1)

    >>> import ppl_models as ppl
    >>> GaussianMixture(2, random_state=0).fit(ppl.datasets.load_faithful()).means_.round(1)
    array([[ 4.3, 80. ],
           [ 2. , 54.5]])
    """

    _kinds = ("real",)
    covariance_type: str = "full"

    @property
    def means_(self) -> np.ndarray:
        """Shape (components, numeric columns)."""
        return self._parameter("means")

    @property
    def covariances_(self) -> np.ndarray:
        """Shape (K, D, D) for ``"full"``, (D, D) for ``"tied"``, (K, D) for ``"diag"`` and (K,) for ``"spherical"``."""
        return self._parameter("covariances")

    @classmethod
    def from_params(
        cls, weights: Any, means: Any, covariances: Any, *, columns: Sequence | None = None, **options: Any
    ) -> Self:
        """A model with these parameters. Pass ``covariance_type`` unless the covariances are full."""
        centres = as_parameter(means, "means")
        require(centres.dim() == 2, f"means must have shape (components, columns), got {tuple(centres.shape)}.")
        numbers = [Column(name, "real") for name in name_columns(columns, centres.shape[1])]
        given = {"weights": weights, "means": means, "covariances": covariances}
        options.setdefault("n_components", len(centres))
        return cls(**options)._from(numbers, columns is not None, given)


class LatentClass(MixtureModel):
    """A mixture in which every column is categorical. ``docs/estimators.md`` lists the options.

    The story::

        weights     ~ Dirichlet(weight_concentration)
        probs[k, j] ~ Dirichlet(concentration)
        z[i]        ~ Categorical(weights)
        x[i, j]     ~ Categorical(probs[z[i], j])

    >>> model = LatentClass.from_params([0.5, 0.5], [[[0.9, 0.1], [0.1, 0.9]]] * 2)
    >>> model.predict_proba([[1, None]]).round(2)
    array([[0.1, 0.9]])
    """

    _kinds = ("categorical",)

    @property
    def probs_(self) -> list[np.ndarray]:
        """For each categorical column, the probabilities of its ``categories_``, shape (components, categories)."""
        return self._tables()

    @classmethod
    def from_params(
        cls,
        weights: Any,
        probs: Sequence,
        *,
        columns: Sequence | None = None,
        categories: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model with these parameters. ``probs`` holds one (components, categories) array for each column."""
        items = categorical_columns(columns, [np.shape(table)[-1] for table in probs], categories)
        given = {"weights": weights, "probs": probs}
        options.setdefault("n_components", len(weights))
        return cls(**options)._from(items, columns is not None, given)


@dataclass(eq=False, repr=False)
class Mixture(MixtureModel):
    """A mixture over a table of numbers, categories and counts. ``docs/estimators.md`` lists the options.

    Within a component the numeric columns are one multivariate normal, as in ``GaussianMixture``; each categorical
    column is as in ``LatentClass``; and each count column is Poisson::

        rates[k, j] ~ Gamma(shape, rate)
        x[i, j]     ~ Poisson(rates[z[i], j])

    >>> import ppl_models as ppl
    >>> model = Mixture(3, random_state=0).fit(ppl.datasets.load_penguins())
    >>> model.sample(3, given={"species": "Gentoo"}, random_state=0)["island"].tolist()
    ['Biscoe', 'Biscoe', 'Biscoe']
    """

    _kinds = ("real", "categorical", "binary", "count")
    covariance_type: str = "full"

    means_ = GaussianMixture.means_
    covariances_ = GaussianMixture.covariances_
    probs_ = LatentClass.probs_

    @property
    def rates_(self) -> np.ndarray:
        """Shape (components, count columns)."""
        return self._parameter("rates")

    @classmethod
    def from_params(
        cls,
        weights: Any,
        means: Any = None,
        covariances: Any = None,
        probs: Sequence = (),
        rates: Any = None,
        *,
        columns: Sequence | None = None,
        categories: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model whose columns are the numeric ones, then the categorical ones, then the counts."""
        n_real, n_count = (0 if block is None else np.shape(block)[-1] for block in (means, rates))
        names = name_columns(columns, n_real + len(probs) + n_count)
        middle = names[n_real : n_real + len(probs)]
        mixed = [
            *(Column(name, "real") for name in names[:n_real]),
            *categorical_columns(middle, [np.shape(table)[-1] for table in probs], categories),
            *(Column(name, "count", "int64") for name in names[n_real + len(probs) :]),
        ]
        given = {"weights": weights, "means": means, "covariances": covariances, "probs": probs, "rates": rates}
        options.setdefault("n_components", len(weights))
        return cls(**options)._from(mixed, columns is not None, given)
