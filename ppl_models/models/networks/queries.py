"""Questions to a network, given evidence on any of its variables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.components.base import require
from ppl_models.estimator import checks
from ppl_models.estimator.verbs import Classifies
from ppl_models.inference.annealing import Estimate
from ppl_models.inference.factor_chains import Chains
from ppl_models.inference.family import check_possible
from ppl_models.inference.runtime import make_rng
from ppl_models.io.columns import preview
from ppl_models.io.schema import encode
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.junction import Answer, Engine
from ppl_models.models.networks.base import Network

_GIBBS = "Pass method='gibbs' for an estimate."
_MOST_JOINT = 2**22


class Queryable(Network, Classifies):
    @property
    def _tables(self) -> tuple:
        return self._once("tables", lambda: self._network.tables(self.params_))

    def _evidence_row(self, evidence: Mapping | None) -> np.ndarray:
        """Shape (1, variables). None and NaN say that a variable is not observed."""
        family = self._network
        if not (evidence is None or isinstance(evidence, dict | Mapping | pd.Series)):
            raise TypeError(f"evidence must be a dict from variable to state, got {type(evidence).__name__}.")
        row = family.nothing_known.copy()
        for name, state in () if evidence is None else evidence.items():
            one = family.variables[v := self._number(name)]
            if (
                code := None if isinstance(state, list | dict | set | np.ndarray) else one.codes.get(state)
            ) is not None:
                row[0, v] = code
            elif pd.isna(state) is not True:
                raise ValueError(f"{name!r} has no state {state!r}. Its states are {preview(one.categories, 30)}.")
        return row

    def _row_of(self, given: Mapping[Any, Any]) -> Tensor:
        return torch.from_numpy(self._evidence_row(given))

    def _draw_gaps(self, x: Any, rng: np.random.Generator) -> Tensor:
        if x.stride(0) or not len(x):
            return super()._draw_gaps(x[:, : self._network.n_columns], rng)
        return self._network.draw_gaps(self.params_, x, rng)  # one row, repeated: one pass serves every draw

    def _wanted(self, variables: Any) -> tuple[Any, np.ndarray | None]:
        graph = self._network.graph
        if variables is None:
            return range(graph.n), None
        wanted = np.zeros(graph.n, bool)
        wanted[numbers := self._numbers(variables)] = True
        return numbers, wanted

    def _chains(self, row: np.ndarray, random_state: Any, graph: FactorGraph | None = None, logs: Any = None) -> Chains:
        family = self._network
        logs = self._tables[0] if logs is None else logs
        return Chains(graph or family.graph, logs, row[0], family.engine.no_noise, make_rng(random_state))

    def query(
        self,
        variables: Any = None,
        evidence: Mapping | None = None,
        *,
        method: str = "exact",
        steps: int | None = None,
        random_state: Any = 0,
    ) -> dict[Any, dict[Any, float]]:
        """``{variable: {state: probability}}`` given the evidence, for these variables or all of them.

        Args:
            method: with ``"gibbs"`` each probability is an ``Estimate``, whose ``error`` is its standard error.
            steps: sweeps of each of the 32 Gibbs chains, after as many of annealing.
        """
        family, row, (numbers, wanted) = self._network, self._evidence_row(evidence), self._wanted(variables)
        if _is_exact(method, "gibbs"):
            found = family.marginals(self._tables, row, wanted, instead=_GIBBS)[:, 0].tolist()
        else:
            found = list(map(Estimate, *self._chains(row, random_state).tally(_steps(steps))))
        spans = self._once("spans", self._spans)
        return {name: dict(zip(states, found[span])) for name, states, span in map(spans.__getitem__, numbers)}

    def _spans(self) -> list[tuple]:
        firsts = self._network.graph.firsts.tolist()
        return [(one.name, one.categories, slice(*firsts[v : v + 2])) for v, one in enumerate(self._network.variables)]

    def _evidence_rows(self, X: Any, without: int | None = None) -> tuple[Any, np.ndarray]:
        """A named table may lack any of the variables. If it does, a column that is no variable is taken for a slip."""
        family, table = self._network, self._table(X)
        x = np.full((table.n, family.graph.n), np.nan)
        numbers = dict(zip(family.names, range(family.graph.n)))
        if table.named and (self.schema_.named or set(table.names) <= numbers.keys()):
            if not all(column.name in table.positions for v, column in enumerate(self.schema_.columns) if v != without):
                self._numbers([name for name in table.names if name not in self.schema_.names])
            found = {
                j: family.variables[numbers[name]]
                for j, name in enumerate(table.names)
                if numbers.get(name, without) != without
            }
        else:
            found = self.schema_.locate(
                table, type(self).__name__, without if (without or 0) < family.n_columns else None
            )
        if found:
            x[:, [numbers[one.name] for one in found.values()]] = encode(table, found).numpy()
        return table, x

    def marginals(self, X: Any, variables: Any = None) -> dict[Any, Any]:
        """``{variable: frame}``: each state's exact probability, for every row of evidence. Gaps are not observed."""
        (table, x), (numbers, wanted) = self._evidence_rows(X), self._wanted(variables)
        instead = "Call query(method='gibbs') on each row for an estimate."
        found, spans = (
            self._network.marginals(self._tables, x, wanted, instead=instead),
            self._once("spans", self._spans),
        )
        own = (lambda part: part) if wanted is None else np.copy  # lets the other variables' memory go
        return {
            name: table.beside(own(found[span]).T, list(states))
            for name, states, span in map(spans.__getitem__, numbers)
        }

    def _class_probabilities(self, X: Any, target: Any) -> tuple[Any, Tensor, Any]:
        self._check_fitted()
        require(target is not None, "Name the variable to predict with target=.")
        family, (table, x) = self._network, self._evidence_rows(X, v := self._number(target))
        found = family.marginals(self._tables, x, np.arange(family.graph.n) == v)
        return table, torch.from_numpy(found[slice(*family.graph.firsts[v : v + 2])].T.copy()), family.variables[v]

    def joint(
        self,
        variables: Any,
        evidence: Mapping | None = None,
        *,
        method: str = "exact",
        steps: int | None = None,
        random_state: Any = 0,
    ) -> pd.Series:
        """The probability of each combination of the variables' states. With ``"gibbs"`` each is an ``Estimate``."""
        family, row, numbers = self._network, self._evidence_row(evidence), self._numbers(variables)
        cells = math.prod(family.graph.sizes[numbers].tolist())
        require(len(numbers) > 0, "Name at least one variable.")
        require(
            cells <= _MOST_JOINT, f"This joint table has over {_MOST_JOINT:,} cells. Use sample(given=) to estimate it."
        )
        # A table of ones over the variables changes nothing, and how often each entry is read is the answer.
        graph, logs = family.graph.with_factor(numbers), np.append(self._tables[0], np.zeros(cells))
        if _is_exact(method, "gibbs"):
            needed = np.isin(np.arange(graph.n), numbers) | ~np.isnan(row[0])
            engine = Engine(graph)
            plan = engine.plan_with_query(
                np.isnan(row[0]), family.graph.ancestral(needed) if self._is_directed else None
            )
            if not plan.fits:
                raise family.too_wide(plan, _GIBBS)
            answer = Answer(np.empty(1), counts=np.zeros(graph.size))
            engine.run(engine.tables(logs), (plan, np.arange(1)), family.asking(row), answer)
            check_possible(answer.scores)
            found: Any = answer.counts[-cells:].copy()
        else:
            tally = self._chains(row, random_state, graph, logs).tally(_steps(steps), of_counts=True)
            found = np.array(list(map(Estimate, *(part[-cells:] for part in tally))), object)
        states, names = [family.variables[v].categories for v in numbers], [family.names[v] for v in numbers]
        return pd.Series(found, pd.MultiIndex.from_product(states, names=names), found.dtype, "probability")

    def most_probable(
        self, evidence: Mapping | None = None, *, method: str = "exact", steps: int | None = None, random_state: Any = 0
    ) -> dict[Any, Any]:
        """The most probable explanation: one state for every variable. ``"annealing"`` gives the best that it finds."""
        family, row = self._network, self._evidence_row(evidence)
        if _is_exact(method, "annealing"):
            best = family.completions(self._tables, row, 1, 0, instead="Pass method='annealing' to search.").draws[0]
        else:
            best = self._chains(row, random_state).best(_steps(steps))
        return {one.name: one.categories[int(state)] for one, state in zip(family.variables, best)}

    def log_partition(
        self, evidence: Mapping | None = None, *, method: str = "exact", steps: int | None = None, random_state: Any = 0
    ) -> float:
        """The log of the sum, over every state that agrees with the evidence, of the product of the tables.

        For a Bayesian network that is log p(evidence). Impossible evidence gives minus infinity.

        Args:
            method: ``"ais"``, annealed importance sampling, gives an ``Estimate`` with its standard ``error``.
            steps: of the annealing; by default as many as bring the error to 0.03, up to a limit.
        """
        row = self._evidence_row(evidence)
        if _is_exact(method, "ais"):
            return float(self._network.log_sums(self._tables, row, "Pass method='ais' for an estimate.")[0])
        return self._chains(row, random_state).log_sum(_steps(steps))

    def inference_cost(self) -> dict[str, Any]:
        """What the junction tree over the whole network takes, found without allocating it.

        Where ``exact`` is False the numbers are lower bounds. Evidence removes variables, so may still allow one.
        """
        plan = self._network.engine.whole
        stored = plan.stored if plan.cells < math.inf else plan.order.cells / self._network.graph.sizes.max()
        clique = [self._network.names[v] for v in sorted(plan.order.largest)]
        return {"exact": plan.fits, "cells": int(plan.order.cells), "bytes": 16 * int(stored), "largest_clique": clique}


def _is_exact(method: Any, other: str) -> bool:
    if method != "exact":
        checks.one_of(method, "method", ("exact", other))
    return method == "exact"


def _steps(steps: Any) -> int | None:
    return None if steps is None else checks.whole_number(steps, "steps")
