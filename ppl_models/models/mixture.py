"""Mixtures: each row picks a component, then is drawn from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
from torch import Tensor

from ppl_models.components.base import Component, Params, Quantity, as_parameter, as_probabilities, require
from ppl_models.distributions.rows import Choice
from ppl_models.inference.family import ConjugateFamily
from ppl_models.io.columns import Column
from ppl_models.kernels.alignment import reorder
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.mixing import log_ratio
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows
from ppl_models.models.hidden_state import HiddenStateModel
from ppl_models.models.states import (
    StateFamily,
    categorical_columns,
    count_rows,
    mixed_columns,
    name_columns,
)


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
        """Renumber each draw's components, unless the prior tells them apart."""
        if self.extra_rows.min() < self.extra_rows.max():
            return super().align(draws, pivot, rows)
        order = self._matching_orders(draws, pivot, rows)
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


def student_tails(dispersions: Any, df: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The further arguments of ``from_params``. If either is given, it sets ``tails`` in ``options``."""
    if dispersions is not None or df is not None:
        require(options.setdefault("tails", "student") == "student", "dispersions and df need tails='student'.")
    return {"dispersions": dispersions, "df": df}


class MixtureModel(HiddenStateModel):
    def _weak_prior(self, component: Component, rows: Rows) -> Params:
        concentration = rows.x.new_full((component.n_states,), 1 + 1 / component.n_states)
        return {"weight_concentration": concentration} | component.weak_prior(rows)

    def _structure(self, component: Component, prior: Params) -> StateFamily:
        return Mixed(component, prior, flat=self.prior is None)

    def _review(self, family: ConjugateFamily, params: Params, rows: Rows) -> dict[str, Any]:
        assert isinstance(family, Mixed)
        sizes = params["log_weights"].exp() * (rows.total + family.extra_rows.sum()) - family.extra_rows
        idle = sizes < 0.5
        if rows.n < 10 * family.n_states:  # with few distinct rows, components can also be copies of each other
            idle |= family.never_winning(params, rows.pilot())
        return self._unused(idle)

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

    With ``tails="student"`` the numeric columns are a multivariate t, which outliers hardly move::

        df[k] - 2 ~ Gamma(df_shape, df_rate)
        x[i]      ~ StudentT(df[z[i]], means[z[i]], dispersions[z[i]])

    >>> import ppl_models as ppl
    >>> model = Mixture(3, random_state=0).fit(ppl.datasets.load_penguins())
    >>> model.sample(3, given={"species": "Gentoo"}, random_state=0)["island"].tolist()
    ['Biscoe', 'Biscoe', 'Biscoe']
    """

    _kinds = ("real", "categorical", "binary", "count")
    covariance_type: str = "full"
    tails: str = "normal"

    means_ = GaussianMixture.means_
    covariances_ = GaussianMixture.covariances_
    probs_ = LatentClass.probs_

    @property
    def rates_(self) -> np.ndarray:
        """Shape (components, count columns)."""
        return self._parameter("rates")

    @property
    def dispersions_(self) -> np.ndarray:
        """With Student tails, the scale matrices, shaped like ``covariances_``. Times df / (df - 2), they are those."""
        return self._parameter("dispersions")

    @property
    def df_(self) -> np.ndarray:
        """With Student tails, each component's degrees of freedom."""
        return self._parameter("df")

    @classmethod
    def from_params(
        cls,
        weights: Any,
        means: Any = None,
        covariances: Any = None,
        probs: Sequence = (),
        rates: Any = None,
        *,
        dispersions: Any = None,
        df: Any = None,
        columns: Sequence | None = None,
        categories: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model whose columns are the numeric ones, then the categorical ones, then the counts.

        For Student tails, pass ``dispersions`` and ``df`` instead of ``covariances``.
        """
        mixed = mixed_columns(columns, means, probs, rates, categories)
        given = {"weights": weights, "means": means, "covariances": covariances, "probs": probs, "rates": rates}
        given |= student_tails(dispersions, df, options)
        options.setdefault("n_components", len(weights))
        return cls(**options)._from(mixed, columns is not None, given)
