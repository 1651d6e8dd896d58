"""Stochastic variational inference on a story, with discrete sites enumerated and rows in minibatches."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import TraceEnum_ELBO
from pyro.infer.autoguide import AutoGuide, init_to_value
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference import em
from ppl_models.inference.family import Family, Fit, Settings, select
from ppl_models.inference.guides import FreeSpace, PointGuide, Private, new_prefix
from ppl_models.inference.runtime import isolated, progress_bar
from ppl_models.kernels.rows import Rows, spread_picks

_FIRST_RATE, _DECAY, _DECAYS = 0.1, 0.3, 5
_WINDOW = 20  # steps whose objectives are averaged
_GUIDE_DRAWS = 200


class ScaleRows(Messenger):
    """Let each row of a minibatch count as several, at every site inside a plate."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def _pyro_sample(self, msg: dict) -> None:
        if any(frame.name == "rows" for frame in msg["cond_indep_stack"]):
            msg["scale"] = msg["scale"] * self.scale


def minibatches(rows: Rows, size: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Batches of equally weighted rows, without end. Whole weights that add up to at most ``size`` give all rows."""
    running = rows.weights.cumsum(0)
    size = min(size, round(rows.total)) if (rows.weights % 1 == 0).all() else size
    while True:
        batch = rows.take(spread_picks(running, rng.random(size)))
        yield batch.x, batch.labels


class _Schedule:
    """Cut the learning rate whenever the objective stops rising. The last cut means convergence."""

    def __init__(self, tol: float, max_iter: int) -> None:
        self.tol, self.max_iter = tol, max_iter
        self.cuts, self.misses, self.best = 0, 0, -math.inf

    def update(self, history: list[float]) -> None:
        if not self.tol:  # a fixed number of steps: spread the cuts over them
            self.cuts = len(history) * _DECAYS // (self.max_iter + 1)
        elif len(history) % _WINDOW == 0:
            level = float(np.mean(history[-_WINDOW:]))
            self.misses, self.best = (
                (0 if level > self.best + 10 * self.tol else self.misses + 1),
                max(level, self.best),
            )
            if self.misses == 2:
                self.cuts, self.misses, self.best = self.cuts + 1, 0, level


def train(
    story: Callable,
    guide: Callable,
    rows: Rows,
    settings: Settings,
    rng: np.random.Generator,
    rate: float = _FIRST_RATE,
) -> tuple[np.ndarray, bool]:
    """Fit the parameters in the current store with Adam. Return the ELBO per row at each step, and convergence."""
    elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    schedule, history, optimiser, total = _Schedule(settings.tol, settings.max_iter), [], None, rows.total
    with (
        progress_bar("SVI", None if settings.tol else settings.max_iter, settings.progress) as bar,
        torch.enable_grad(),
    ):
        for x, y in minibatches(rows, settings.batch_size, rng):
            scaled = ScaleRows(total / len(x))
            with pyro.poutine.trace(param_only=True) as used:
                loss = elbo.differentiable_loss(scaled(story), scaled(guide), x, **({} if y is None else {"y": y}))
            history.append(-float(loss.detach()) / total)
            if not math.isfinite(history[-1]):
                raise ValueError(
                    f"The ELBO is {history[-1]} at step {len(history)}. Check that the guide stays within each site's "
                    "support; with prior=None, a variance may have fallen to zero."
                )
            if optimiser is None:
                leaves = [site["value"].unconstrained() for site in used.trace.nodes.values()]
                optimiser = torch.optim.Adam(leaves, betas=(0.9, 0.99), fused=True)
            optimiser.param_groups[0]["lr"] = rate * _DECAY**schedule.cuts
            optimiser.zero_grad()
            (loss / total).backward()
            optimiser.step()
            schedule.update(history)
            bar.update()
            if schedule.cuts == _DECAYS or len(history) == settings.max_iter:
                break
    return np.array(history), schedule.cuts == _DECAYS


def _promising_starts(family: Family, rows: Rows, settings: Settings, rng: np.random.Generator) -> list[Params]:
    """``n_init`` starting points; by default, the one of EM's usual number that a short run of EM shows to be best."""
    arena = em.search_rows(rows, rng)
    n = em.count_restarts(family, rows, settings.n_init)
    starts = family.starts(arena, range(n), rng)
    return [select(starts, i) for i in (range(n) if settings.n_init else [em.most_promising(family, starts, arena)])]


def _build(guide: Any, story: Callable, sites: Params) -> Callable:
    if guide is None:
        return PointGuide(FreeSpace(story, sites), new_prefix())
    if isinstance(guide, type) and issubclass(guide, AutoGuide):
        guide = guide(pyro.poutine.block(story, expose=list(sites)), init_loc_fn=init_to_value(values=sites))
        return Private(guide, new_prefix())
    return Private(copy.deepcopy(guide), new_prefix())


def guide_draws(guide: Callable, x: Tensor, names: list[str], n: int) -> Params:
    """``n`` draws of the named sites, stacked."""
    with torch.no_grad():
        traces = [pyro.poutine.trace(guide).get_trace(x).nodes for _ in range(n)]
    if absent := [name for name in names if name not in traces[0]]:
        raise ValueError(f"The guide has no site {absent[0]!r}. It must sample each of {names}.")
    return {name: torch.stack([trace[name]["value"] for trace in traces]).double() for name in names}


def fit_svi(
    family: Family, guide: Any, rows: Rows, settings: Settings, rng: np.random.Generator
) -> tuple[Fit, Private | None]:
    """Fit by SVI. The result holds the guide's mean, and comes with the trained guide if the user gave one."""
    results = []
    for start in _promising_starts(family, rows, settings, rng):
        with isolated(rng, rows.x.device):
            sites = family.sites(start)
            trained, head = _build(guide, family.story, sites), rows.x[: settings.batch_size]
            guide_draws(trained, head, list(sites), 1)
            history, converged = train(family.story, trained, rows, settings, rng)
            draws = guide_draws(trained, head, list(sites), 1 if guide is None else _GUIDE_DRAWS)
            params = family.params_from({name: value.mean(0) for name, value in draws.items()})
            if isinstance(trained, Private):
                trained.remember()
        results.append((Fit(params, history, converged), trained if isinstance(trained, Private) else None))
    return max(results, key=lambda result: em.objective(family, result[0].params, rows))
