"""The Markov chain's estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from ppl_models.components.base import Params, as_parameter, as_probabilities, require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.saving import group
from ppl_models.estimator.sequential import SequenceModel, is_text
from ppl_models.io.columns import Column, preview
from ppl_models.io.detect import detect_schema
from ppl_models.io.schema import Schema
from ppl_models.io.sequences import SequenceTable
from ppl_models.kernels.contexts import MOST_EDGES, Contexts, Tree, symbols_of
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.smoothing import grow, is_dense
from ppl_models.kernels.spread import Spread
from ppl_models.models.sequences.markov import Markov
from ppl_models.models.states import categorical_columns

_MOST_GROWN = 2**28  # steps times levels of the tree
_MOST_SMOOTHED = 2**19  # steps


@dataclass(eq=False, repr=False)
class MarkovChain(SequenceModel):
    """Each symbol depends on the ``order`` symbols before it. ``docs/sequences.md`` lists the options.

    The story. With ``homogeneous=False``, a context includes its position::

        probs[context] ~ Dirichlet(1 + strength * the smoothed table of the next shorter context)
        x[t]           ~ Categorical(probs[x[t - order], ..., x[t - 1]])

    >>> MarkovChain(1, prior=None).fit("abaabab").transmat_
    array([[0.25, 0.75],
           [1.  , 0.  ]])
    """

    _kinds = ("categorical",)
    _one_column = True

    order: int = 1
    homogeneous: bool = True

    @property
    def _markov(self) -> Markov:
        self._check_fitted()
        assert isinstance(self.family_, Markov)
        return self.family_

    def _divisible(self) -> bool:
        return bool(self.homogeneous)

    def _training_table(self, X: Any) -> SequenceTable:
        table = super()._training_table(X)
        require(table.width == 1, f"A step of a MarkovChain is one symbol, but X has {table.width} columns. Use HMM.")
        return table

    def _detect(self, given: Given) -> Schema:
        # Tokens may well be rare, so only fractions are taken as a sign that they are not categories.
        values = given.table.series(0)
        declared = None if values.dtype.kind == "f" and (values.dropna() % 1).any() else "categorical"
        return detect_schema(given.table, self._kinds, self.column_types or declared, None, type(self).__name__)

    def _with_tree(self, tree: Tree, column: Column, prior: Params) -> Markov:
        return Markov(Contexts(tree), column, prior, flat=self.prior is None)

    def _grown(
        self,
        column: Column,
        symbols: np.ndarray,
        lengths: np.ndarray,
        weights: np.ndarray,
        length: int | None,
        dense: bool,
    ) -> Markov:
        tree, rows = grow(symbols, lengths, weights, len(column.categories), self.order, length, dense)
        weak = {"concentration": torch.from_numpy(1 + rows).to(checks.usable_device(self.device))}
        return self._with_tree(tree, column, checks.override_prior(weak, self.prior))

    def _family_for(self, schema: Schema, rows: Rows) -> Markov:
        order, (column,) = checks.whole_number(self.order, "order", least=0), schema.columns
        length, v = None if self.homogeneous else int(rows.x.lengths.max()), len(column.categories)
        if isinstance(rows.x, Spread):
            require(is_dense(v, order, length), f"Partitions need a lower order: {v} symbols give too many contexts.")
        if is_dense(v, order, length):  # then only the prior comes from these rows
            rows = rows.sample(_MOST_SMOOTHED, np.random.default_rng(0)).in_memory()
        size = rows.steps * (order + 1) + (length or 1) * v
        require(size <= _MOST_GROWN, f"The steps times the order come to {size:,}, and the limit is {_MOST_GROWN:,}.")
        weights = rows.weights.contiguous().numpy(force=True)
        return self._grown(column, symbols_of(rows.x), rows.x.lengths, weights, length, is_dense(v, order, length))

    def _evidence(self) -> dict[str, Params]:
        return {"tree": {name: torch.from_numpy(value) for name, value in self._markov.contexts.tree._asdict().items()}}

    def _saved_family(self, schema: Schema, tensors: Params) -> Markov:
        tree = Tree(**{name: value.numpy(force=True) for name, value in group(tensors, "tree").items()})
        tree.check(len(schema.columns[0].categories))
        family = self._with_tree(tree, schema.columns[0], group(tensors, "prior"))
        require(family.extra_rows.shape == (family.contexts.slots[-1],), "its prior does not suit its contexts")
        return family

    @property
    def categories_(self) -> list:
        """The symbols, in the order of the tables."""
        return list(self._markov.column.categories)

    @property
    def startprob_(self) -> np.ndarray:
        """The joint probabilities of the first ``order`` symbols, with an axis for each."""
        joint = np.ones(())
        for table in self._markov.tables(self.params_)[: self._markov.order]:
            joint = joint[..., None] * table
        return joint

    @property
    def transmat_(self) -> np.ndarray:
        """An axis for each symbol of the context, oldest first, and one for the next.

        With ``homogeneous=False``, a first axis runs over the positions from ``order`` on.
        """
        tables = self._markov.tables(self.params_)[self._markov.order :]
        return np.array(tables) if self._markov.contexts.length else tables[0]

    def stationary_distribution(self) -> pd.Series:
        """The share of each symbol in the long run."""
        require(not self._markov.contexts.length, "A chain with homogeneous=False has no long run.")
        return pd.Series(self._markov.stationary(self.params_), self.categories_, name="share")

    def sample(self, n: int = 1, given: Any = None, random_state: Any = None, *, length: int | None = None) -> Any:
        """Draw one sequence of ``n`` steps or, with ``length``, a list of ``n`` sequences of that many steps.

        With ``homogeneous=False``, draw ``n`` whole sequences: strings, or else the rows of an array or frame.

        Args:
            given: the start of the sequence, which may have gaps. With ``homogeneous=False``, also a dict from
                position or column to symbol.
        """
        whole, names = self._markov.contexts.length, self._attributes.get("positions")
        if not whole:
            return super().sample(n, given, random_state, length=length)
        if isinstance(given, Mapping):
            places = names or range(whole)
            require(given.keys() <= set(places), f"given names {list(given)}, but the positions are {preview(places)}.")
            given = np.array([given.get(place) for place in places], object)
        n, length = checks.whole_number(n, "n"), checks.whole_number(length or whole, "length")
        drawn = self._draw_sequences(n, length, given, self._generator(random_state))
        if self._attributes.get("text"):
            return list(map(self._as_sequence, drawn))
        cells = self.schema_.decode(drawn.flatten(end_dim=1))
        cells = (cells.to_numpy() if self.schema_.named else cells).reshape(n, length)
        return pd.DataFrame(cells, columns=names[:length]).infer_objects() if names else cells

    def plot_transitions(self) -> Any:
        """Draw a chain of order 1 as a graph. Transitions rarer than 1% are left out."""
        from ppl_models.plots.series import plot_transitions

        require(
            self._markov.order == 1 and not self._markov.contexts.length,
            "Only a homogeneous chain of order 1 is a graph.",
        )
        return plot_transitions(self.transmat_, self.categories_)

    @classmethod
    def from_params(cls, startprob: Any, transmat: Any, *, categories: Sequence | None = None, **options: Any) -> Self:
        """A chain with these tables, shaped as ``startprob_`` and ``transmat_`` are."""
        start, moves = as_parameter(startprob, "startprob"), as_parameter(transmat, "transmat")
        order, v = start.dim(), moves.shape[-1] if moves.dim() else 0
        options = {"order": order, "homogeneous": moves.dim() != order + 2, **options}
        model, length = cls(**options), None if options["homogeneous"] else order + len(moves)
        model._settings()
        require(
            2 * moves.numel() * (order + 1) <= MOST_EDGES, f"transmat has {moves.numel():,} cells, which is too many."
        )
        later = as_probabilities(moves, "transmat", (*moves.shape[: length is not None], *[v] * (order + 1))).numpy()
        require(
            start.shape == (v,) * model.order,
            f"startprob must have shape {(v,) * model.order}, got {tuple(start.shape)}.",
        )
        tables: list[np.ndarray] = []
        joint = as_probabilities(start.flatten(), "startprob", (start.numel(),)).reshape(start.shape).numpy()
        for _ in range(order):
            totals = joint.sum(-1, keepdims=True)
            tables.insert(0, np.divide(joint, totals, np.full_like(joint, 1 / v), where=totals > 0))
            joint = totals[..., 0]
        (column,), nothing = categorical_columns(None, [v], categories and [categories]), np.zeros(0, np.int64)
        family = model._grown(column, nothing, nothing, np.zeros(0), length, dense=True)
        (slots, _, following), probs = family.contexts.every_step(), np.ones(family.size)
        for states, table in zip(family.states_by_position(following), [*tables, *(later if length else [later])]):
            probs[slots[states]] = table
        params, schema = (
            {"log_probs": torch.from_numpy(probs).to(family.extra_rows).log()},
            Schema((column,), (0,), flat=True),
        )
        return model._adopt_params(schema, family, params, text=is_text(schema))
