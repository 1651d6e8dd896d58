"""The guides that we build.

One that we hand out registers its parameters under a prefix of its own, so that any number of them can be trained with
stock ``SVI`` in one parameter store.
"""

import uuid
from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.space import FreeSpace, site_priors

Emit = Callable[[str, Tensor, Tensor], Tensor]  # makes a site from its name, value and log density


def new_prefix() -> str:
    return f"ppl_models.{uuid.uuid4().hex[:12]}"


def emit_global(name: str, value: Tensor, log_density: Tensor) -> Tensor:
    """A site that lies in no plate."""
    return pyro.sample(name, dist.Delta(value, log_density, value.dim(), validate_args=False))


class PointGuide:
    """All mass on one value of each site, so that SVI climbs to a posterior mode as EM does."""

    def __init__(self, space: FreeSpace, prefix: str, emit: Emit = emit_global) -> None:
        self.space, self.prefix, self.emit = space, prefix, emit

    @classmethod
    def at(cls, story: Callable, sites: Params, prefix: str) -> "PointGuide":
        return cls(FreeSpace({name: prior.support for name, prior in site_priors(story, sites).items()}, sites), prefix)

    def __call__(self, *args: Any, **kwargs: Any) -> Params:
        sites = {}
        for name, start in self.space.free.items():
            value = self.space.transforms[name](pyro.param(f"{self.prefix}.{name}", start.clone))
            sites[name] = self.emit(name, value, value.new_zeros(()))
        return sites


def completed(guide: Callable, local: Callable | None) -> Callable:
    """``guide``, followed by a family's guide for each row's ``z`` unless it has that site itself."""
    if local is None:
        return guide

    def both(*args: Any, **kwargs: Any) -> Any:
        with pyro.poutine.trace() as seen:
            sites = guide(*args, **kwargs)
        if "z" not in seen.trace:
            local(*args, **kwargs)
        return sites

    return both


class NormalGuide:
    """A Gaussian in the free space.

    Its parameters are measured from ``centre`` in units of ``spread``, a guess at the posterior's Cholesky factor, so
    that one learning rate suits them all. If ``spread`` is a vector, the coordinates are independent.
    """

    def __init__(self, space: FreeSpace, centre: Tensor, spread: Tensor, emit: Emit = emit_global) -> None:
        self.space, self.centre, self.spread, self.emit, self.prefix = space, centre, spread, emit, new_prefix()

    def _param(self, name: str, like: Tensor) -> Tensor:
        return pyro.param(f"{self.prefix}.{name}", lambda: torch.zeros_like(like))

    def moments(self) -> tuple[Tensor, Tensor]:
        """The current centre and spread."""
        shift, scale = self._param("shift", self.centre), self._param("log_scale", self.centre).exp()
        if self.spread.dim() == 1:
            return self.centre + self.spread * shift, self.spread * scale
        # Dividing by the size keeps the many off-diagonal entries from adding up to a large change in one step.
        factor = torch.diag(scale) + self._param("mixing", self.spread).tril(-1) / len(scale) ** 0.5
        return self.centre + self.spread @ shift, self.spread @ factor

    def __call__(self, *args: Any, **kwargs: Any) -> Params:
        vector = pyro.sample("free_sites", normal(*self.moments()), infer={"is_auxiliary": True})
        sites, log_jacobian = self.space.constrain(vector)
        return {name: self.emit(name, value, -log_jacobian / len(sites)) for name, value in sites.items()}


def normal(centre: Tensor, spread: Tensor) -> Any:
    if spread.dim() == 1:
        return dist.Normal(centre, spread, validate_args=False).to_event(1)
    return dist.MultivariateNormal(centre, scale_tril=spread, validate_args=False)
