"""Exact EM, with restarts run as one batch.

With ``tol=0`` every restart makes exactly ``max_iter`` plain passes. Otherwise large data are searched on a sample,
the worse restarts are dropped along the way, and slow stretches are leapt over (SQUAREM; Varadhan and Roland 2008).
A leap that would lower the objective is undone.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ppl_models.components.base import Params
from ppl_models.inference.family import ConjugateFamily, Fit, Settings, count, select
from ppl_models.inference.runtime import progress_bar, time_left
from ppl_models.kernels.chunks import WORTH_A_THREAD, in_threads, split
from ppl_models.kernels.rows import Rows

_SEARCH_ROWS = 2**14
_SEARCH_COST = 2**28  # multiplications in one pass of the default restarts
_BATCH_NUMBERS = 2**24  # parameters of the restarts that run together
_GROUP_NUMBERS = 2**17  # parameters of the restarts that one thread takes through a pass
_FIRST_LEAP, _FIRST_CULL, _FINALISTS = 8, 32, 4
RIVAL_NATS = 10  # how far below the best mode another may lie and still get a chain
_WINDOW = 24  # passes over which progress is judged


class _Pass(NamedTuple):
    objective: np.ndarray  # per row, of the parameters that went in; minus infinity for a broken restart
    params: Params  # those that came out

    def take(self, index: np.ndarray) -> "_Pass":
        return _Pass(self.objective[index], select(self.params, index))


def _step(family: ConjugateFamily, params: Params, rows: Rows, total: float) -> _Pass:
    def run(batch: Params) -> tuple[Any, Params]:
        sums = rows.summed(partial(family.expect, batch))
        return sums["log_likelihood"] + family.log_prior(batch), family.maximise(batch, sums)

    n = count(params)
    groups = -(-n * family.size // _GROUP_NUMBERS)
    if n * rows.steps * family.row_cost > WORTH_A_THREAD:
        groups += groups % 2
    if min(n, groups) == 1 or not rows.x.is_cpu:
        objective, after = run(params)
    else:
        objectives, parts = zip(*in_threads(run, [select(params, group) for group in split(n, groups)]))
        objective, after = torch.cat(objectives), {name: torch.cat([part[name] for part in parts]) for name in params}
    return _Pass(np.fmax(objective.cpu().numpy() / total, -np.inf), after)


def _along(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values).to(like.device).reshape(-1, *[1] * (like.dim() - 1))


def _extrapolate(trail: list[_Pass], reach: np.ndarray) -> tuple[Params, np.ndarray]:
    """Where three passes are heading, and the length of that leap in passes.

    The length comes from how fast the gains shrink, not from distances between parameters, so it has no units.
    """
    first, second, third = trail
    with np.errstate(all="ignore"):
        rate = np.sqrt((third.objective - second.objective) / (second.objective - first.objective))
        length = np.fmin(1 / (1 - np.minimum(rate, 1)), reach)
    target = {}
    for name, last in third.params.items():
        move, steps = second.params[name] - first.params[name], _along(length, last)
        leap = first.params[name] + steps * (2 * move + steps * (last - second.params[name] - move))
        target[name] = torch.where(leap.isfinite(), leap, last)
    return target, length


def _is_still(before: _Pass, after: _Pass) -> bool:
    """With nothing hidden, one step reaches the mode."""
    pairs = ((before.params[name].numpy(force=True), value.numpy(force=True)) for name, value in after.params.items())
    with np.errstate(invalid="ignore"):
        return all(((old == new) | (np.abs(old - new) <= 1e-12 * np.abs(old))).all() for old, new in pairs)


class _Climb:
    """A batch of restarts, which leave it as they converge, break or fall behind."""

    running: np.ndarray  # which restarts are still in the batch
    latest: np.ndarray  # every restart's objective
    reach: np.ndarray  # every restart's longest allowed leap
    field: int  # how many restarts survived the last cull
    next_cull: int

    def __init__(self, family: ConjugateFamily, rows: Rows, settings: Settings, bar: Any) -> None:
        self.family, self.rows, self.total, self.settings, self.bar = family, rows, rows.amount, settings, bar

    def _pass(self, params: Params) -> _Pass:
        self.bar.update()
        return _step(self.family, params, self.rows, self.total)

    def _record(self, objective: np.ndarray) -> None:
        self.latest[self.running] = objective
        self.history.append(self.latest.copy())

    def _leap(self, trail: list[_Pass]) -> _Pass:
        """Spend two passes on a leap: one to make the parameters valid again, and one to judge them."""
        held, reach = trail[-1], self.reach[self.running]
        target, length = _extrapolate(trail, reach)
        landed = self._pass(self._pass(target).params)
        better = landed.objective >= held.objective
        self.reach[self.running] = np.where(better, np.maximum(reach, 2 * length), np.maximum(length / 4, 2))
        params = {name: value.where(_along(better, value), held.params[name]) for name, value in landed.params.items()}
        objective = np.maximum(landed.objective, held.objective)
        self._record(held.objective)
        self._record(objective)
        return _Pass(objective, params)

    def _converged(self) -> np.ndarray:
        now, tol = self.latest[self.running], self.settings.tol
        if len(self.history) < 2 or not tol:
            return np.zeros(len(now), bool)
        with np.errstate(invalid="ignore"):
            stalled = now - self.history[-2][self.running] < tol / 1000
            return stalled | (now - self.history[max(0, len(self.history) - 1 - _WINDOW)][self.running] < tol)

    def _behind(self) -> np.ndarray:
        """Halve the field whenever the number of passes has doubled."""
        if not self.settings.tol or len(self.history) < self.next_cull:
            return np.zeros(len(self.running), bool)
        self.next_cull, self.field = 2 * self.next_cull, max(_FINALISTS, self.field // 2)
        return np.argsort(np.argsort(-self.latest, kind="stable"))[self.running] >= self.field

    def run(self, params: Params) -> Iterator[Fit]:
        """Yield the restarts that reach an end."""
        self.field = count(params)
        self.running, self.next_cull = np.arange(self.field), _FIRST_CULL
        self.latest, self.reach = np.zeros(self.field), np.full(self.field, 4.0)
        self.history: list[np.ndarray] = []
        trail: list[_Pass] = []
        while len(self.running):
            trail = [*trail[-2:], self._pass(params)] if self.settings.tol else [self._pass(params)]
            self._record(trail[-1].objective)
            converged, broken = self._converged(), np.isneginf(trail[-1].objective)
            if len(trail) > 1 and not self.family.has_local_optima and _is_still(*trail[-2:]):
                converged[:] = True
            ended = (converged | (len(self.history) >= self.settings.max_iter or time_left() < 0)) & ~broken
            for i in np.flatnonzero(ended):
                history = np.array(self.history)[:, self.running[i]]
                yield Fit(select(trail[-1].params, int(i)), history, bool(converged[i]))
            if (leaving := ended | broken | self._behind()).any():
                self.running, trail = self.running[~leaving], [one.take(~leaving) for one in trail]
            if len(self.running) and len(trail) == 3 and _FIRST_LEAP <= len(self.history) < self.settings.max_iter - 2:
                trail = [self._leap(trail)]
            params = trail[-1].params


def _is_valid(params: Params) -> bool:
    """Minus infinity is the logarithm of an impossible event; NaN and infinity mark a collapse."""
    return all(bool(value.max() < math.inf) for value in params.values())


def _best(fits: Iterator[Fit]) -> Fit:
    best = None
    for fit in fits:
        # Among equals the earliest wins, so that rounding does not choose.
        if (best is None or fit.history[-1] > best.history[-1] + 1e-12) and _is_valid(fit.params):
            best = fit
    if best is None:
        raise ValueError(
            "The likelihood has no maximum here: a variance fell to zero in every restart. That comes from a constant "
            "column, tied values, or too few rows for the columns or components. Use the default prior instead of "
            "prior=None."
        )
    return best


def searches_a_sample(steps: int) -> bool:
    return steps > 2 * _SEARCH_ROWS


def search_rows(rows: Rows, rng: np.random.Generator) -> Rows:
    """The rows on which restarts compete."""
    return rows.pilot().sample(_SEARCH_ROWS, rng) if searches_a_sample(rows.steps) else rows


def count_restarts(family: ConjugateFamily, rows: Rows, n_init: int | None) -> int:
    """By default a small problem gets 64 restarts, and a large one as few as 3."""
    if not family.has_local_optima:
        return 1
    cost = min(rows.steps, 2 * _SEARCH_ROWS) * family.row_cost + 100 * family.size
    return n_init or int(np.clip(_SEARCH_COST / 16 / cost, 3 if cost > _SEARCH_COST else 9, 64))


def objective(family: ConjugateFamily, params: Params, rows: Rows) -> float:
    """The log-likelihood plus the log prior, per row."""
    return float(_step(family, select(params, None), rows, rows.amount).objective[0])


def most_promising(family: ConjugateFamily, starts: Params, rows: Rows) -> int:
    """Which of the starting points is ahead after a short run."""
    for _ in range(_FIRST_CULL if family.has_local_optima else 1):
        reached, starts = _step(family, starts, rows, rows.amount)
    return int(reached.argmax())


def climb(family: ConjugateFamily, params: Params, rows: Rows, settings: Settings) -> Fit:
    """Run EM from one starting point."""
    with progress_bar("EM", None if settings.tol else settings.max_iter, settings.progress) as bar:
        return _best(_Climb(family, rows, settings, bar).run(select(params, None)))


def _race(family: ConjugateFamily, rows: Rows, n: int, settings: Settings, rng: np.random.Generator) -> Iterator[Fit]:
    batches = [range(n)[batch] for batch in split(n, -(-n * family.size // _BATCH_NUMBERS))]
    with progress_bar("EM", None if settings.tol else settings.max_iter * len(batches), settings.progress) as bar:
        for numbers in batches:
            yield from _Climb(family, rows, settings, bar).run(family.starts(rows.pilot(), numbers, rng))


def fit_em(family: ConjugateFamily, rows: Rows, settings: Settings, rng: np.random.Generator) -> Fit:
    """The best posterior mode, or maximum of the likelihood, that the restarts find."""
    n = count_restarts(family, rows, settings.n_init)
    arena = search_rows(rows, rng) if settings.tol and n > 1 else rows
    best = _best(_race(family, arena, n, settings, rng))
    if arena is rows:
        return best
    # Without a prior, the sample's fit would rule out for good whatever the sample happens to lack.
    return climb(family, {name: value.nan_to_num(neginf=-20.0) for name, value in best.params.items()}, rows, settings)


def rival_modes(
    family: ConjugateFamily, fitted: Params, rows: Rows, progress: bool, rng: np.random.Generator
) -> list[Params]:
    """The distinct modes that could matter to the posterior, best first: the fitted one, and any a search finds."""
    settings = Settings(None, max_iter=500, tol=1e-6, batch_size=rows.n, progress=progress)
    fits = [climb(family, fitted, rows, settings)]
    if family.has_local_optima and not searches_a_sample(rows.steps):  # with more rows, a near tie is too unlikely
        fits += _race(family, rows, min(16, count_restarts(family, rows, None)), settings, rng)
    modes: list[Params] = []
    seen: list[torch.Tensor] = []
    top, probes = max(fit.history[-1] for fit in fits), rows.sample(256, rng).x
    for fit in sorted(fits, key=lambda fit: -fit.history[-1]):
        if (top - fit.history[-1]) * rows.amount < RIVAL_NATS:
            scores = family.log_prob(fit.params, probes)  # these ignore the order of the states
            if all((scores - other).abs().mean() > 0.02 for other in seen):
                modes.append(fit.params)
                seen.append(scores)
    return modes
