"""Stochastic variational inference on a family's story, with discrete sites enumerated and rows in minibatches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoGuide, init_to_value
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference import em, mistakes
from ppl_models.inference.approximate import weighed
from ppl_models.inference.family import ConjugateFamily, Draws, Fit, Settings, StoryFamily, select, stack
from ppl_models.inference.guides import PointGuide, completed, new_prefix
from ppl_models.inference.space import collapsed_target
from ppl_models.inference.trainer import ScaleRows, batch_size, minibatches, train
from ppl_models.inference.user_code import UserCode
from ppl_models.kernels.rows import Rows

_RATE = 0.1
_GUIDE_DRAWS = 200


def _promising_starts(
    family: ConjugateFamily, rows: Rows, settings: Settings, rng: np.random.Generator
) -> list[Params]:
    """``n_init`` starting points; by default, the one of EM's usual number that a short run of EM shows to be best."""
    arena = em.search_rows(rows, rng)
    n = em.count_restarts(family, rows, settings.n_init)
    starts = family.starts(arena, range(n), rng)
    return [select(starts, i) for i in (range(n) if settings.n_init else [em.most_promising(family, starts, arena)])]


def is_autoguide_class(guide: Any) -> bool:
    return isinstance(guide, type) and issubclass(guide, AutoGuide)


def adopt_guide(family: StoryFamily, guide: Any, start: Params) -> UserCode:
    """A user's guide, or an instance of their AutoGuide class that starts from ``start``."""
    if is_autoguide_class(guide):
        sites = family.sites(start)
        guide = guide(pyro.poutine.block(family.story, expose=list(sites)), init_loc_fn=init_to_value(values=sites))
        code = UserCode()
        code.functions = (guide,)
        return code
    return UserCode(guide)


def _call(function: Callable, batch: Rows) -> Any:
    return function(*batch.arguments())


def guide_draws(guide: Callable[[], Any], names: list[str], n: int) -> tuple[Params, Tensor]:
    """``n`` stacked draws of the named sites, and the guide's log density of each."""
    draws, densities = [], []
    with torch.no_grad():
        for _ in range(n):
            sites = mistakes.sample_sites(pyro.poutine.trace(guide).get_trace())
            counted = [site for name, site in sites.items() if name in names or site["infer"].get("is_auxiliary")]
            draws.append({name: sites[name]["value"] for name in names})
            densities.append(sum(float(site["fn"].log_prob(site["value"]).sum()) for site in counted))
        return stack(draws), torch.tensor(densities, dtype=torch.float64)


def _fit_one(
    family: ConjugateFamily, guide: Any, start: Params, rows: Rows, settings: Settings, rng: np.random.Generator
) -> tuple[Fit, UserCode | None]:
    code = UserCode() if guide is None else adopt_guide(family, guide, start)
    elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    scaled, sites = ScaleRows("rows", rows.total), family.sites(start)
    batches = minibatches(rows, batch_size(rows, settings.batch_size), rng)
    with code.running(rng, rows.x.device):
        function = PointGuide.at(family.story, sites, new_prefix()) if guide is None else code.functions[0]
        local = partial(family.local_guide, start, new_prefix())
        for_fitting, function = completed(function, mirrored := local(fitting=True)), completed(function, local())
        on_a_batch = partial(_call, function, first := next(batches))
        if guide is not None:
            guessed = mistakes.trial(on_a_batch, "guide")
            mistakes.check_guide(guessed, mistakes.trial(partial(_call, family.story, first), "model"))
            mistakes.check_registered([guessed])
        loss = partial(elbo.differentiable_loss, scaled(family.story), scaled(config_enumerate(for_fitting)))

        def step_loss(batch: Rows) -> Tensor:
            return _call(loss, batch) if mirrored is None else (_call(loss, batch) + _call(loss, batch)) / 2

        history, converged = train(step_loss, batches, rows.amount, settings, lambda *_: _RATE)
        draws, _ = guide_draws(on_a_batch, list(sites), 1 if guide is None else _GUIDE_DRAWS)
        code.remember()
        params = family.params_from({name: value.double().mean(0) for name, value in draws.items()})
    return Fit(params, history, converged), None if guide is None else code


def fit_svi(
    family: ConjugateFamily, guide: Any, rows: Rows, settings: Settings, rng: np.random.Generator
) -> tuple[Fit, UserCode | None]:
    """Fit by SVI. The result holds the guide's mean, and comes with the trained guide if the user gave one."""
    results = [
        _fit_one(family, guide, start, rows, settings, rng) for start in _promising_starts(family, rows, settings, rng)
    ]
    return max(results, key=lambda result: em.objective(family, result[0].params, rows))


def draws_from_guide(
    family: ConjugateFamily, code: UserCode, fitted: Params, rows: Rows, n: int, rng: np.random.Generator
) -> Draws:
    """Draws from a user's trained guide, weighed against the posterior given ``rows``."""
    with code.running(rng, rows.x.device), torch.no_grad():
        target = collapsed_target(family, fitted)
        sites, densities = guide_draws(
            partial(_call, code.functions[0], rows.take(slice(2))), list(target.space.free), n
        )
        found = weighed(target, {name: value.double() for name, value in sites.items()}, densities, rows)
        return found._replace(params=family.params_from(found.params))
