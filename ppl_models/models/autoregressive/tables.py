"""Autoregressive models of tables. ``docs/autoregressive.md`` lists their options."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ppl_models.components.base import MOST_PARAMETERS, Params, require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.verbs import Classifies
from ppl_models.io.detect import declared_types, is_zeros_and_ones
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows
from ppl_models.models.autoregressive.columns import Masked, Orderless, Shared
from ppl_models.models.autoregressive.family import ChainLearner, ChainRule
from ppl_models.models.neural.base import NeuralEstimator, read_columns

_NETWORKS: dict[str, Any] = {"shared": Shared, "masked": Masked, "orderless": Orderless}


@dataclass(eq=False, repr=False)
class ChainEstimator(NeuralEstimator, Classifies):
    _: KW_ONLY
    n_particles: int = 256

    def _chain(self, build: Any, schema: Schema, prior: Params) -> ChainRule:
        return ChainRule(build, prior, len(schema.columns), checks.whole_number(self.n_particles, "n_particles"))

    def _learner(self, family: ChainRule, rows: Rows, batch_size: int, rng: np.random.Generator) -> ChainLearner:
        return ChainLearner(family, rows)

    def bits_per_dimension(self, X: Any) -> float:
        """Minus the log-likelihood in bits, for each observed cell."""
        x = self._read(X)[2]
        return -float(self._scores(self.params_, x).sum() / (~x.isnan()).sum() / np.log(2))


@dataclass(eq=False, repr=False)
class TableChain(ChainEstimator):
    _kinds: ClassVar[Any] = ("categorical", "binary")
    _network: ClassVar[str] = "shared"
    _orderings: ClassVar[int] = 1  # by default

    _: KW_ONLY
    ordering: Any = None
    n_orderings: int | None = None
    window: int | None = None

    def _detect(self, given: Given) -> Schema:
        likelihood = "bernoulli" if self.column_types is None and is_zeros_and_ones(given.table) else "categorical"
        return read_columns(given.table, likelihood, self.column_types, given.weights, type(self).__name__)

    def _hidden(self, n: float, width: int) -> list[int]:
        return [500 if n * width > 10**4 else 128]

    def _orders(self, schema: Schema, is_agnostic: bool) -> list[list[int]]:
        width, default = (
            len(schema.columns),
            8 if is_agnostic else 1 if self.window or self.ordering is not None else self._orderings,
        )
        count = default if self.n_orderings is None else checks.whole_number(self.n_orderings, "n_orderings")
        require(count <= 128, "n_orderings may be at most 128.")
        require(
            count == 1 or is_agnostic or self._network == "masked",
            "Several orderings need ordering='agnostic', or MADE.",
        )
        rng = np.random.default_rng(0)
        orders = [list(range(width)), *(rng.permutation(width).tolist() for _ in range(count))]
        if isinstance(self.ordering, str | None):
            checks.one_of(self.ordering, "ordering", (None, "natural", "random", "agnostic"))
            return orders[1:] if self.ordering == "random" or is_agnostic else orders[:-1]
        given = [schema.index(name) for name in self.ordering]
        require(sorted(given) == orders[0], "ordering must list every column once.")
        return [given, *orders[1:-1]]

    def _design(self, given: Given, schema: Schema, x: Tensor) -> dict[str, Any]:
        n, window = len(x) if given.weights is None else float(given.weights.sum()), self.window
        is_agnostic = (
            bool(x.sum().isnan()) and window is None if self.ordering is None else str(self.ordering) == "agnostic"
        )
        require(not is_agnostic or window is None, "A window needs a fixed ordering, not ordering='agnostic'.")
        network, hidden = "orderless" if is_agnostic else self._network, self._hidden(n, x.shape[1])
        design = self._chosen([hidden[0] // 2] * 2 if is_agnostic and hidden else hidden)
        require(
            network != "shared" or len(design["hidden"]) == 1, "With a fixed ordering this model has one hidden layer."
        )
        require(bool(hidden) or not design["hidden"], "FVSBN has no hidden layer. Use NADE or MADE.")
        states = sum(1 if column.kind == "binary" else len(column.categories) or 1 for column in schema.columns)
        orders = self._orders(schema, is_agnostic)
        size = states * (
            2 * max(design["hidden"], default=states) + (states * len(orders) if network == "masked" else 0)
        )
        require(
            size <= MOST_PARAMETERS,
            f"This network needs {size:,} weights and masks, and the limit is {MOST_PARAMETERS:,}.",
        )
        return design | {
            "network": network,
            "orders": orders,
            "window": None if window is None else checks.whole_number(window, "window"),
            "n_components": checks.whole_number(getattr(self, "n_components", 1), "n_components"),
            "weight_decay": float(np.clip(6 * x.shape[1] / n, 0.02, 8)),
        }

    def _assemble(self, schema: Schema, design: dict[str, Any], prior: Params) -> ChainRule:
        return self._chain(partial(_NETWORKS[design["network"]], schema.columns, design, prior), schema, prior)

    @property
    def orderings_(self) -> list[list]:
        """Each ordering's columns, first to last."""
        return [[self.schema_.columns[j].name for j in order] for order in self._neural.template.orders.tolist()]


class FVSBN(TableChain):
    """The fully visible sigmoid belief network: a logistic regression of each column on those before it.

    The story::

        x[i, j] ~ Categorical(logits=bias[j] + weights[j] @ x[i, :j])

    >>> X = np.random.default_rng(0).integers(2, size=(300, 1)).repeat(2, 1)
    >>> FVSBN(random_state=0).fit(X).impute([[None, 1], [0, None]]).tolist()
    [[1, 1], [0, 0]]
    """

    _network = "masked"

    def _hidden(self, n: float, width: int) -> list[int]:
        return []


class NADE(TableChain):
    """The neural autoregressive distribution estimator, for binary and categorical columns.

    The story, in which every column shares the weights of one hidden layer::

        x[i, j] ~ Categorical(logits=offset[j] + readers[j] @ relu(bias + x[i, :j] @ weights[:j]))
    """


class MADE(TableChain):
    """The masked autoencoder: one pass of a network whose masks keep each column from seeing itself or later ones.

    By default it is an even mixture of several orderings, which share the weights. The story::

        ordering[i] ~ Uniform(orderings)
        x[i, j]     ~ Categorical(logits=network(x[i], masks[ordering[i]])[j])
    """

    _network = "masked"
    _orderings = 8


@dataclass(eq=False, repr=False)
class RNADE(TableChain):
    """NADE for tables of numbers and categories. A real column is a mixture of ``n_components`` Gaussians.

    The story, for a real column::

        weights, means, scales = offset[j] + readers[j] @ relu(bias + x[i, :j] @ weights[:j])
        x[i, j] ~ Mixture(weights, Normal(means, scales))
    """

    _kinds = ("real", "categorical", "binary")

    n_components: int = 10

    def _detect(self, given: Given) -> Schema:
        declared_types(self.column_types, given.table, self._kinds, "RNADE")
        schema = read_columns(given.table, "auto", self.column_types, given.weights, "RNADE")
        return replace(
            schema, columns=tuple(replace(one, kind="real") if one.kind == "count" else one for one in schema.columns)
        )
