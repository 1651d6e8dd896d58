"""The estimator that both kinds of network share: their graph, its file, and how a network is built."""

import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.estimator import anomaly, checks, integrity
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.saving import group
from ppl_models.estimator.story import StoryEstimator
from ppl_models.inference.family import Settings
from ppl_models.io.columns import Column, preview
from ppl_models.io.networks import NetworkFile, write_network
from ppl_models.io.schema import Schema
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.rows import Rows
from ppl_models.models.networks.family import NetworkFamily


def variable(name: Any, states: Any) -> Column:
    """A variable with these states, or with this many numbered from 0."""
    if isinstance(states, int | np.integer):
        states = range(checks.whole_number(states, f"The number of states of {name!r}"))
    require(
        isinstance(states, Collection) and not isinstance(states, str | set) and 0 < len(set(states)) == len(states),
        f"The states of {name!r} must be a list of different labels, got {states!r}.",
    )
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in states)
    kinds = set(map(type, labels))
    dtype = "int64" if kinds == {int} else "bool" if kinds == {bool} else "category"
    return Column(name, "categorical", dtype, labels)


def variables_of(sizes: Mapping[Any, int], states: Mapping | None) -> list[Column]:
    """For ``from_params``. Without ``states``, a variable's are numbered from 0."""
    states = {} if states is None else states
    require(isinstance(states, Mapping), "states must be a dict from each variable to the list of its states.")
    if unknown := [name for name in states if name not in sizes]:
        raise ValueError(f"states lists {preview(unknown)}, which no table has.")
    variables = [variable(name, states.get(name, size)) for name, size in sizes.items()]
    for one, size in zip(variables, sizes.values()):
        if len(one.categories) != size:
            raise ValueError(f"{one.name!r} has {len(one.categories)} states, but its axis in the tables has {size}.")
    return variables


def numbered(groups: Any, names: Sequence, option: str, size: int | None = None) -> list[list[int]]:
    """Edges or cliques, as lists of the variables' numbers."""
    require(
        isinstance(groups, Collection) and not isinstance(groups, str), f"{option} must be a list of tuples of names."
    )
    numbers, found = {name: v for v, name in enumerate(names)}, []
    for members in groups:
        if not isinstance(members, tuple | list | np.ndarray) or not len(set(members)) == len(members) == (
            size or len(members)
        ):
            what = "a (parent, child) pair" if size else "a tuple"
            raise ValueError(f"Each entry of {option} must be {what} of different variables, got {members!r}.")
        if unknown := [name for name in members if name not in numbers]:
            hint = " If it is never observed, pass hidden={name: number of states}." if option == "edges" else ""
            raise ValueError(f"{option} names {unknown[0]!r}, but the variables are {preview(names, 30)}.{hint}")
        found.append([numbers[name] for name in members])
    return found


@dataclass(eq=False, repr=False)
class Network(StoryEstimator):
    """A model supplies ``_build`` and ``_fit_rows``."""

    _kinds = ("categorical",)
    _is_directed = False

    _: KW_ONLY
    states: Any = None

    @abstractmethod
    def _build(self, variables: Sequence[Column], n_columns: int, graph: FactorGraph, prior: Callable) -> Any: ...

    @abstractmethod
    def _fit_rows(self, schema: Schema, rows: Rows, settings: Settings, rng: np.random.Generator) -> Learned: ...

    @property
    def _network(self) -> NetworkFamily:
        family = self._told
        assert isinstance(family, NetworkFamily)
        return family

    def _weak(self, weak: Callable[[Any], Params]) -> Params:
        require(checks.usable_device(self.device).type == "cpu", "Networks run on the CPU only, so use device='cpu'.")
        return checks.override_prior(weak(None), self.prior)

    def _detect(self, given: Given) -> Schema:
        """``states`` declares a column's states and their order, whether or not the rows show them all."""
        schema, states = super()._detect(given), {} if self.states is None else self.states
        require(isinstance(states, Mapping), "states must be a dict from a variable to the list of its states.")
        columns = (
            replace(one, categories=variable(one.name, states[one.name]).categories) if one.name in states else one
            for one in schema.columns
        )
        return replace(schema, columns=tuple(columns))

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        return self._fit_rows(schema, rows := given.rows(x).merged(), settings, rng), rows

    def _refitted(self, rows: Rows, rng: np.random.Generator, afresh: bool) -> anomaly.Scorer:
        """A learned structure is itself overfitted, so it is learned again."""
        twin = type(self)(**self._fitted_options)
        twin.method = "em" if twin.method == "svi" else twin.method
        quick = Settings(twin.n_init, max_iter=32, tol=1e-3, batch_size=rows.n, progress=False)
        twin._adopt(self.schema_, twin._fit_rows(self.schema_, rows, quick, rng), rng)
        return twin._scorer(twin.params_)

    def _adopt_network(
        self, variables: Sequence[Column], graph: FactorGraph, logs: Any, schema: Schema | None = None
    ) -> Self:
        """Take on known tables. Variables that the ``schema`` lacks are hidden."""
        require(len(variables) > 0, "A network needs at least one variable.")
        schema = schema or Schema(tuple(variables), tuple(one.name for one in variables), "pandas")
        self.states = {one.name: list(one.categories) for one in schema.columns}
        family = self._build(variables, len(schema.columns), graph, self._weak)
        ((name, shape),) = family.shapes.items()
        params = {name: torch.as_tensor(logs).reshape(shape)}
        return self._adopt_params(schema, family, params, **self._hidden_of(family))

    @staticmethod
    def _hidden_of(family: NetworkFamily) -> dict[str, Any]:
        return {"hidden": {one.name: list(one.categories) for one in family.variables[family.n_columns :]}}

    def _evidence(self) -> dict[str, Params]:
        graph = self._network.graph
        return super()._evidence() | {
            "graph": {"bounds": torch.tensor(graph.bounds), "scopes": torch.tensor(graph.scopes)}
        }

    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> Any:
        variables = [*schema.columns, *(variable(*item) for item in attributes["hidden"].items())]
        bounds, scopes = (tensors[f"graph.{name}"].numpy() for name in ("bounds", "scopes"))
        graph = FactorGraph.checked([len(one.categories) for one in variables], bounds, scopes, self._is_directed)
        rows = integrity.stand_in(len(schema.columns), torch.device("cpu"))
        prior = partial(integrity.checked_prior, group(tensors, "prior"), rows=rows)
        family = self._build(variables, len(schema.columns), graph, prior)
        return self._checked(family, tensors)

    @property
    def states_(self) -> dict[Any, list]:
        """Each variable's states, in the order of the tables' axes."""
        return {one.name: list(one.categories) for one in self._network.variables}

    @property
    def n_joint_parameters_(self) -> int:
        """How many free parameters one table over all the columns would have, to set beside ``n_parameters_``."""
        return math.prod(len(column.categories) for column in self._network.variables[: self._network.n_columns]) - 1

    def _scopes(self) -> list[list]:
        family = self._network
        return [[family.names[v] for v in family.graph.scope(f)] for f in range(family.graph.n_factors)]

    def _log_tables(self) -> list[np.ndarray]:
        graph, logs = self._network.graph, self._network.logs(self.params_).numpy().copy()
        return [logs[graph.span(f)].reshape(graph.shape(f)) for f in range(graph.n_factors)]

    def _number(self, name: Any) -> int:
        numbers = self._once("numbers", lambda: {name: v for v, name in enumerate(self._network.names)})
        if isinstance(name, list | dict | set) or name not in numbers:
            raise ValueError(f"The network has no variable {name!r}. Its variables are {preview(numbers, 30)}.")
        return numbers[name]

    def _numbers(self, names: Any) -> list[int]:
        """Of one variable or of several. A tuple is one name, if the network has it."""
        several = isinstance(names, Collection) and not isinstance(names, str)
        if not several or (isinstance(names, tuple) and names in self._network.names):
            names = [names]
        return list(dict.fromkeys(map(self._number, names)))

    def _links(self, directed: bool) -> Any:
        """The graph over the variables' numbers. Undirected, it joins every two variables that share a table."""
        import networkx as nx

        graph, links = self._network.graph, nx.DiGraph() if directed else nx.Graph()
        links.add_nodes_from(range(graph.n))
        for scope in map(graph.scope, range(graph.n_factors)):
            links.add_edges_from(
                itertools.product(scope[:-1], scope[-1:]) if directed else itertools.combinations(scope, 2)
            )
        return links

    def to_networkx(self) -> Any:
        """The structure, as a new ``DiGraph`` or ``Graph``."""
        import networkx as nx

        return nx.relabel_nodes(self._links(self._is_directed), dict(enumerate(self._network.names)))

    @property
    def edges_(self) -> list[tuple]:
        """Pairs of variables. In a Bayesian network each is a parent and its child, in the order of the axes."""
        if self._is_directed:
            return [(parent, child) for *parents, child in self._scopes() for parent in parents]
        return list(self.to_networkx().edges)

    def is_separated(self, a: Any, b: Any, given: Any = ()) -> bool:
        """Whether the graph makes ``a`` independent of ``b`` once ``given`` is known. Each is a variable or a list.

        In a Bayesian network this is d-separation.
        """
        import networkx as nx

        first, second, known = (set(self._numbers(names)) for names in (a, b, () if given is None else given))
        first, second = first - known, second - known
        if first & second or not (first and second):
            return not first & second
        links = self._once("links", lambda: self._links(self._is_directed))
        if self._is_directed:
            return nx.is_d_separator(links, first, second, known)
        return not any(
            first & part and second & part for part in nx.connected_components(nx.restricted_view(links, known, []))
        )

    def markov_blanket(self, name: Any) -> list:
        """The variables that, once known, leave the others nothing to say about this one."""
        links = self._once("moral", lambda: self._links(False))
        return [self._network.names[v] for v in sorted(links[self._number(name)])]

    def graph(self) -> Any:
        """Draw the network, with hidden variables left white, and return the Matplotlib figure."""
        from ppl_models.plots.network import plot_network

        family = self._network
        require(family.graph.n <= 1000, f"This network has {family.graph.n:,} variables, and at most 1,000 are drawn.")
        return plot_network(self._links(self._is_directed), family.names, family.n_columns)

    def write(self, path: str | os.PathLike) -> None:
        """Write a ``.bif`` or ``.uai`` file, compressed if the name goes on with ``.gz``. UAI keeps no names."""
        scopes = list(map(self._network.graph.scope, range(self._network.graph.n_factors)))
        write_network(path, NetworkFile(self.states_, scopes, self._log_tables(), self._is_directed))

    @classmethod
    def _from_file(cls, file: NetworkFile) -> Self:
        variables = [variable(*item) for item in file.states.items()]
        graph = FactorGraph.of([len(one.categories) for one in variables], file.scopes, file.directed)
        logs = np.concatenate([np.empty(0), *(table.ravel() for table in file.log_tables)])
        names = list(file.states)
        return cls._for_scopes([[names[v] for v in scope] for scope in file.scopes])._adopt_network(
            variables, graph, logs
        )

    @classmethod
    @abstractmethod
    def _for_scopes(cls, scopes: list[list], **options: Any) -> Self:
        """An unfitted model whose options describe these tables, so that ``fit`` refits them."""
