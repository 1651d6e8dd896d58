"""Exact inference on a chain of hidden states, in memory that does not grow with the steps.

The steps of all sequences are cut into pieces. A piece that ends within a sequence overlaps the next by one step, on
which the two exchange messages; a sweep each way finds those, after which the pieces are independent. The recursions
are sequential, so they run on the CPU whatever the device.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.chunks import CHUNK_CELLS, WORTH_A_THREAD, Sums, add, in_threads, sum_chunks
from ppl_models.kernels.compiled import chain as compiled
from ppl_models.kernels.compiled.chain import BEST, DRAW, FILTER, SCORE, SMOOTH
from ppl_models.kernels.gradients import with_gradient

__all__ = [
    "BEST",
    "DRAW",
    "FILTER",
    "SCORE",
    "SMOOTH",
    "Chain",
    "Piece",
    "draw_paths",
    "log_likelihoods",
    "run",
    "walk",
]
_UNCUT = 8  # a sequence of up to this many pieces stays whole, which saves the sweeps


class Chain(NamedTuple):
    """B models of the same sequences."""

    log_start: np.ndarray  # (B, K)
    log_transitions: np.ndarray  # (B, K, K)
    emissions: Callable[[slice], Tensor]  # log p(step | state) for these steps, as a new tensor (B, K, n)
    bounds: np.ndarray  # of the sequences
    width: int = 0  # numbers of working memory that ``emissions`` needs for a step


class Piece(NamedTuple):
    steps: slice
    shares: np.ndarray  # (B, K, n): filtered, or smoothed and times the sequence's weight
    paths: np.ndarray  # (B, n): drawn, or most probable
    opens: np.ndarray  # which of the n steps start a sequence
    pairs: np.ndarray  # (B, K, K): the transitions out of these steps, expected or drawn
    rng: np.random.Generator | None


def _plan(chain: Chain) -> list[slice]:
    (batch, k), bounds = chain.log_start.shape, chain.bounds
    size, total, cuts = max(512, CHUNK_CELLS // (batch * k + 2 * max(k, 8) + chain.width)), int(bounds[-1]), [0]
    if batch == 1 and total * k * (k + 30) > WORTH_A_THREAD:
        size = min(size, -(-total // 2))
    while (goal := cuts[-1] + size) < total:
        after = int(np.searchsorted(bounds, goal))
        stays_whole = bounds[after] - bounds[after - 1] <= _UNCUT * size or bounds[after] - goal < size // 2
        cuts.append(int(bounds[after]) if stays_whole else goal)
    return [slice(a, b) for a, b in zip(cuts, [*cuts[1:], total]) if a < b]


def _recurse(
    table: np.ndarray,
    entry: np.ndarray,
    log_start: np.ndarray,
    log_transitions: np.ndarray,
    bounds: np.ndarray,
    mode: int,
    weights: np.ndarray | None = None,
    rng: np.random.Generator | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The sequences' scores, the last step's log probabilities, the transitions and the paths."""
    batch, k, n = table.shape
    paths = np.empty((batch, n if mode >= DRAW else 0), np.int64)
    out = np.empty((batch, len(bounds) - 1)), np.empty((batch, k)), np.zeros((batch, k, k)), paths
    uniforms = rng.random((batch, n)) if rng is not None and mode == DRAW else np.empty((batch, 0))
    weights = np.ones(len(bounds) - 1) if weights is None else weights
    compiled.run(table, entry, log_start, log_transitions, bounds, weights, uniforms, mode, out)
    return out


class _Run:
    def __init__(self, chain: Chain, weights: np.ndarray | None) -> None:
        self.chain, self.weights, self.parts = chain, weights, _plan(chain)
        self.cuts = {p.start for p in self.parts if chain.bounds[np.searchsorted(chain.bounds, p.start)] != p.start}
        self.ahead: dict[int, np.ndarray] = {}  # at each cut, log p(state | the steps before)
        self.behind: dict[int, np.ndarray] = {}  # and log p(the steps after | state), or which state was chosen
        self.scores = np.zeros((len(chain.log_start), len(chain.bounds) - 1))

    def _table(self, start: int, stop: int) -> np.ndarray:
        table = self.chain.emissions(slice(start, stop)).numpy(force=True)
        return np.ascontiguousarray(table).reshape(*self.chain.log_start.shape, stop - start)

    def piece(self, part: slice, mode: int, rng: np.random.Generator | None = None, onwards: bool = False) -> Piece:
        """Going ``onwards``, leave a message at the end of the piece; otherwise take the one that is there."""
        chain, n, is_cut = self.chain, part.stop - part.start, part.stop in self.cuts
        first, last = np.searchsorted(chain.bounds, [part.start + 1, part.stop])
        bounds, own = (chain.bounds[first - 1 : last + 1] - part.start).clip(0, n + is_cut), slice(first - 1, last)
        table = self._table(part.start, part.stop + is_cut)
        if is_cut:
            table[..., -1] = 0.0 if onwards else table[..., -1] + self.behind[part.stop]
        entry, weights = (
            self.ahead.get(part.start, chain.log_start),
            None if self.weights is None else self.weights[own],
        )
        scores, exits, pairs, paths = _recurse(
            table, entry, chain.log_start, chain.log_transitions, bounds, mode, weights, rng
        )
        if onwards or not is_cut:
            self.scores[:, own] += scores
        if onwards and is_cut:
            self.ahead[part.stop] = exits
        elif mode >= DRAW and part.start in self.cuts:
            self.behind[part.start] = np.where(np.arange(table.shape[1]) == paths[:, :1], 0.0, -np.inf)
        return Piece(part, table[..., :n], paths[:, :n], bounds[part.start in self.cuts : -1], pairs, rng)

    def sweep_forwards(self, mode: int) -> None:
        for part in self.parts:
            if part.stop in self.cuts:
                self.piece(part, BEST if mode == BEST else SCORE, onwards=True)

    def sweep_backwards(self, mode: int) -> None:
        """The same recursion, on the reversed steps with the transitions transposed."""
        chain, nothing = self.chain, np.zeros_like(self.chain.log_start)
        back = chain.log_transitions.mT.copy()
        for part in reversed(self.parts):
            if part.start in self.cuts:
                end = int(chain.bounds[np.searchsorted(chain.bounds, part.start)])
                table = self._table(part.start, min(end, part.stop + 1))[..., ::-1].copy()
                table[..., -1] = 0.0
                entry, bounds = self.behind[part.stop] if end > part.stop else nothing, np.array([0, table.shape[-1]])
                self.behind[part.start] = _recurse(table, entry, nothing, back, bounds, SCORE)[1]


def run(
    chain: Chain,
    mode: int,
    visit: Callable[[Piece], Sums | None] = lambda _: None,
    weights: np.ndarray | None = None,
    rng: np.random.Generator | None = None,
) -> tuple[np.ndarray, Sums]:
    """Each sequence's log-likelihood (B, S), and the sum of what ``visit`` returns for the pieces, on any thread."""
    job = _Run(chain, weights)
    parts, onwards = job.parts, mode <= FILTER
    streams = (
        {} if rng is None else dict(zip((part.start for part in parts), rng.spawn(len(parts)) if parts[1:] else [rng]))
    )

    def one(part: slice) -> Sums:
        return visit(job.piece(part, mode, streams.get(part.start), onwards)) or {}

    if job.cuts and not onwards:
        list(in_threads(lambda sweep: sweep(mode), [job.sweep_forwards, job.sweep_backwards][: 1 + (mode == SMOOTH)]))
    if not job.cuts or mode == SMOOTH:
        return job.scores, sum_chunks(one, parts)
    return job.scores, reduce(add, map(one, parts if onwards else parts[::-1]))


def _one_model(log_start: Tensor, log_transitions: Tensor, table: Tensor, bounds: np.ndarray) -> Chain:
    start, moves = (part.double().cpu().contiguous()[None].numpy() for part in (log_start, log_transitions))
    return Chain(start, moves, lambda steps: table[:, steps].to(torch.float64, copy=True), bounds)


def draw_paths(
    log_start: Tensor, log_transitions: Tensor, table: Tensor, bounds: np.ndarray, rng: np.random.Generator
) -> Tensor:
    """The states (T,) under one model, drawn given log p(step | state) as (K, T)."""
    out, model = np.empty(table.shape[1], np.int64), _one_model(log_start, log_transitions, table, bounds)
    if np.isneginf(run(model, DRAW, lambda piece: out.__setitem__(piece.steps, piece.paths[0]), rng=rng)[0]).any():
        raise ValueError("The known states have probability zero under this chain.")
    return torch.from_numpy(out).to(table.device)


def log_likelihoods(log_start: Tensor, log_transitions: Tensor, table: Tensor, bounds: np.ndarray) -> Tensor:
    """Each sequence's log-likelihood under one model, given log p(step | state) as (K, T). It is differentiable."""

    model = partial(_one_model, bounds=bounds)

    def slopes(outer: Tensor, *inputs: Any) -> list[Tensor]:
        shares = np.empty(inputs[2].shape)

        def visit(piece: Piece) -> Sums:
            shares[:, piece.steps] = piece.shares[0]
            return {"pairs": torch.from_numpy(piece.pairs[0])}

        pairs = run(model(*inputs), SMOOTH, visit, outer.double().cpu().contiguous().numpy())[1]["pairs"]
        found = torch.from_numpy(shares[:, bounds[:-1]].sum(1)), pairs, torch.from_numpy(shares)
        return [slope.to(like) for slope, like in zip(found, inputs)]

    def values(*inputs: Any) -> Tensor:
        return torch.from_numpy(run(model(*inputs), SCORE)[0][0]).to(inputs[2])

    return with_gradient(values, slopes, log_start, log_transitions, table)


def walk(start: Tensor, transitions: Tensor, n: int, length: int, rng: np.random.Generator) -> Tensor:
    """``n`` paths of the chain."""
    running = (np.ascontiguousarray(part.double().cumsum(-1).numpy(force=True)) for part in (start, transitions))
    return torch.from_numpy(compiled.walk(*running, rng.random((n, length)))).to(start.device)
