"""Estimates on a factor graph too wide for a junction tree: annealed chains, which run on as Gibbs chains."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ppl_models.inference.annealing import CHAINS, Estimate, anneal, evened, refined, resampled
from ppl_models.kernels.chunks import in_threads, split
from ppl_models.kernels.compiled import factors as compiled
from ppl_models.kernels.compiled.junction import likelihood
from ppl_models.kernels.factors import FactorGraph

_TALLIED_CHAINS = 32
_WORK = 2**27  # table entries that the chains for one row read by default
_PENALTY = 30.0  # nats; stands in for a zero, so that chains can find their way out of impossible states


class Tally(NamedTuple):
    mean: np.ndarray
    error: np.ndarray  # from the spread between chains, so it cannot show a mode that every chain missed


class Chains:
    """For one row of evidence."""

    def __init__(
        self, graph: FactorGraph, logs: np.ndarray, row: np.ndarray, noise: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.graph, self.row, self.rng, self.exact = graph, row, rng, logs
        finite = np.where(np.isfinite(logs), logs, np.inf)
        floors = np.nan_to_num(np.minimum.reduceat(finite, graph.starts[:-1]), posinf=0.0) - _PENALTY
        self.logs = np.maximum(logs, floors.repeat(np.diff(graph.starts)))
        self.free, self.field = np.isnan(row) | (noise > 0), np.zeros(graph.firsts[-1])
        for v in np.flatnonzero(~np.isnan(row) & (noise > 0)):
            seen = [likelihood(row[v], state, graph.sizes[v], noise[v]) for state in range(graph.sizes[v])]
            self.field[graph.firsts[v] : graph.firsts[v + 1]] = np.log(np.maximum(seen, 1e-300))
        self.cost = len(graph.scopes) + int((np.diff(graph.incidence[0]) * graph.sizes)[self.free].sum())

    def _sweep(self, states: np.ndarray, beta: float, *tallies: np.ndarray, exact: bool = False) -> np.ndarray:
        graph, chains = self.graph, (states, *(tallies or [np.empty((len(states), 0))] * 2))
        logs, free = (self.exact, np.zeros_like(self.free)) if exact else (self.logs, self.free)
        seeds = self.rng.integers(2**62, size=2).tolist()

        def run(job: tuple[slice, int]) -> np.ndarray:
            part = tuple(array[job[0]] for array in chains)
            return compiled.gibbs(graph.arrays, graph.incidence, logs, free[None], self.field, beta, job[1], part)

        parts = split(len(states), 2 if len(states) * self.cost > 2**16 else 1)
        return np.concatenate(list(in_threads(run, list(zip(parts, seeds)))))

    def _steps(self, chains: int) -> int:
        return int(np.clip(_WORK / (chains * self.cost), 100, 1000))

    def annealed(self, chains: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The chains' states, and log weights whose mean estimates the sum over the gaps."""
        states = np.tile(np.nan_to_num(self.row), (chains, 1))
        self._sweep(states, 0.0)
        log_weights = anneal(lambda before, beta: (beta - before) * self._sweep(states, beta), steps)
        if np.isneginf(self.exact).any():
            log_weights[np.isneginf(self._sweep(states, 1.0, exact=True))] = -math.inf
        if np.isneginf(log_weights).all():
            raise ValueError("No chain found a possible state, so the evidence probably has probability zero.")
        return states, log_weights + np.log(self.graph.sizes[np.isnan(self.row)]).sum()

    def log_sum(self, steps: int | None) -> Estimate:
        return refined(lambda *effort: self.annealed(*effort)[1], steps, 8 * _WORK // (CHAINS * self.cost))

    def tally(self, sweeps: int | None, of_counts: bool = False) -> Tally:
        """Each state's probability, or each entry's."""
        sweeps, graph = sweeps or self._steps(_TALLIED_CHAINS), self.graph
        states, log_weights = self.annealed(_TALLIED_CHAINS, sweeps)
        tallies = [np.zeros((len(states), size)) for size in ((0, graph.size) if of_counts else (graph.firsts[-1], 0))]
        for _ in range(sweeps):
            self._sweep(states, 1.0, *tallies)
        weights, means = evened(torch.from_numpy(log_weights)).numpy(), tallies[of_counts] / sweeps
        if not of_counts:
            fixed = np.flatnonzero(~self.free)
            means[:, graph.firsts[fixed] + self.row[fixed].astype(int)] = 1.0
        mean = weights @ means
        return Tally(mean, np.sqrt(weights**2 @ (means - mean) ** 2 / max(1 - weights @ weights, 1e-9)))

    def draws(self, n: int) -> np.ndarray:
        states, log_weights = self.annealed(chains := max(n, 8), self._steps(chains))
        states = states[resampled(torch.from_numpy(log_weights), n, self.rng).numpy()]
        for _ in range(10):  # moves the copies of a chain apart
            self._sweep(states, 1.0)
        return states

    def best(self, steps: int | None) -> np.ndarray:
        """The most probable state that cooling the chains further finds."""
        states, _ = self.annealed(_TALLIED_CHAINS, steps := steps or self._steps(_TALLIED_CHAINS))
        for beta in np.geomspace(1, 1000, steps):
            self._sweep(states, beta)
        return states[self._sweep(states, 1.0, exact=True).argmax()]


def moved_on(graph: FactorGraph, logs: np.ndarray, x: np.ndarray, gaps: np.ndarray, rng: np.random.Generator) -> None:
    """Give the cells of ``x`` that were gaps a few Gibbs sweeps, in place."""
    field, no_tally = np.zeros(graph.firsts[-1]), np.empty((len(x), 0))
    for seed in rng.integers(2**62, size=5).tolist():
        compiled.gibbs(graph.arrays, graph.incidence, logs, gaps, field, 1.0, seed, (x, no_tally, no_tally))
