"""The Markov network."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from ppl_models.components.base import Params, as_parameter, require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Learned
from ppl_models.inference.annealing import Normaliser
from ppl_models.inference.family import Settings
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.rows import Rows
from ppl_models.models.networks.base import numbered, variables_of
from ppl_models.models.networks.queries import Queryable
from ppl_models.models.networks.undirected import Cliques

_MOST_PAIRED = 512  # columns, if every pair is to be a clique
_MOST_SPINS = 2**20


@dataclass(eq=False, repr=False)
class MarkovNetwork(Queryable):
    """A product of potentials, each a table over a clique of discrete variables. See ``docs/networks.md``.

    By default every pair of columns is a clique. The story::

        effects ~ Normal(0, effect_scale)      # the free parameters of the log potentials
        p(x)    = prod(potential[c][x[c]] for c in cliques) / Z

    >>> net = MarkovNetwork.from_params([("a", "b")], [[[3, 1], [1, 3]]])
    >>> round(math.exp(net.log_partition()), 6), round(net.query("a", {"b": 1})["a"][1], 6)
    (8.0, 0.75)
    """

    _methods = ("auto", "exact", "pseudo")
    _samplers = ("nuts", "svi")

    cliques: Any = None
    _: KW_ONLY
    method: Any = "auto"

    def _build(self, variables: Sequence[Column], n_columns: int, graph: FactorGraph, prior: Callable) -> Cliques:
        return Cliques(variables, graph, prior, self.prior is None)

    @classmethod
    def _for_scopes(cls, scopes: list[list], **options: Any) -> Self:
        return cls(list(map(tuple, scopes)), **options)

    def _fit_rows(self, schema: Schema, rows: Rows, settings: Settings, rng: np.random.Generator) -> Learned:
        names = [column.name for column in schema.columns]
        if self.cliques is None:
            require(
                len(names) <= _MOST_PAIRED, f"Pass cliques=: with over {_MOST_PAIRED} columns there are too many pairs."
            )
            scopes = list(map(list, itertools.combinations(range(len(names)), 2)))
        else:
            scopes = numbered(self.cliques, names, "cliques")
        scopes += [[v] for v in sorted(set(range(len(names))).difference(*scopes))]
        graph = FactorGraph.of([len(column.categories) for column in schema.columns], scopes)
        family = self._build(schema.columns, len(names), graph, self._weak)
        exact = family.suits_exact(rows) if self.method == "auto" else self.method == "exact"
        attributes = {"method": "exact" if exact else "pseudo", **self._hidden_of(family)}
        return Learned(family, family.fit(rows, exact, settings, rng), attributes)

    def _adopt(self, schema: Schema, learned: Learned, rng: np.random.Generator) -> None:
        assert isinstance(learned.family, Cliques)
        learned.family.impossible = learned.family.logs(learned.fit.params).isneginf()
        super()._adopt(schema, learned, rng)

    def _evidence(self) -> dict[str, Params]:
        estimated = self.score_kind_ == "estimate"
        return super()._evidence() | (Normaliser.saved(self._network.log_partition(self.params_)) if estimated else {})

    def _checked(self, family: Any, tensors: Params) -> Any:
        family.normaliser.restore(family.shapes, tensors)
        return super()._checked(family, tensors)

    @property
    def method_(self) -> str | None:
        """What the fit maximised: the ``"exact"`` likelihood or the ``"pseudo"`` likelihood."""
        self._check_fitted()
        return self._attributes.get("method")

    @property
    def cliques_(self) -> list[tuple]:
        """The variables of each table."""
        return list(map(tuple, self._scopes()))

    @property
    def potentials_(self) -> list[np.ndarray]:
        """A table for each of ``cliques_``, with an axis for each of its variables."""
        return [np.exp(table) for table in self._log_tables()]

    @property
    def energies_(self) -> list[np.ndarray]:
        """Minus the logarithms of ``potentials_``."""
        return [-table for table in self._log_tables()]

    @classmethod
    def from_params(
        cls,
        cliques: Sequence,
        potentials: Any = None,
        *,
        energies: Any = None,
        states: Mapping | None = None,
        **options: Any,
    ) -> Self:
        """A network with a table of ``potentials``, or else of ``energies``, for each clique.

        Args:
            states: each variable's, in the order of the tables' axes; by default the integers from 0.
        """
        require((potentials is None) != (energies is None), "Pass either potentials or energies.")
        names = list(
            dict.fromkeys(
                name for clique in cliques if isinstance(clique, tuple | list | np.ndarray) for name in clique
            )
        )
        scopes, tables = numbered(cliques, names, "cliques"), energies if potentials is None else potentials
        require(len(tables) == len(scopes), f"There are {len(scopes)} cliques, but {len(tables)} tables.")
        sizes: dict[Any, int] = {}
        logs = []
        for clique, table in zip(cliques, tables):
            logs.append(_log_table(table, clique, potentials is None))
            for name, size in zip(clique, logs[-1].shape):
                if sizes.setdefault(name, size) != size:
                    raise ValueError(f"{name!r} has {sizes[name]} states in one table, but {size} in that of {clique}.")
        variables, graph = variables_of(sizes, states), FactorGraph.of(list(sizes.values()), scopes)
        flat = np.concatenate([np.empty(0), *(table.ravel() for table in logs)])
        return cls._for_scopes(list(cliques), **options)._adopt_network(variables, graph, flat)

    @classmethod
    def ising(
        cls, shape: Sequence[int], coupling: float = 1.0, field: Any = 0.0, *, periodic: bool = False, **options: Any
    ) -> Self:
        """A grid of spins, each -1 or 1, with energy ``-coupling * sum(s[i] * s[j]) - sum(field * s)`` over neighbours.

        The variables are numbered from 0, row by row.

        Args:
            field: one number, or an array of the grid's shape.
            periodic: whether opposite sides are joined.
        """
        shape = tuple(checks.whole_number(side, "Each side of shape") for side in np.atleast_1d(shape).tolist())
        require((n := math.prod(shape)) <= _MOST_SPINS, f"This grid has {n:,} spins, and the limit is {_MOST_SPINS:,}.")
        fields = as_parameter(field, "field", shape if np.ndim(field) else ()).expand(shape).numpy().ravel()
        grid, sides = np.arange(n).reshape(shape), []
        for axis, side in enumerate(shape):
            both = np.stack([grid, np.roll(grid, -1, axis)], -1)
            sides.append(both.take(range(side if periodic and side > 2 else side - 1), axis).reshape(-1, 2))
        pairs, spins = np.concatenate(sides), np.array([-1.0, 1.0])
        bounds = np.concatenate([np.arange(n), n + 2 * np.arange(len(pairs) + 1)])
        graph = FactorGraph(np.full(n, 2), bounds, np.concatenate([grid.ravel(), pairs.ravel()]), False)
        agreement = float(as_parameter(coupling, "coupling", ())) * np.outer(spins, spins).ravel()
        logs = np.concatenate([np.outer(fields, spins).ravel(), np.tile(agreement, len(pairs))])
        variables = tuple(Column(v, "categorical", "int64", (-1, 1)) for v in range(n))
        model = cls._for_scopes([[v] for v in range(n)] + pairs.tolist(), **options)
        return model._adopt_network(variables, graph, logs, Schema(variables, tuple(range(n))))


def _log_table(table: Any, clique: Sequence, is_energy: bool) -> np.ndarray:
    label = f"The {'energies' if is_energy else 'potentials'} of {tuple(clique)}"
    values = as_parameter(table, label, finite=not is_energy).numpy()
    require(
        values.ndim == len(clique) and values.size > 0,
        f"{label} need one axis for each variable, got shape {values.shape}.",
    )
    require(
        values > -np.inf if is_energy else values >= 0,
        f"{label} must not be {'NaN or -inf' if is_energy else 'negative'}.",
    )
    with np.errstate(divide="ignore"):
        return np.asarray(-values if is_energy else np.log(values))
