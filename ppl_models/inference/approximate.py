"""A Gaussian approximation to the posterior, fitted by SVI."""

import numpy as np
import pyro
import torch
from pyro.infer import TraceEnum_ELBO
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.family import Family, Settings
from ppl_models.inference.guides import FreeSpace, NormalGuide, new_prefix
from ppl_models.inference.runtime import isolated
from ppl_models.inference.svi import ScaleRows, minibatches, train
from ppl_models.kernels.rows import Rows

_MOST_CORRELATED = 400  # parameters; beyond that, the guide treats them as independent
_STEPS, _RATE, _BATCH = 600, 0.05, 4096
_PROBES = 16


def _first_guess(family: Family, space: FreeSpace, rows: Rows, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A centre and a spread, from the curvature of the log posterior at the mode."""
    x, y = next(minibatches(rows, _BATCH, rng))
    elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    # A mode on the edge of its support lies far out in the free space, where the posterior has no mass.
    centre = space.pulled_in(1 / rows.total).requires_grad_()
    with torch.enable_grad():
        sites, log_jacobian = space.constrain(centre)
        story = ScaleRows(rows.total / len(x))(pyro.poutine.condition(family.story, sites))
        loss = elbo.differentiable_loss(story, lambda x, y: None, x, y) - log_jacobian
        (slope,) = torch.autograd.grad(loss, centre, create_graph=True)

    def curvature_along(directions: Tensor) -> Tensor:
        return torch.stack([torch.autograd.grad(slope, centre, way, retain_graph=True)[0] for way in directions])

    if len(centre) > _MOST_CORRELATED:
        probes = torch.from_numpy(rng.choice([-1.0, 1.0], (_PROBES, len(centre)))).to(centre)
        return centre.detach(), (probes * curvature_along(probes)).mean(0).abs().clamp(min=1).rsqrt()
    curvatures, axes = torch.linalg.eigh(curvature_along(torch.eye(len(centre)).to(centre)))
    return centre.detach(), torch.linalg.cholesky((axes / curvatures.abs().clamp(min=1)) @ axes.T)


def normal_draws(
    family: Family, mode: Params, rows: Rows, n: int, settings: Settings, rng: np.random.Generator
) -> Params:
    """``n`` independent draws of the parameters, from a Gaussian guide around ``mode``."""
    with isolated(rng, rows.x.device):
        space = FreeSpace(family.story, family.sites(mode))
        guide = NormalGuide(space, *_first_guess(family, space, rows, rng), new_prefix())
        train(family.story, guide, rows, settings._replace(max_iter=_STEPS, tol=0, batch_size=_BATCH), rng, _RATE)
        with torch.no_grad():
            return family.params_from(space.constrain(guide.distribution().sample((n,)))[0])
