"""What both kinds of network share: every answer is a sum over a factor graph."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.factor_chains import Chains
from ppl_models.inference.family import StoryFamily, check_possible
from ppl_models.inference.runtime import warn
from ppl_models.io.columns import Column, preview
from ppl_models.kernels.chunks import split
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.gradients import with_gradient
from ppl_models.kernels.junction import Answer, Asked, Engine
from ppl_models.kernels.plans import MOST_CELLS, MOST_STORED, Plan

_CHUNK_NUMBERS = 2**21
_NO_PLACES = np.empty(0, np.int64)


class NetworkFamily(StoryFamily):
    """``variables`` are the columns, followed by any hidden ones."""

    def __init__(self, variables: Sequence[Column], n_columns: int, graph: FactorGraph) -> None:
        self.variables, self.n_columns, self.names = tuple(variables), n_columns, [one.name for one in variables]
        graph.check_size(self.names)
        self.graph, self.engine = graph, Engine(graph)
        self.row_width, self.row_cost = int(graph.firsts[-1]), 4 * len(graph.scopes)

    @abstractmethod
    def logs(self, params: Params) -> Tensor:
        """The logarithms of the tables, end to end."""

    @abstractmethod
    def log_partition(self, params: Params) -> float: ...

    @property
    def has_cheap_gaps(self) -> bool:
        return self.engine.whole.cells < 2**15

    @cached_property
    def nothing_known(self) -> np.ndarray:
        return np.full((1, self.graph.n), np.nan)

    def chunks(self, n: int) -> list[slice]:
        return split(n, -(-n * self.row_width // _CHUNK_NUMBERS))

    def tables(self, params: Params) -> tuple:
        return self.engine.tables(self.logs(params).numpy(force=True))

    def padded(self, x: Tensor) -> np.ndarray:
        """Rows with a gap for each hidden variable."""
        if x.shape[1] == self.graph.n:
            return np.require(x.numpy(), requirements=["C", "W"])
        return np.concatenate([x.numpy(), np.full((len(x), self.graph.n - x.shape[1]), np.nan)], 1)

    def too_wide(self, plan: Plan, instead: str) -> ValueError:
        clique = sorted(plan.order.largest.tolist())
        return ValueError(
            f"Exact inference needs a clique of at least {len(clique)} variables and "
            f"{math.prod(self.graph.sizes[clique].tolist()):.3g} cells, {preview([self.names[v] for v in clique])}. A "
            f"tree may have {MOST_CELLS:.3g} cells in all and store {MOST_STORED:.3g}. {instead}"
        )

    def solve(
        self, tables: tuple, asked: Asked, answer: Answer, wanted: np.ndarray | None = None, instead: str = ""
    ) -> Answer:
        """Fill in ``answer``. A row that is too wide is refused with the advice ``instead``, if any, or estimated."""
        for route in self.engine.routes(asked.x, asked.noise, wanted, bool(answer.marginals.size)):
            if route[0].fits:
                self.engine.run(tables, route, asked, answer)
            elif instead:
                raise self.too_wide(route[0], instead)
            else:
                self._estimate(tables[0], asked, answer, route[1])
        return answer

    def _estimate(self, logs: np.ndarray, asked: Asked, answer: Answer, rows: np.ndarray) -> None:
        if self.score_kind == "exact":
            message = "Some rows have too many gaps for exact inference, so their answers are estimates by sampling."
            warn(message)
        for row in rows.tolist():
            rng = np.random.default_rng([asked.seed, row if asked.seed else 0])
            chains, answer.scores[row] = Chains(self.graph, logs, asked.x[row], asked.noise, rng), 0.0
            if answer.draws.size:
                start, stop = asked.places[row : row + 2]
                answer.draws[start:stop] = chains.draws(stop - start)
            elif answer.marginals.size:
                answer.marginals[:, row] = chains.tally(100).mean
            else:
                answer.scores[row] = chains.log_sum(100)
                if answer.counts.size:
                    answer.counts[:] += asked.weights[row] * chains.tally(50, of_counts=True).mean

    def asking(
        self, x: np.ndarray, noise: Any = None, weights: Any = None, places: Any = _NO_PLACES, seed: int = 0
    ) -> Asked:
        noise, weights = (
            self.engine.no_noise if noise is None else noise,
            np.ones(len(x)) if weights is None else weights,
        )
        return Asked(x, noise, weights, places, seed)

    @cached_property
    def _no_variable(self) -> np.ndarray:
        return np.zeros(self.graph.n, bool)

    def log_sums(self, tables: tuple, x: np.ndarray, instead: str = "") -> np.ndarray:
        return self.solve(tables, self.asking(x), Answer(np.empty(len(x))), self._no_variable, instead).scores

    def counts(self, tables: tuple, x: np.ndarray, weights: np.ndarray, instead: str = "") -> Answer:
        """The scores, and the weighted sum of their gradients in the logarithms of the tables."""
        answer = Answer(np.empty(len(x)), counts=np.zeros(self.graph.size))
        return self.solve(tables, self.asking(x, weights=weights), answer, self._no_variable, instead)

    def marginals(
        self, tables: tuple, x: np.ndarray, wanted: Any = None, noise: Any = None, instead: str = ""
    ) -> np.ndarray:
        """Shape (states of all variables, N). Only those of ``wanted`` variables are sure to be filled in."""
        answer = Answer(np.empty(len(x)), np.zeros((self.row_width, len(x))))
        check_possible(self.solve(tables, self.asking(x, noise), answer, wanted, instead).scores)
        return answer.marginals

    def completions(
        self, tables: tuple, x: np.ndarray, copies: Any, seed: int, wanted: Any = None, instead: str = ""
    ) -> Answer:
        """``copies`` of each row with its gaps drawn; with the seed 0, at their most probable states."""
        copies = np.broadcast_to(copies, len(x))
        asked = self.asking(x, places=np.concatenate([[0], copies.cumsum()]), seed=seed)
        draws = np.where(self.engine.varies, x, 0.0).repeat(copies, 0)
        answer = self.solve(tables, asked, Answer(np.empty(len(x)), draws=draws), wanted, instead)
        check_possible(answer.scores)
        return answer

    def _differentiable(self, logs: Tensor, x: np.ndarray) -> Tensor:
        """``log_sums``, with a gradient."""
        instead = "SVI and NUTS need it. Fit by another method, and use fewer or smaller cliques for a posterior."

        def values(logs: Tensor) -> Tensor:
            return torch.from_numpy(self.log_sums(self.engine.tables(logs.numpy()), x, instead))

        def slopes(outer: Tensor, logs: Tensor) -> list[Tensor]:
            found = self.counts(self.engine.tables(logs.numpy()), x, outer.contiguous().numpy(), instead)
            return [torch.from_numpy(found.counts)]

        return with_gradient(values, slopes, logs)

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        logs, rows = self.logs(params), self.padded(x)
        if logs.dim() > 1:
            return torch.stack(
                [self.log_prob({name: value[i] for name, value in params.items()}, x) for i in range(len(logs))]
            )
        if logs.requires_grad and torch.is_grad_enabled():
            sums = self._differentiable(logs, rows)
            return sums if self.graph.directed else sums - self._differentiable(logs, self.nothing_known)
        scores, known = np.zeros(len(x)), ~np.isnan(rows).all(1)
        scores[known] = self.log_sums(self.tables(params), rows if known.all() else rows[known]) - self.log_partition(
            params
        )
        return torch.from_numpy(scores)

    def denoise(self, params: Params, x: Tensor, noise: Tensor | None) -> Tensor:
        rates = None if noise is None else np.pad(noise.numpy(), (0, self.graph.n - self.n_columns))
        found = self.marginals(self.tables(params), self.padded(x), np.arange(self.graph.n) < self.n_columns, rates)
        firsts = self.graph.firsts[: self.n_columns + 1].tolist()
        return torch.from_numpy(
            np.stack([found[a:b].argmax(0) for a, b in itertools.pairwise(firsts)], 1).astype(float)
        )

    def impute(self, params: Params, x: Tensor) -> Tensor:
        return self.denoise(params, x, None)

    def drawn(self, params: Params, x: np.ndarray, copies: int, rng: np.random.Generator) -> np.ndarray:
        return self.completions(self.tables(params), x, copies, int(rng.integers(1, 2**62))).draws

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        rows, copies = (x[:1], len(x)) if x.stride(0) == 0 else (x, 1)  # one row, repeated
        return torch.from_numpy(self.drawn(params, self.padded(rows), copies, rng)[:, : self.n_columns])

    def gap_draws(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        drawn = self.drawn(params, self.padded(x), copies, rng)[:, : self.n_columns]
        return torch.from_numpy(drawn).unflatten(0, (len(x), copies))

    def entry_labels(self, f: int) -> list[list[str]]:
        """For each entry of a table, ``variable=state`` for each variable."""
        axes = (
            [f"{one.name}={state}" for state in one.categories]
            for one in map(self.variables.__getitem__, self.graph.scope(f))
        )
        return list(map(list, itertools.product(*axes)))
