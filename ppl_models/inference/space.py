"""A posterior as a function of one vector of unconstrained numbers, which gradient methods can work on."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import biject_to

from ppl_models.components.base import Params
from ppl_models.inference.family import StoryFamily
from ppl_models.kernels.rows import Rows

MOST_CORRELATED = 400  # beyond this many numbers, a Gaussian approximation treats them as independent
_PROBES = 16


class FreeSpace:
    """A map from one vector to the values of some sites."""

    def __init__(self, supports: Mapping[str, Any], values: Params) -> None:
        self.transforms = {name: biject_to(support) for name, support in supports.items()}
        self.free = {name: transform.inv(values[name]).detach() for name, transform in self.transforms.items()}
        self.size = sum(value.numel() for value in self.free.values())

    def release(self, values: Params, inwards: float = 0.0) -> Tensor:
        """The vector for ``values``, which are first moved ``inwards`` of the way to the middle of their supports."""
        pieces = []
        for name, transform in self.transforms.items():
            value = (
                values[name].lerp(transform(torch.zeros_like(self.free[name])), inwards) if inwards else values[name]
            )
            pieces.append(transform.inv(value).flatten().double())
        return torch.cat(pieces) if pieces else torch.zeros(0, dtype=torch.float64)

    def constrain(self, vector: Tensor) -> tuple[Params, Tensor]:
        """The sites' values, and the log determinant of the map, for ``vector`` of shape (..., size)."""
        batch, sites, log_jacobian = vector.shape[:-1], {}, vector.new_zeros(vector.shape[:-1])
        for (name, like), piece in zip(
            self.free.items(), vector.split([v.numel() for v in self.free.values()] or 1, -1)
        ):
            free = piece.reshape(batch + like.shape).to(like.dtype)
            sites[name] = self.transforms[name](free)
            terms = self.transforms[name].log_abs_det_jacobian(free, sites[name])
            log_jacobian = log_jacobian + terms.reshape(*batch, -1).sum(-1)
        return sites, log_jacobian


class Target(NamedTuple):
    """``terms(sites, rows)`` yields pieces that add up to the log joint, so that gradients can be taken piecewise."""

    space: FreeSpace
    terms: Callable[[Params, Rows], Iterator[Tensor]]

    def log_density(self, vector: Tensor, rows: Rows, jacobian: bool = True) -> Tensor:
        """The log posterior of ``vector``, up to a constant. Without the Jacobian, its mode is that of the sites."""
        sites, log_jacobian = self.space.constrain(vector)
        return sum(self.terms(sites, rows), log_jacobian * jacobian)

    def value_and_slopes(
        self, vector: Tensor, rows: Rows, others: tuple = (), jacobian: bool = True
    ) -> tuple[float, list[Tensor]]:
        """``log_density`` and its gradient in ``vector`` and ``others``, in memory that does not grow with the rows."""
        with torch.enable_grad():
            leaves = (vector.detach().requires_grad_(), *others)
            sites, log_jacobian = self.space.constrain(leaves[0])
            value, slopes, pending = 0.0, [torch.zeros_like(leaf) for leaf in leaves], log_jacobian * jacobian
            for term in self.terms(sites, rows):
                term, pending = term + pending, torch.zeros_like(log_jacobian)
                value += float(term.detach())
                for total, slope in zip(
                    slopes, torch.autograd.grad(term, leaves, retain_graph=True, allow_unused=True)
                ):
                    total += 0 if slope is None else slope
        return value, slopes

    def spread(self, centre: Tensor, rows: Rows, rng: np.random.Generator) -> Tensor:
        """A guess at the posterior's Cholesky factor from the curvature at ``centre``; its diagonal, if it is large."""
        with torch.enable_grad():
            point = centre.detach().requires_grad_()
            (slope,) = torch.autograd.grad(-self.log_density(point, rows), point, create_graph=True)

        def curvature_along(ways: Tensor) -> Tensor:
            return torch.stack(
                [torch.autograd.grad(slope, point, way, retain_graph=True)[0] for way in ways]
            ).nan_to_num()

        if len(centre) > MOST_CORRELATED:
            probes = torch.from_numpy(rng.choice([-1.0, 1.0], (_PROBES, len(centre)))).to(centre)
            return (probes * curvature_along(probes)).mean(0).abs().clamp(min=1).rsqrt()
        hessian = curvature_along(torch.eye(len(centre)).to(centre))
        units = hessian.diagonal().abs().clamp(min=1e-8).rsqrt()
        curvatures, axes = torch.linalg.eigh(hessian * units * units[:, None])
        return units[:, None] * torch.linalg.cholesky((axes / curvatures.abs().clamp(min=1e-8)) @ axes.T)


def site_priors(story: Callable, sites: Params) -> dict[str, Any]:
    """The distribution at each of a story's global sites."""
    trace = pyro.poutine.trace(pyro.poutine.condition(story, sites)).get_trace(n=1)
    return {name: site["fn"] for name, site in trace.nodes.items() if name in sites}


def collapsed_target(family: StoryFamily, pivot: Params) -> Target:
    """A family's posterior, with the hidden states summed out."""

    def terms(sites: Params, rows: Rows) -> Iterator[Tensor]:
        params = family.params_from(sites)
        prior = family.log_prior(params) + rows.total * family.anchor(params, pivot)
        for part in family.chunks(rows.n):
            yield family.log_likelihood(params, rows.take(part)) + prior
            prior = 0.0

    sites = family.sites(pivot)
    return Target(
        FreeSpace({name: prior.support for name, prior in site_priors(family.story, sites).items()}, sites), terms
    )
