"""Looking at a fitted model: its parameters, and figures."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity
from ppl_models.estimator.summary import parameter_table
from ppl_models.estimator.verbs import RowVerbs
from ppl_models.inference.export import Variable
from ppl_models.io.columns import Column

_PLOTTED_ROWS, _SIMULATED_ROWS, _SIMULATED_CELLS = 2000, 10_000, 2**22


class Inspectable(RowVerbs):
    _plots_states = True

    def _state_labels(self) -> Sequence | None:
        """What users call the states; None for a model that has no hidden state."""
        return None

    @property
    def _columns(self) -> Sequence[Column]:
        """The columns of what ``_observe`` returns."""
        return self.schema_.columns

    def _variable(self, quantity: Quantity) -> Variable:
        """A parameter as an array, with its state axis labelled or, if there are no states, removed."""
        values, axes, states = quantity.values.numpy(force=True).copy(), dict(quantity.axes), self._state_labels()
        if None in axes.values() and states is None:
            values = values.squeeze(-len(axes))
            del axes["component"]
        return Variable(values, {dim: (states or []) if labels is None else labels for dim, labels in axes.items()})

    def _variables(self, params: Params) -> dict[str, Variable]:
        return {name: self._variable(quantity) for name, quantity in self.family_.quantities(params).items()}

    def summary(self) -> pd.DataFrame:
        """The fitted parameters, one to a row, with a column for each component. Covariances appear as sd and corr."""
        self._check_fitted()
        return parameter_table(self._variables(self.params_), self._state_labels())

    def _hues(self, x: Tensor) -> tuple[np.ndarray, Sequence] | None:
        """Each row's most probable state, and the states' names."""
        return None

    def plot(self, X: Any, y: Any = None, columns: Sequence | None = None) -> Any:
        """Draw the rows of ``X`` beside rows simulated from the model, and return the Matplotlib figure.

        Args:
            columns: which to show; by default the first twelve.
        """
        from ppl_models.plots.fit import plot_fit

        x, rng = self._observe(X, y), np.random.default_rng(self._seed)
        x = x[torch.from_numpy(rng.permutation(len(x))[:_PLOTTED_ROWS])]
        shown = list(range(x.shape[1]))[:12] if columns is None else [self.schema_.index(name) for name in columns]
        n = int(np.clip(_SIMULATED_CELLS // x.shape[1], 200, _SIMULATED_ROWS))
        fitted = {name: value[None] for name, value in self.params_.items()}
        simulated = self.family_.replicate(fitted, x.to(self._device), torch.arange(n) % len(x), rng)[0]
        return plot_fit(
            [self._columns[j] for j in shown],
            x[:, shown].numpy(),
            simulated[:, shown].numpy(),
            self._hues(x) if self._plots_states else None,
        )

    @abstractmethod
    def _example(self) -> AbstractContextManager[Callable[[], Any]]:
        """A context in which the function that it yields runs the story on a few observed rows."""

    def graph(self) -> Any:
        """Draw the story as a plate diagram, read off a run of it, and return the Matplotlib figure."""
        from pyro.infer.inspect import get_dependencies

        from ppl_models.plots.graph import Node, plot_graph

        self._check_fitted()
        with self._example() as run:
            sites = pyro.poutine.trace(run).get_trace().nodes
            parents = get_dependencies(run)["prior_dependencies"]
        nodes = []
        for name, sources in parents.items():
            plates = [frame.name for frame in sites[name]["cond_indep_stack"]]
            nodes.append(
                Node(name, [source for source in sources if source != name], plates, sites[name]["is_observed"])
            )
        return plot_graph(nodes)
