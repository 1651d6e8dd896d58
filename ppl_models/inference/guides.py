"""Guides over a story's global sites.

A guide that we hand out registers its parameters under a prefix of its own, so that any number of them can be trained
with stock ``SVI`` in one parameter store.
"""

import uuid
from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to

from ppl_models.components.base import Params


def new_prefix() -> str:
    return f"ppl_models.{uuid.uuid4().hex[:12]}"


class FreeSpace:
    """The story's global sites as one vector of unconstrained numbers."""

    def __init__(self, story: Callable, sites: Params) -> None:
        trace = pyro.poutine.trace(pyro.poutine.condition(story, sites)).get_trace(n=1)
        priors = {name: site["fn"] for name, site in trace.nodes.items() if name in sites}
        self.transforms = {name: biject_to(prior.support) for name, prior in priors.items()}
        self.event_dims = {name: prior.event_dim for name, prior in priors.items()}
        self.free = {name: self.transforms[name].inv(sites[name]) for name in priors}

    def pulled_in(self, share: float) -> Tensor:
        """The vector of the sites that were given, with any that lie on a boundary moved ``share`` of the way in."""
        pieces = []
        for name, transform in self.transforms.items():
            inside = transform(torch.zeros_like(self.free[name]))
            pieces.append(transform.inv(torch.lerp(transform(self.free[name]), inside, min(share, 0.5))).flatten())
        return torch.cat(pieces)

    def unpack(self, vector: Tensor) -> Params:
        pieces = vector.split([value.numel() for value in self.free.values()], -1)
        return {
            name: piece.reshape(vector.shape[:-1] + old.shape) for (name, old), piece in zip(self.free.items(), pieces)
        }

    def constrain(self, vector: Tensor) -> tuple[Params, Tensor]:
        """The sites' values, and the log determinant of the map, for ``vector`` of shape (..., size)."""
        sites, log_jacobian = {}, vector.new_zeros(vector.shape[:-1])
        for name, free in self.unpack(vector).items():
            sites[name] = self.transforms[name](free)
            terms = self.transforms[name].log_abs_det_jacobian(free, sites[name])
            log_jacobian = log_jacobian + terms.reshape(*vector.shape[:-1], -1).sum(-1)
        return sites, log_jacobian


class PointGuide:
    """All mass on one value of each site, so that SVI climbs to a posterior mode as EM does."""

    def __init__(self, space: FreeSpace, prefix: str) -> None:
        self.space, self.prefix = space, prefix

    def __call__(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Params:
        sites = {}
        for name, start in self.space.free.items():
            value = self.space.transforms[name](pyro.param(f"{self.prefix}.{name}", start.clone))
            sites[name] = pyro.sample(
                name, dist.Delta(value, event_dim=self.space.event_dims[name], validate_args=False)
            )
        return sites


class NormalGuide:
    """A Gaussian in the free space.

    Its parameters are measured in units of ``spread``, a first guess at the posterior's Cholesky factor, so that one
    learning rate suits them all. If ``spread`` is a vector, the coordinates are independent.
    """

    def __init__(self, space: FreeSpace, centre: Tensor, spread: Tensor, prefix: str) -> None:
        self.space, self.centre, self.spread, self.prefix = space, centre, spread, prefix

    def _param(self, name: str, like: Tensor) -> Tensor:
        return pyro.param(f"{self.prefix}.{name}", lambda: torch.zeros_like(like))

    def distribution(self) -> Any:
        shift, scale = self._param("shift", self.centre), self._param("log_scale", self.centre).exp()
        if self.spread.dim() == 1:
            return dist.Normal(self.centre + self.spread * shift, self.spread * scale, validate_args=False).to_event(1)
        # Dividing by the size keeps the many off-diagonal entries from adding up to a large change in one step.
        factor = torch.diag(scale) + self._param("mixing", self.spread).tril(-1) / len(scale) ** 0.5
        centre = self.centre + self.spread @ shift
        return dist.MultivariateNormal(centre, scale_tril=self.spread @ factor, validate_args=False)

    def __call__(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Params:
        vector = pyro.sample("free_sites", self.distribution(), infer={"is_auxiliary": True})
        sites, log_jacobian = self.space.constrain(vector)
        for name, value in sites.items():
            pyro.sample(name, dist.Delta(value, -log_jacobian, self.space.event_dims[name], validate_args=False))
            log_jacobian = torch.zeros_like(log_jacobian)
        return sites


class _Rename(Messenger):
    def __init__(self, owner: "Private") -> None:
        super().__init__()
        self.owner = owner

    def _pyro_param(self, msg: dict) -> None:
        if not msg["name"].startswith(self.owner.prefix):
            name, initial = f"{self.owner.prefix}.{msg['name']}", list(msg["args"][1:])
            if name in self.owner.values and not (initial and isinstance(initial[0], torch.nn.Parameter)):
                initial = [self.owner.values[name].clone]
            msg["name"], msg["args"] = name, (name, *initial)


class Private:
    """A user's Pyro callable, with its parameters moved under a prefix and started from ``values``."""

    def __init__(self, function: Callable, prefix: str) -> None:
        self.function, self.prefix = function, prefix
        self.values: Params = {}
        if isinstance(function, pyro.nn.PyroModule):  # it talks to the store directly, under its own name
            function._pyro_set_supermodule(prefix, function._pyro_context)

    def remember(self) -> None:
        """Keep the values in the current store as the starting values."""
        store = pyro.get_param_store()
        self.values = {name: value.detach().clone() for name, value in store.items() if name.startswith(self.prefix)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Rename(self):
            return self.function(*args, **kwargs)
