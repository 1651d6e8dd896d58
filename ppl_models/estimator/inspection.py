"""Looking at a fitted model: its parameters, their uncertainty, and figures."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity
from ppl_models.estimator import checks
from ppl_models.estimator.summary import parameter_table
from ppl_models.estimator.verbs import RowVerbs
from ppl_models.inference import em
from ppl_models.inference.approximate import normal_draws
from ppl_models.inference.export import Variable, to_arviz
from ppl_models.inference.family import select
from ppl_models.inference.runtime import isolated
from ppl_models.inference.svi import guide_draws
from ppl_models.kernels.chunks import CHUNK_CELLS, split
from ppl_models.kernels.rows import Rows

MOST_NUMBERS = 2**27  # in one group of a posterior
_PLOTTED_ROWS = 2000


class Inspectable(RowVerbs):
    def _state_labels(self) -> Sequence | None:
        """What users call the states; None for a model that has no hidden state."""
        return None

    def _variable(self, quantity: Quantity) -> Variable:
        """A parameter as an array, with its state axis labelled or, if there are no states, removed."""
        values, axes = quantity.values.numpy(force=True).copy(), dict(quantity.axes)
        if "component" in axes and self._state_labels() is None:
            values = values.squeeze(-len(axes))
            del axes["component"]
        return Variable(values, {dim: labels or self._state_labels() or [] for dim, labels in axes.items()})

    def _variables(self, params: Params) -> dict[str, Variable]:
        return {name: self._variable(quantity) for name, quantity in self.family_.quantities(params).items()}

    def _parameter(self, name: str) -> np.ndarray:
        self._check_fitted()
        if (quantity := self.family_.quantities(self.params_).get(name)) is None:
            raise AttributeError(f"This {type(self).__name__} has no {name}_: none of its columns is of that type.")
        return self._variable(quantity).values

    def summary(self) -> pd.DataFrame:
        """The fitted parameters, one to a row, with a column for each component. Covariances appear as sd and corr."""
        self._check_fitted()
        return parameter_table(self._variables(self.params_), self._state_labels())

    def _log_likelihood(self, draws: Params, x: Tensor, n: int) -> np.ndarray:
        def scores(batch: Params, size: int) -> Tensor:
            return self._by_chunk(x, (size,), lambda rows, _: self.family_.log_prob(batch, rows).T).T

        out = np.empty((n, len(x)))
        for part in split(n, math.ceil(n * len(x) * self.family_.row_width / CHUNK_CELLS)):
            out[part] = scores(select(draws, part), part.stop - part.start)
        return out

    def posterior(
        self,
        X: Any,
        method: str | None = None,
        chains: int = 4,
        draws: int = 1000,
        random_state: Any = None,
        *,
        y: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        """The posterior over the parameters given ``X``, as an ArviZ object. It is approximate.

        With ``method="svi"`` the draws come from a Gaussian guide around the fitted mode, or from the guide that was
        passed to the model. They are independent, so R-hat says nothing about them. ``log_likelihood`` has one entry
        for each row, with the hidden states summed out.
        """
        rng = self._generator(random_state)
        checks.one_of(method, "method", (None, "svi"))
        n = checks.whole_number(chains, "chains") * checks.whole_number(draws, "draws")
        if self._fitted_options["prior"] is None:
            raise ValueError("A posterior needs a prior, and this model has prior=None. Fit it with the default prior.")
        if (size := n * sum(map(math.prod, self.family_.shapes.values()))) > MOST_NUMBERS:
            raise ValueError(f"{n:,} draws need {size:,} numbers, and the limit is {MOST_NUMBERS:,}. Ask for fewer.")
        table, weights, keep, total = self._weighted(X, sample_weight)
        x = self._read(table)[2]
        rows = Rows(x, torch.from_numpy(np.ones(len(x)) if weights is None else weights), self._known(y, total, keep))
        rows, settings = rows.merged().to(self._device), self._settings()
        if self._trained_guide is None:
            mode = em.climb(self.family_, self.params_, rows, settings._replace(tol=1e-6, max_iter=1000)).params
            sampled = normal_draws(self.family_, mode, rows, n, settings, rng)
        else:
            with isolated(rng, self._device):
                names = list(self.family_.sites(self.params_))
                sampled = self.family_.params_from(guide_draws(self._trained_guide, rows.x[:1], names, n))

        by_chain = {name: value.unflatten(0, (chains, draws)) for name, value in sampled.items()}
        cells = {"row": range(len(x)), "feature": [column.name for column in self.schema_.columns]}
        groups = {"posterior": self._variables(by_chain), "observed_data": {"x": Variable(x.numpy().copy(), cells)}}
        if n * len(x) <= MOST_NUMBERS:
            scores = self._log_likelihood(sampled, x, n).reshape(chains, draws, -1)
            groups["log_likelihood"] = {"x": Variable(scores, {"row": cells["row"]})}
        else:
            warnings.warn(f"log_likelihood is left out: draws times rows exceeds {MOST_NUMBERS:,}.", stacklevel=2)
        return to_arviz(groups, {"inference_method": "svi"})

    def _known(self, y: Any, n: int, keep: np.ndarray | slice) -> Tensor | None:
        """``y`` as state numbers of the fitted model."""
        return None

    def _hues(self, x: Tensor) -> tuple[np.ndarray, Sequence] | None:
        """Each row's most probable state, and the states' names."""
        return None

    def plot(self, X: Any, columns: Sequence | None = None) -> Any:
        """Draw the rows of ``X`` beside rows simulated from the model, and return the Matplotlib figure.

        Args:
            columns: which to show; by default the first twelve.
        """
        from ppl_models.plots.fit import plot_fit

        x, rng = self._read(X)[2], np.random.default_rng(self._seed)
        x = x[torch.from_numpy(rng.permutation(len(x))[:_PLOTTED_ROWS])]
        shown = list(range(x.shape[1]))[:12] if columns is None else [self.schema_.index(name) for name in columns]
        simulated = self._simulate(self.params_, 5 * _PLOTTED_ROWS, rng)
        picked = [self.schema_.columns[j] for j in shown]
        return plot_fit(picked, x[:, shown].numpy(), simulated[:, shown].numpy(), self._hues(x))

    def graph(self) -> Any:
        """Draw the story as a plate diagram, read off a run of it, and return the Matplotlib figure."""
        from pyro.infer.inspect import get_dependencies

        from ppl_models.plots.graph import Node, plot_graph

        self._check_fitted()
        rng = np.random.default_rng(self._seed)
        x = self._simulate(self.params_, 2, rng).to(self._device)
        with isolated(rng, self._device):
            trace = pyro.poutine.trace(self.family_.story).get_trace(x)
            parents = get_dependencies(self.family_.story, (x,))["prior_dependencies"]
        nodes = [
            Node(
                name,
                [parent for parent in parents[name] if parent != name],
                [frame.name for frame in trace.nodes[name]["cond_indep_stack"]],
                trace.nodes[name]["is_observed"],
            )
            for name in parents
        ]
        return plot_graph(nodes)
