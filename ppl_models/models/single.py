"""Single distributions: every row comes from the same one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, as_parameter, require
from ppl_models.components.discrete import BernoulliColumns, CategoricalColumns
from ppl_models.components.product import component_for
from ppl_models.components.table import JointColumns
from ppl_models.estimator.verbs import Classifies
from ppl_models.io.columns import Column
from ppl_models.models.states import StateFamily, StateModel, categorical_columns, count_rows, name_columns


class Single(StateFamily):
    has_local_optima = False

    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Draw the parameters once, then each row independently."""
        params = self.component.sample_parameters()
        only_state = torch.tensor(0, device=self.component.device)
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            return pyro.sample("x", self.component.distribution(params, only_state), obs=x)


class SingleModel(StateModel):
    def _structure(self, component: Component, prior: Params) -> StateFamily:
        return Single(component, prior, flat=self.prior is None)


class Bernoulli(SingleModel):
    """Independent coin flips, one coin for each column. ``docs/estimators.md`` lists the options.

    The story::

        probs[j] ~ Beta(alpha, beta)
        x[i, j]  ~ Bernoulli(probs[j])

    >>> Bernoulli(prior=None).fit([1, 0, 1, 1, None]).probs_
    array([0.75])
    """

    _kinds = ("binary",)

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return BernoulliColumns(columns, 1, device)

    @property
    def probs_(self) -> np.ndarray:
        """The probability of each column's second category (1, True, or the later label), shape (columns,)."""
        return self._parameter("probs")

    @classmethod
    def from_params(cls, probs: Any, *, columns: Sequence | None = None, **options: Any) -> Self:
        """A model with these probabilities of a 1. Naming the ``columns`` makes it sample frames."""
        heads = as_parameter(probs, "probs").reshape(1, -1)
        coins = [Column(name, "binary", "int64", (0, 1)) for name in name_columns(columns, heads.shape[1])]
        return cls(**options)._from(coins, columns is not None, {"probs": heads})


class Categorical(SingleModel):
    """Independent dice, one for each column. ``docs/estimators.md`` lists the options.

    The story::

        probs[j] ~ Dirichlet(concentration)
        x[i, j]  ~ Categorical(probs[j])

    >>> Categorical(prior=None).fit(["a", "b", "a", "a"]).probs_
    [array([0.75, 0.25])]
    """

    _kinds = ("categorical",)

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return CategoricalColumns(columns, 1, device)

    @property
    def probs_(self) -> list[np.ndarray]:
        """For each column, the probabilities of its ``categories_``."""
        return self._tables()

    @classmethod
    def from_params(
        cls, probs: Sequence, *, columns: Sequence | None = None, categories: Sequence | None = None, **options: Any
    ) -> Self:
        """A model with one vector of probabilities for each column. A lone vector makes one column."""
        tables = [as_parameter(table, "probs")[None] for table in ([probs] if np.ndim(probs[0]) == 0 else probs)]
        dice = categorical_columns(columns, [table.shape[-1] for table in tables], categories)
        return cls(**options)._from(dice, columns is not None, {"probs": tables})


class JointTable(SingleModel, Classifies):
    """One probability for every combination of categories. ``docs/estimators.md`` lists the options.

    With n columns of k categories that makes k^n - 1 parameters; more than 2^24 cells are refused. The story::

        probs ~ Dirichlet(concentration)
        x[i]  ~ Categorical(probs)

    >>> model = JointTable().fit([[0, 0], [1, 1], [1, 1], [2, 0]])
    >>> model.n_parameters_, model.predict([[1]], target=1)
    (5, array([1]))
    """

    _kinds = ("categorical",)

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return JointColumns(columns, 1, device)

    @property
    def probs_(self) -> np.ndarray:
        """The table, with one axis for each column."""
        self._check_fitted()
        return self.params_["log_probs"].exp().numpy(force=True).reshape([len(labels) for labels in self.categories_])

    @classmethod
    def from_params(
        cls, probs: Any, *, columns: Sequence | None = None, categories: Sequence | None = None, **options: Any
    ) -> Self:
        """A model with this table, which has one axis for each column."""
        table = as_parameter(probs, "probs")
        axes = categorical_columns(columns, table.shape, categories)
        return cls(**options)._from(axes, columns is not None, {"probs": table[None]})


@dataclass(eq=False, repr=False)
class Gaussian(SingleModel):
    """One multivariate normal distribution. ``docs/estimators.md`` lists the options.

    The story, for ``covariance_type="full"``; ``"diag"`` and ``"spherical"`` draw precisions from a gamma::

        precision ~ Wishart(degrees_of_freedom, covariance^-1)
        mean      ~ Normal(prior mean, (mean_precision * precision)^-1)
        x[i]      ~ Normal(mean, precision^-1)

    >>> model = Gaussian.from_params(mean=[0, 0], covariance=[[1, 0.5], [0.5, 1]])
    >>> model.impute([[2.0, np.nan]])
    array([[2., 1.]])
    """

    _kinds = ("real",)
    covariance_type: str = "full"

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return component_for(columns, 1, device, self.covariance_type)

    @property
    def mean_(self) -> np.ndarray:
        """Of each column."""
        return self._parameter("means")

    @property
    def covariance_(self) -> np.ndarray:
        """A matrix, a vector of variances for ``"diag"``, or one variance for ``"spherical"``."""
        return self._parameter("covariances")

    @classmethod
    def from_params(cls, mean: Any, covariance: Any, *, columns: Sequence | None = None, **options: Any) -> Self:
        """A model with this mean and covariance. The covariance's shape gives its type."""
        means, spread = as_parameter(mean, "mean").reshape(1, -1), as_parameter(covariance, "covariance")
        require(
            spread.dim() <= 2, f"covariance must be a matrix, a vector or a number, got shape {tuple(spread.shape)}."
        )
        options.setdefault("covariance_type", ("spherical", "diag", "full")[spread.dim()])
        model = cls(**options)
        given = {"means": means, "covariances": spread if model.covariance_type == "tied" else spread[None]}
        return model._from(
            [Column(name, "real") for name in name_columns(columns, means.shape[1])], columns is not None, given
        )
