"""The Bayesian network's story, and its steps for EM and Gibbs sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity
from ppl_models.components.discrete import CategoricalColumns
from ppl_models.distributions.rows import Choice, of_state
from ppl_models.inference.family import ConjugateFamily, count, select
from ppl_models.io.columns import Column
from ppl_models.kernels.alignment import best_orders, probe_rows
from ppl_models.kernels.categorical import Layout
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.mixing import pick
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows
from ppl_models.models.networks.family import NetworkFamily
from ppl_models.models.states import count_rows

_MOST_ENUMERATED = 16  # nodes; Pyro gives each its own tensor axis


class Directed(NetworkFamily, ConjugateFamily):
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Draw the tables once. In each row, draw every node from its table's line for its parents' states."""
        params, values = self.lines.sample_parameters(), dict[int, Tensor]()
        probs = self.logs(params).exp()
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            if x is not None and int(x.isnan().any(0).sum()) + self.graph.n - self.n_columns > _MOST_ENUMERATED:
                pyro.factor("all nodes", self.log_prob(params, x))  # the same sum, by the junction tree
                return x
            for v in self.graph.topological:
                line = self._line(v, values)
                table = probs[..., self.graph.span(v)].unflatten(-1, (-1, int(self.graph.sizes[v])))
                values[v] = _node(self.site_names[v], Choice(of_state(table, line)), self._cells(x, v))
        return x if x is not None else _side_by_side([values[v] for v in range(self.n_columns)])

    def __init__(
        self,
        variables: Sequence[Column],
        n_columns: int,
        graph: FactorGraph,
        prior: Callable[[Any], Params],
        flat: bool,
    ) -> None:
        super().__init__(variables, n_columns, graph)
        lines = _Lines(graph)
        self.prior = prior(lines.weak_prior)
        lines.check_prior(self.prior)
        self.lines, self.shapes, self.n_parameters = (
            lines.with_prior(self.prior, flat),
            lines.shapes,
            lines.n_parameters,
        )
        self.has_local_optima = n_columns < graph.n
        if self.has_local_optima:
            self.row_cost += min(self.engine.whole.cells, 2**20)
        self.site_names, taken = [], {"probs", "rows"}
        for name in map(str, self.names):
            while name in taken:
                name += "_"
            taken.add(name)
            self.site_names.append(name)

    def _line(self, v: int, values: dict[int, Tensor]) -> Tensor:
        """The number of the line of v's table, for these states of its parents."""
        first, *others = self.graph.scope(v)
        line = values[first] if others else torch.tensor(0)
        for parent in others[:-1]:
            line = torch.add(values[parent], line, alpha=int(self.graph.sizes[parent]))
        return line

    def _cells(self, x: Tensor | None, v: int) -> Tensor | None:
        return None if x is None or v >= self.n_columns else x[:, v]

    def logs(self, params: Params) -> Tensor:
        return params["log_probs"][..., 0, :]

    def log_partition(self, params: Params) -> float:
        return 0.0

    def sites(self, params: Params) -> Params:
        return self.lines.sites(params)

    def params_from(self, sites: Params) -> Params:
        return {"log_probs": sites["probs"].log()}

    def log_prior(self, params: Params) -> Tensor | float:
        return 0.0 if self.lines.flat else self.lines.log_prior(params)

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        """Even tables; random ones if there are hidden nodes, whose states must differ."""
        entries = torch.ones(len(numbers), 1, self.graph.size, dtype=torch.float64)
        entries = gamma(3 * entries, rng) if self.has_local_optima else entries
        return {"log_probs": self.lines.layout.normalise(entries).log()}

    def expect(self, params: Params, rows: Rows, rng: np.random.Generator | None = None) -> Sums:
        """A node with nothing observed at or below it says nothing about its table, and may be left out."""
        counts, totals = np.zeros((count(params), 1, self.graph.size)), np.zeros(count(params))
        tables = [self.engine.tables(logs) for logs in self.logs(params).numpy()]
        for part in self.chunks(rows.n):
            x, weights = self.padded(rows.x[part]), rows.weights[part].contiguous().numpy()
            for i, own in enumerate(tables):
                found = self.counts(own, x, weights) if rng is None else self._drawn_counts(own, x, weights, rng)
                counts[i, 0] += found.counts
                totals[i] += np.einsum("i,i", found.scores, weights)
        return {"category_counts": torch.from_numpy(counts), "log_likelihood": torch.from_numpy(totals)}

    def _drawn_counts(self, tables: tuple, x: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Any:
        copies = np.where(gappy := np.isnan(x).any(1), weights, 1).astype(np.int64)
        found = self.completions(tables, x, copies, int(rng.integers(1, 2**62)))
        return self.counts(tables, found.draws, np.where(gappy, 1.0, weights).repeat(copies))._replace(
            scores=found.scores
        )

    def maximise(self, params: Params, sums: Sums) -> Params:
        return self.lines.mode(params, sums)

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        return self.lines.draw(params, sums, rng)

    def drawn(self, params: Params, x: np.ndarray, copies: int, rng: np.random.Generator) -> np.ndarray:
        if self.engine.whole.cells < self.engine.planning:
            return super().drawn(params, x, copies, rng)
        # Only the evidence's ancestors need a tree. The other nodes follow from their parents.
        tables, seed = self.tables(params), int(rng.integers(1, 2**62))
        draws = self.completions(tables, x, copies, seed, self._no_variable).draws
        values, probs = dict(enumerate(torch.from_numpy(draws).T)), self.logs(params).exp()
        for v in self.graph.topological:
            if (gaps := values[v].isnan()).any():
                line = self._line(v, values).long().expand(len(draws))[gaps]
                chances = probs[self.graph.span(v)].reshape(-1, int(self.graph.sizes[v]))[line]
                values[v][gaps] = pick(chances, torch.from_numpy(rng.random(len(line)))).double()
        return draws

    def _relabelled(self, logs: np.ndarray, v: int, order: np.ndarray) -> None:
        first, factors, _ = self.graph.incidence
        for f in factors[first[v] : first[v + 1]].tolist():
            table = logs[self.graph.span(f)].reshape(self.graph.shape(f))
            table[...] = table.take(order, self.graph.scope(f).index(v))

    def align(self, draws: Params, pivot: Params, rows: Rows) -> Params:
        """Number each hidden node's states so that they claim the same rows as the pivot's."""
        if not self.has_local_optima:
            return draws
        graph, logs = self.graph, self.logs(draws).numpy().copy()
        probes = rows.sample(probe_rows(int(graph.sizes[self.n_columns :].max())), np.random.default_rng(0))
        x, hidden = self.padded(probes.x), np.arange(graph.n) >= self.n_columns
        target = self.marginals(self.tables(pivot), x, hidden) * probes.weights.numpy()
        for i in range(len(logs)):
            found = self.marginals(self.tables(select(draws, i)), x, hidden)
            for v in range(self.n_columns, graph.n):
                own = slice(*graph.firsts[v : v + 2])
                self._relabelled(logs[i], v, best_orders(torch.from_numpy(found[own] @ target[own].T)[None])[0].numpy())
        return {"log_probs": torch.from_numpy(logs[:, None])}

    def quantities(self, params: Params) -> dict[str, Quantity]:
        entries = (entry for v in range(self.graph.n) for entry in self.entry_labels(v))
        labels = [own + " | " * bool(parents) + " & ".join(parents) for *parents, own in entries]
        return {"probs": Quantity(self.logs(params).exp(), {"entry": labels})}


def _node(name: str, given_parents: Choice, cells: Tensor | None) -> Tensor:
    """One site. If it has gaps it is enumerated, and a factor holds it to the cells that were observed."""
    if cells is not None and not cells.isnan().any():
        return pyro.sample(name, given_parents, obs=cells.long())
    value = pyro.sample(name, given_parents, infer={"enumerate": "parallel"})
    if cells is not None:
        pyro.factor(f"{name} as observed", (cells.isnan() | (value == cells)).double().log())
    return value


def _side_by_side(columns: list[Tensor]) -> Tensor:
    """Each column stays in one piece, as a frame wants it."""
    return torch.stack(torch.broadcast_tensors(*columns)).double().movedim(0, -1)


class _Lines(CategoricalColumns):
    """Every line of every table is a categorical distribution with a Dirichlet prior."""

    def __init__(self, graph: FactorGraph) -> None:
        self.graph = graph
        super().__init__((), 1, torch.device("cpu"))

    def _layout(self) -> Layout:
        return Layout(self.graph.sizes.repeat(np.diff(self.graph.starts) // self.graph.sizes).tolist())
