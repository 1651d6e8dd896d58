"""Exact inference on a factor graph, for rows of evidence with NaN where a variable is not observed.

One tree over the whole graph, compiled once, takes any evidence, eight rows at a time. Where that tree is large, a
smaller one is made for each pattern of gaps, without the observed variables and those that cannot matter.
"""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ppl_models.kernels.chunks import WORTH_A_THREAD, in_threads, split
from ppl_models.kernels.compiled.junction import scale_tables, sweep
from ppl_models.kernels.compiled.lanes import aligned_zeros
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.plans import Plan

_LANES, _LANE_GAIN = 8, 5  # rows at a time, and how much faster that makes each
_MOST_IN_LANES = 2**23  # numbers in a workspace
_PLANNING = 30_000, 1500  # what making a plan costs in cells, and more for each variable
_KEPT_PLANS = 64
_NO_VECTOR, _NO_MATRIX = np.empty(0), np.empty((0, 0))


class Asked(NamedTuple):
    x: np.ndarray  # (N, V)
    noise: np.ndarray  # (V,): the probability that a cell shows another state than the true one
    weights: np.ndarray  # (N,), for counts
    places: np.ndarray  # (N + 1,): which draws belong to each row
    seed: int  # for draws; 0 takes the most probable states instead


class Answer(NamedTuple):
    """Filled in place. A part that is empty is not wanted."""

    scores: np.ndarray  # (N,): the log of the sum over what is not observed
    marginals: np.ndarray = _NO_MATRIX  # (states of all variables, N), starting at zero
    counts: np.ndarray = _NO_VECTOR  # the expected number of times that each entry of the tables is read
    draws: np.ndarray = _NO_MATRIX  # (draws, V), starting as the rows


Route = tuple[Plan, np.ndarray]  # a plan, and the numbers of the rows that it serves


class Engine:
    def __init__(self, graph: FactorGraph) -> None:
        self.graph, self.varies = graph, graph.sizes > 1
        self.all_factors, self.no_noise = np.ones(graph.n_factors, bool), np.zeros(graph.n)
        self._plans: dict[bytes, Plan] = {}
        self.planning = _PLANNING[0] + _PLANNING[1] * graph.n

    def __getstate__(self) -> dict:
        return vars(self) | {"_plans": {}}

    @cached_property
    def whole(self) -> Plan:
        return Plan(self.graph, self.varies, self.all_factors, 1000)

    def tables(self, logs: np.ndarray) -> tuple:
        """The logarithms of the tables, in the form that ``run`` takes."""
        return scale_tables(np.ascontiguousarray(logs), self.graph.starts)

    def _plan(self, unknown: np.ndarray, needed: np.ndarray | None, uses: int) -> Plan:
        """For the variables that are ``needed``, and their ancestors. None stands for all."""
        active = self.all_factors if needed is None or not self.graph.directed else self.graph.ancestral(needed)
        free = unknown & self.varies if active is self.all_factors else unknown & self.varies & active
        if (plan := self._plans.get(key := free.tobytes() + active.tobytes() + bytes([uses.bit_length()]))) is None:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans = {}
            plan = self._plans[key] = Plan(self.graph, free, active, uses)
        return plan

    def plan_with_query(self, unknown: np.ndarray, relevant: np.ndarray | None) -> Plan:
        """For a graph whose last factor is a query. If only some variables are ``relevant``, each has one factor."""
        if relevant is None:
            return Plan(self.graph, unknown & self.varies, self.all_factors, 1)
        return Plan(self.graph, unknown & self.varies & relevant, np.append(relevant, True), 1)

    def _in_parts(self, unknown: np.ndarray, seen: np.ndarray, wanted: np.ndarray, uses: int) -> list[Plan]:
        """Plans that between them give the wanted marginals. Two leaves' ancestors need not share a tree."""
        graph, parts = self.graph, []
        covered = graph.ancestral(seen)
        group, plan = seen, self._plan(unknown, seen, uses)
        for v in graph.topological[::-1]:
            if wanted[v] and not covered[v]:
                own = np.arange(graph.n) == v
                covered, together = covered | graph.ancestral(own), self._plan(unknown, group | own, uses)
                if together.cells * uses > plan.cells * uses + self.planning:
                    alone = self._plan(unknown, seen | own, uses)
                    if together.cells > plan.cells + alone.cells or together.cells == math.inf:
                        parts += [plan] * (group is not seen)
                        group, together = seen, alone
                group, plan = group | own, together
        return [*parts, plan]

    def routes(
        self, x: np.ndarray, noise: np.ndarray, wanted: np.ndarray | None, apart: bool = False
    ) -> Iterator[Route]:
        """The cheapest plans for these rows. Some may not fit.

        Args:
            wanted: the variables that must be covered beside the observed ones; None for all.
            apart: whether they may be covered by several plans, as for marginals.
        """
        rows = np.arange(len(x))
        if len(x) == 1 and self.whole.cells < self.planning:
            yield self.whole, rows
            return
        seen = ~np.isnan(x)
        unknown = ~seen | (noise > 0)
        if (complete := ~unknown.any(1)).any():
            yield self._plan(unknown[complete.argmax()], None, 1), rows[complete]
            rows = rows[~complete]
        if not len(rows):
            return
        in_lanes = len(rows) > 2 and self.whole.cells < _MOST_IN_LANES / _LANES
        per_row = self.whole.cells / (_LANE_GAIN if in_lanes else 1)
        if per_row < self.planning:
            yield self.whole, rows
            return
        packed, left = np.packbits(seen[rows], axis=1), []
        _, pattern, repeats = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], False, True, True)
        for same in np.split(rows[np.argsort(pattern, kind="stable")], repeats.cumsum()[:-1]):
            hidden, shown, uses = unknown[same[0]], seen[same[0]], len(same)
            plans = [self._plan(hidden, None if wanted is None else wanted | shown, uses)]
            if apart and self.graph.directed and plans[0].cells * uses > 8 * self.planning:
                parts = self._in_parts(hidden, shown, self.varies if wanted is None else wanted, uses)
                plans = parts if sum(part.cells for part in parts) < plans[0].cells else plans
            if per_row < sum(plan.cells for plan in plans):
                left.append(same)
            else:
                yield from ((plan, same) for plan in plans)
        if left:
            yield self.whole, np.concatenate(left)

    def _sweep(self, tables: tuple, plan: Plan, asked: Asked, answer: Answer, rows: np.ndarray) -> np.ndarray:
        run, backward = (
            partial(sweep, self.graph.arrays, tables, plan.arrays, tuple(asked)),
            bool(answer.marginals.size or answer.counts.size),
        )
        best = not asked.seed and bool(answer.draws.size)
        if not best:
            if plan is self.__dict__.get("whole") and len(rows) > 2 and plan.stored * _LANES <= 4 * _MOST_IN_LANES:
                room = aligned_zeros(plan.stored, _LANES), aligned_zeros(plan.stored * backward, _LANES)
            else:
                room = np.empty(plan.stored), np.empty(plan.stored * backward)
            run(rows, tuple(answer), *room, None)
            rows = rows[np.isnan(answer.scores[rows])]
        if len(rows):
            run(rows, tuple(answer), np.empty(plan.stored), np.empty(plan.stored * backward), best)
        return answer.counts

    def run(self, tables: tuple, route: Route, asked: Asked, answer: Answer) -> None:
        """Fill in the answer for the rows of a route whose plan fits."""
        plan, rows = route
        work = len(rows) * (plan.cells + 4 * len(self.graph.scopes))
        if work < WORTH_A_THREAD / 4 or len(rows) < 2 * _LANES or plan.stored > 4 * _MOST_IN_LANES:
            self._sweep(tables, plan, asked, answer, rows)
            return

        def task(part: slice) -> np.ndarray:
            own = answer._replace(counts=np.zeros_like(answer.counts))
            return self._sweep(tables, plan, asked, own, rows[part.start * _LANES : part.stop * _LANES])

        tasks = split(-(-len(rows) // _LANES), min(16, 2 * math.ceil(work / (2**12 * plan.stored + WORTH_A_THREAD))))
        answer.counts[:] += sum(in_threads(task, tasks))
