"""A Gaussian approximation to a posterior, fitted by SVI."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.family import Draws, Settings, select
from ppl_models.inference.guides import NormalGuide, normal
from ppl_models.inference.pareto import pareto_k
from ppl_models.inference.space import Target
from ppl_models.inference.trainer import minibatches, train
from ppl_models.kernels.rows import Rows

_RATE = 0.05
_WEIGHED = 1000  # draws behind the Pareto k


class Approximation(NamedTuple):
    centre: Tensor
    spread: Tensor
    history: np.ndarray
    converged: bool


def fit_normal(
    target: Target,
    centre: Tensor,
    spread: Tensor,
    rows: Rows,
    size: int,
    settings: Settings,
    rng: np.random.Generator,
    rate: Callable[[str, Tensor], float] = lambda *_: 0.0,
) -> Approximation:
    """Train a Gaussian guide from this first guess, on batches of ``size`` rows. Call it within ``isolated``.

    ``rate`` gives the learning rates of any parameters that the model has.
    """
    guide = NormalGuide(target.space, centre, spread)

    def loss(batch: Rows) -> Tensor:
        moments = guide.moments()
        vector = normal(*moments).rsample()
        # With the guide's own density held fixed, the gradient's noise vanishes as the guide becomes exact.
        return normal(*(moment.detach() for moment in moments)).log_prob(vector) - target.log_density(vector, batch)

    def rates(name: str, leaf: Tensor) -> float:
        return _RATE if name.startswith(guide.prefix) else rate(name, leaf)

    history, converged = train(loss, minibatches(rows, size, rng), rows.amount, settings, rates)
    centre, spread = guide.moments()
    return Approximation(centre.detach(), spread.detach(), history, converged)


def normal_draws(target: Target, centre: Tensor, spread: Tensor, rows: Rows, n: int) -> Draws:
    """Independent draws of the sites, as one chain."""
    with torch.no_grad():
        guide = normal(centre, spread)
        vectors = guide.sample((n,))
        sites, log_jacobian = target.space.constrain(vectors)
    return weighed(target, sites, guide.log_prob(vectors) - log_jacobian, rows)


def weighed(target: Target, sites: Params, log_guide: Tensor, rows: Rows) -> Draws:
    """A guide's draws as one chain, with the Pareto k of their importance weights."""
    with torch.no_grad():
        joint = [sum(map(float, target.terms(select(sites, i), rows))) for i in range(min(len(log_guide), _WEIGHED))]
    k = pareto_k(np.array(joint) - log_guide[: len(joint)].cpu().numpy())
    return Draws(select(sites, None), {"log_guide": log_guide[None]}, {"inference_method": "svi", "pareto_k": k})
