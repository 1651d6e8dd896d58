"""Posterior draws for a conjugate family, by whichever sampler, with the labels aligned."""

from typing import NamedTuple

import numpy as np
import pyro

from ppl_models.components.base import Params
from ppl_models.inference import em
from ppl_models.inference.approximate import fit_normal, normal_draws
from ppl_models.inference.family import ConjugateFamily, Draws, Settings, StoryFamily, select, stack
from ppl_models.inference.gibbs import GibbsUnsuited, gibbs
from ppl_models.inference.nuts import nuts
from ppl_models.inference.runtime import isolated
from ppl_models.inference.space import collapsed_target
from ppl_models.inference.trainer import batch_size
from ppl_models.kernels.rows import Rows

SVI_STEPS, SVI_BATCH = 600, 4096


class Request(NamedTuple):
    method: str | None
    chains: int
    draws: int
    target_accept: float
    progress: bool

    @property
    def refinement(self) -> Settings:
        """Settings for the SVI that improves a Gaussian first guess."""
        return Settings(1, SVI_STEPS, 0, SVI_BATCH, self.progress)


def by_gradients(family: StoryFamily, modes: Params, rows: Rows, request: Request, rng: np.random.Generator) -> Draws:
    """NUTS or SVI, with a chain from around each of ``modes``."""
    with isolated(rng, rows.x.device), pyro.validation_enabled(False):
        target = collapsed_target(family, select(modes, 0))
        # A mode on the edge of its support lies far out in the free space, where the posterior has no mass.
        inwards = min(0.5, 1 / rows.amount)
        centres = [target.space.release(family.sites(select(modes, i)), inwards) for i in range(request.chains)]
        spread = target.spread(centres[0], rows.sample(SVI_BATCH, rng), rng)
        if request.method == "svi":
            centre, spread, *_ = fit_normal(
                target, centres[0], spread, rows, batch_size(rows, SVI_BATCH), request.refinement, rng
            )
            found = normal_draws(target, centre, spread, rows, request.chains * request.draws)
        else:
            found = nuts(
                target,
                rows,
                [(centre, spread) for centre in centres],
                request.draws,
                request.target_accept,
                request.progress,
            )
        return Draws(family.params_from(found.params), found.stats, {"inference_method": "nuts", **found.attrs})


def sample_posterior(
    family: ConjugateFamily, fitted: Params, rows: Rows, request: Request, rng: np.random.Generator
) -> Draws:
    """Chains take turns among the modes that rival the best one, so that R-hat shows when there are several."""
    rivals = em.rival_modes(family, fitted, rows, request.progress, rng)
    pivot = select(family.align(stack(rivals[:1]), fitted, rows), 0)
    modes = family.align(stack([rivals[chain % len(rivals)] for chain in range(request.chains)]), pivot, rows)

    def align(draws: Params) -> Params:
        shape = next(iter(draws.values())).shape[:2]
        aligned = family.align({name: value.flatten(0, 1) for name, value in draws.items()}, pivot, rows)
        return {name: value.unflatten(0, shape) for name, value in aligned.items()}

    if request.method in (None, "gibbs"):
        try:
            found = gibbs(family, modes, rows, request.draws, request.progress, align, rng)
            return found._replace(attrs={"inference_method": "gibbs", **found.attrs})
        except GibbsUnsuited:
            if request.method:
                raise
    found = by_gradients(family, modes, rows, request, rng)
    return found._replace(params=align(found.params))
