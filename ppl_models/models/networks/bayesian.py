"""The Bayesian network."""

import graphlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch

from ppl_models.components.base import as_parameter, as_probabilities, require
from ppl_models.estimator import checks
from ppl_models.estimator.conjugate import ConjugateEstimator
from ppl_models.estimator.fitting import Learned
from ppl_models.inference import em
from ppl_models.inference.family import Settings
from ppl_models.inference.runtime import progress_bar, time_left
from ppl_models.io.columns import Column, preview
from ppl_models.io.schema import Schema
from ppl_models.kernels import structure
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.spread import Spread
from ppl_models.models.networks.base import numbered, variable, variables_of
from ppl_models.models.networks.directed import Directed
from ppl_models.models.networks.markov import MarkovNetwork
from ppl_models.models.networks.queries import Queryable

_ROUNDS, _COMPLETED_ROWS = 3, 4000  # of drawing the gaps and searching again


def _graph(variables: Sequence[Column], edges: Any, option: str = "edges") -> FactorGraph:
    """From (parent, child) numbers. A table's axes follow the order of its parents' edges."""
    parents: list[dict[int, None]] = [{} for _ in variables]
    for parent, child in edges:
        parents[child][parent] = None
    sizes = [len(one.categories) for one in variables]
    return _acyclic(FactorGraph.of(sizes, [[*own, v] for v, own in enumerate(parents)], True), variables, option)


def _acyclic(graph: FactorGraph, variables: Sequence[Column], option: str = "edges") -> FactorGraph:
    try:
        graph.topological  # noqa: B018
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(variables[v].name) for v in error.args[1])
        raise ValueError(f"The {option} form a cycle: {cycle}. A Bayesian network has none.") from None
    return graph


@dataclass(eq=False, repr=False)
class BayesianNetwork(Queryable, ConjugateEstimator):
    """Discrete variables, each drawn from a table given its parents. See ``docs/networks.md``.

    Without ``edges`` the structure is learned. The story::

        probs[node][line] ~ Dirichlet(concentration)        # a line for each combination of the parents' states
        x[i, node]        ~ Categorical(probs[node][x[i, parents[node]]])

    >>> net = BayesianNetwork.from_params([("rain", "wet")], {"rain": [0.8, 0.2], "wet": [[0.9, 0.1], [0.1, 0.9]]})
    >>> round(net.query("rain", {"wet": 1})["rain"][1], 3)
    0.692
    """

    _is_directed = True

    edges: Any = None
    _: KW_ONLY
    hidden: Any = None
    structure: str = "hill-climbing"
    criterion: str = "bayes"
    required: Any = ()
    forbidden: Any = ()
    max_parents: int | None = None

    def _build(self, variables: Sequence[Column], n_columns: int, graph: FactorGraph, prior: Callable) -> Directed:
        return Directed(variables, n_columns, _acyclic(graph, variables), prior, self.prior is None)

    @classmethod
    def _for_scopes(cls, scopes: list[list], **options: Any) -> Self:
        return cls([(parent, child) for *parents, child in scopes for parent in parents], **options)

    def _rules(self, columns: Sequence[Column]) -> Any:
        checks.one_of(self.structure, "structure", ("hill-climbing", "chow-liu"))
        checks.one_of(self.criterion, "criterion", ("bayes", "bic"))
        states, names = sum(len(column.categories) for column in columns), [column.name for column in columns]
        require(
            states <= structure.MOST_STATES,
            f"Structure is learned for at most {structure.MOST_STATES:,} states in all, not {states:,}. Pass edges=.",
        )
        most = math.inf if self.max_parents is None else checks.whole_number(self.max_parents, "max_parents")
        most, marks = 1 if self.structure == "chow-liu" else most, np.zeros((2, len(names), len(names)), bool)
        for marked, option in zip(marks, ("required", "forbidden")):
            for parent, child in numbered(getattr(self, option) or (), names, option, 2):
                marked[child, parent] = True
        _graph(columns, np.argwhere(marks[0].T).tolist(), "required edges").check_size(names)
        if len(both := np.argwhere(marks.all(0).T)):
            raise ValueError(f"The edge {tuple(names[v] for v in both[0])} is both required and forbidden.")
        crowded = names[int(marks[0].sum(1).argmax())]
        require(
            marks[0].sum(1).max() <= most, f"required gives {crowded!r} more than the {most} parents that it may have."
        )
        return structure.Rules(marks[0], marks[1], most, self.criterion == "bayes")

    def _learned_graph(
        self, columns: Sequence[Column], rows: Rows, settings: Settings, rng: np.random.Generator
    ) -> FactorGraph:
        """With gaps this is structural EM: from a tree, draw the gaps under the present network and search again."""
        rules, sizes = self._rules(columns), np.array([len(column.categories) for column in columns])
        gappy = rows.x.isnan().any(1).numpy()

        def search(rows: Rows, tree: bool, own: Any = rules) -> FactorGraph:
            with progress_bar("Edges", None, settings.progress) as bar:

                def go_on() -> bool:
                    bar.update()
                    return time_left() > 0

                edges = structure.chow_liu(rows, sizes, own) if tree else structure.hill_climb(rows, sizes, own, go_on)
            return _graph(columns, np.argwhere(edges.T).tolist())

        if not gappy.any():
            return search(rows, self.structure == "chow-liu")
        no_rules = rules._replace(required=np.zeros_like(rules.required), forbidden=np.zeros_like(rules.required))
        graph, copies = (
            search(rows, True, no_rules),
            np.where(gappy, int(np.clip(_COMPLETED_ROWS // gappy.sum(), 2, 32)), 1),
        )
        weights = torch.from_numpy((rows.weights.numpy() / copies).repeat(copies))
        for _ in range(_ROUNDS):
            family = Directed(columns, len(columns), graph, lambda weak: weak(None), False)
            params = em.fit_em(family, rows, settings._replace(max_iter=5, tol=0), rng).params
            drawn = family.completions(
                family.tables(params), family.padded(rows.x), copies, int(rng.integers(1, 2**62))
            )
            graph = search(Rows(torch.from_numpy(drawn.draws), weights).merged(), self.structure == "chow-liu")
        return graph

    def _fit_rows(self, schema: Schema, rows: Rows, settings: Settings, rng: np.random.Generator) -> Learned:
        hidden = {} if self.hidden is None else self.hidden
        require(
            isinstance(hidden, Mapping), "hidden must be a dict from each hidden node to its states or their number."
        )
        if seen := [column.name for column in schema.columns if column.name in hidden]:
            raise ValueError(
                f"hidden names {preview(seen)}, which X has. Drop those columns, or leave them out of hidden."
            )
        variables = [*schema.columns, *(variable(*item) for item in hidden.items())]
        if self.edges is None:
            require(not hidden, "Structure is learned among observed columns only. Pass edges= with hidden=.")
            searched = rows.pilot() if isinstance(rows.x, Spread) else rows._replace(weights=rows.weights.contiguous())
            graph = self._learned_graph(variables, searched, settings, rng)
        else:
            require(not (self.required or self.forbidden), "required and forbidden steer a search, so drop edges=.")
            graph = _graph(variables, numbered(self.edges, [one.name for one in variables], "edges", 2))
        family = self._build(variables, len(schema.columns), graph, self._weak)
        return Learned(family, self._run(family, rows, settings, rng), self._hidden_of(family))

    @property
    def tables_(self) -> dict[Any, np.ndarray]:
        """Each node's probabilities, with an axis for each of its ``parents_`` and the last for the node itself."""
        return dict(zip(self._network.names, map(np.exp, self._log_tables())))

    @property
    def parents_(self) -> dict[Any, list]:
        """Each node's parents, in the order of its table's axes."""
        return {child: parents for *parents, child in self._scopes()}

    def moralise(self) -> MarkovNetwork:
        """The same distribution as a Markov network, in which each node and its parents form a clique."""
        family, graph = self._network, self._network.graph
        undirected = FactorGraph(graph.sizes, graph.bounds, graph.scopes, False)
        schema = self.schema_ if family.n_columns == graph.n else None
        return MarkovNetwork._for_scopes(self._scopes())._adopt_network(
            family.variables, undirected, self._tables[0], schema
        )

    def do(self, interventions: Mapping) -> Self:
        """A new network in which these nodes are set to these states from outside, and so have no parents."""
        family, row = self._network, self._evidence_row(interventions)[0]
        scopes, logs = list(map(family.graph.scope, range(len(row)))), self._log_tables()
        for v in np.flatnonzero(~np.isnan(row)).tolist():
            scopes[v], logs[v] = [v], np.where(np.arange(family.graph.sizes[v]) == row[v], 0.0, -np.inf)
        options = {name: self._fitted_options[name] for name in ("hidden", "column_types", "random_state", "progress")}
        model = self._for_scopes([[family.names[v] for v in scope] for scope in scopes], **options)
        graph, flat = (
            FactorGraph.of(family.graph.sizes, scopes, True),
            np.concatenate([table.ravel() for table in logs]),
        )
        return model._adopt_network(family.variables, graph, flat, self.schema_)

    @classmethod
    def from_params(cls, edges: Sequence, tables: Mapping, states: Mapping | None = None, **options: Any) -> Self:
        """A network with these (parent, child) edges and these tables.

        Args:
            tables: for each node, an axis for each parent in the order of ``edges``, and the last for the node.
            states: each node's, in the order of the axes; by default the integers from 0.
        """
        require(isinstance(tables, Mapping), "tables must be a dict from each node to its probabilities.")
        given = {
            name: torch.atleast_1d(as_parameter(table, f"The table of {name!r}")) for name, table in tables.items()
        }
        variables = variables_of({name: table.shape[-1] for name, table in given.items()}, states)
        graph = _graph(variables, numbered(edges, list(given), "The edges", 2))
        logs = [
            as_probabilities(table, f"The table of {name!r}", tuple(graph.shape(v))).log().flatten()
            for v, (name, table) in enumerate(given.items())
        ]
        return cls(list(map(tuple, edges)), **options)._adopt_network(variables, graph, torch.cat(logs) if logs else [])
