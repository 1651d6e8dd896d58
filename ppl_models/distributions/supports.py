"""Supports that carry the data's units.

Guides and samplers move in an unconstrained space. Mapping that space through the data's location and scale makes
them, Pyro's own included, indifferent to offsets and units.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to, transforms

from ppl_models.kernels import gaussian
from ppl_models.kernels.categorical import Layout

_SLACK = 1 - 1e-6  # a mode may lie on the floor, and must still have a finite image
_RIDGE = 1e-13


class Support(constraints.Constraint):
    """A set of parameter values, with a smooth one-to-one map onto it from vectors of real numbers."""

    event_dim = 1

    def constrain(self, free: Tensor) -> Tensor:
        raise NotImplementedError

    def release(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        raise NotImplementedError

    def project(self, value: Tensor) -> Tensor:
        """The nearest value that lies inside."""
        return value

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape)

    def value_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape)


class _Onto(transforms.Transform):
    bijective = True
    domain = constraints.real_vector

    def __init__(self, support: Support) -> None:
        super().__init__()
        self.codomain = self.support = support

    def _call(self, x: Tensor) -> Tensor:
        return self.support.constrain(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.support.release(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.support.log_jacobian(x, y)

    def forward_shape(self, shape: Any) -> Any:
        return torch.Size(self.support.value_shape(shape))

    def inverse_shape(self, shape: Any) -> Any:
        return torch.Size(self.support.free_shape(shape))


class Located(Support):
    """Any vector, measured from ``centre`` in units of ``scale``."""

    def __init__(self, centre: Tensor, scale: Tensor) -> None:
        self.centre, self.scale = centre, scale

    def check(self, value: Tensor) -> Tensor:
        return value.isfinite().all(-1)

    def constrain(self, free: Tensor) -> Tensor:
        return self.centre + self.scale * free

    def release(self, value: Tensor) -> Tensor:
        return (value - self.centre) / self.scale

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return self.scale.log().sum().expand(free.shape[:-1])


class Loadings(Support):
    """Matrices (D, Q) in units of ``scale``, taken as orthonormal directions times a square matrix of lengths.

    Densities are relative to the uniform measure on the directions and the ordinary one on the lengths. The ordinary
    measure on all the entries would favour long loadings by a factor that grows with every column.
    """

    event_dim = 2

    def __init__(self, scale: Tensor, n_factors: int) -> None:
        self.scale, self.n_factors = scale[:, None], n_factors

    def check(self, value: Tensor) -> Tensor:
        return value.isfinite().flatten(-2).all(-1)

    def constrain(self, free: Tensor) -> Tensor:
        return self.scale * free.unflatten(-1, (-1, self.n_factors))

    def release(self, value: Tensor) -> Tensor:
        return (value / self.scale).flatten(-2)

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        plain = value / self.scale
        lengths = torch.linalg.cholesky_ex(plain.mT @ plain).L
        return (self.n_factors - len(self.scale)) * gaussian.log_determinant(lengths)

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-2] * shape[-1])

    def value_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], len(self.scale), self.n_factors)


class Simplices(Support):
    """Probability vectors laid end to end. The free numbers are log odds against each vector's first entry."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.reference = layout.starts[layout.column]
        self.moving = (self.reference != torch.arange(len(self.reference)).to(self.reference)).nonzero()[:, 0]

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & ((self.layout.sums(value) - 1).abs() < 1e-6).all(-1)

    def constrain(self, free: Tensor) -> Tensor:
        logits = free.new_zeros(self.value_shape(free.shape)).index_copy(-1, self.moving, free)
        return self.layout.normalise((logits - self.layout.maxima(logits.detach())[..., self.layout.column]).exp())

    def release(self, value: Tensor) -> Tensor:
        logs = value.clamp(min=1e-200).log()
        return (logs - logs[..., self.reference])[..., self.moving]

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return value.log().sum(-1)

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], len(self.moving))

    def value_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], len(self.reference))


class SparseSimplices(Support):
    """Probability vectors along the last axis of ``allowed``, which are zero wherever that is false."""

    def __init__(self, allowed: Tensor) -> None:
        self.allowed, self.event_dim = allowed, allowed.dim()
        self.packed = Simplices(Layout(allowed.sum(-1).reshape(-1).tolist(), allowed.device))

    def unpack(self, entries: Tensor) -> Tensor:
        out = entries.new_zeros(*entries.shape[:-1], *self.allowed.shape)
        out[..., self.allowed] = entries
        return out

    def check(self, value: Tensor) -> Tensor:
        return self.packed.check(value[..., self.allowed]) & (value[..., ~self.allowed] == 0).all(-1)

    def constrain(self, free: Tensor) -> Tensor:
        return self.unpack(self.packed.constrain(free))

    def release(self, value: Tensor) -> Tensor:
        return self.packed.release(value[..., self.allowed])

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return self.packed.log_jacobian(free, value[..., self.allowed])

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: -self.event_dim], len(self.packed.moving))

    def value_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], *self.allowed.shape)


class Precisions(Support):
    """Positive precisions whose standard deviations are at least ``floor``."""

    def __init__(self, scale: Tensor, floor: Tensor) -> None:
        self.scale, self.floor, self.least = scale, floor, floor.square() * _SLACK

    def check(self, value: Tensor) -> Tensor:
        return ((value > 0) & (value * self.least <= 1)).all(-1)

    def project(self, value: Tensor) -> Tensor:
        return value.minimum(self.floor**-2)

    def constrain(self, free: Tensor) -> Tensor:
        return 1 / (self.least + (self.scale * free.exp()).square())

    def release(self, value: Tensor) -> Tensor:
        return 0.5 * (1 / value - self.least).log() - self.scale.log()

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return (math.log(2) + 2 * (value.log() + free + self.scale.log())).sum(-1)


class Variances(Precisions):
    """Variances whose standard deviations are at least ``floor``."""

    def check(self, value: Tensor) -> Tensor:
        return super().check(1 / value)

    def project(self, value: Tensor) -> Tensor:
        return 1 / super().project(1 / value)

    def constrain(self, free: Tensor) -> Tensor:
        return 1 / super().constrain(free)

    def release(self, value: Tensor) -> Tensor:
        return super().release(1 / value)

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        return super().log_jacobian(free, torch.ones_like(value))


class PrecisionMatrices(Support):
    """Precision matrices whose covariance exceeds ``diag(floor ** 2)``.

    The free numbers fill the Cholesky factor of the excess, in units of ``scale``, with the diagonal as logarithms.
    """

    event_dim = 2

    def __init__(self, scale: Tensor, floor: Tensor) -> None:
        self.floor, self.units = floor, scale[:, None] * scale
        self.least = torch.diag((floor / scale).square() * _SLACK)
        self.rows, self.columns = torch.tril_indices(len(scale), len(scale), device=scale.device)
        self.diagonal = (self.rows == self.columns).nonzero()[:, 0]

    @staticmethod
    def _inverse(matrices: Tensor) -> Tensor:
        inverse = gaussian.invert_lower(torch.linalg.cholesky_ex(matrices).L)
        return inverse.mT @ inverse

    def check(self, value: Tensor) -> Tensor:
        return torch.linalg.cholesky_ex(self._inverse(value * self.units) - self.least).info == 0

    def project(self, value: Tensor) -> Tensor:
        roots = gaussian.raise_to_floor(torch.linalg.cholesky(value), self.floor)
        return roots @ roots.mT

    def constrain(self, free: Tensor) -> Tensor:
        factor = free.new_zeros(self.value_shape(free.shape))
        factor[..., self.rows, self.columns] = free.index_copy(-1, self.diagonal, free[..., self.diagonal].exp())
        # A sampler's random start in many columns is singular to rounding. The ridge is too small to matter otherwise.
        excess = factor @ factor.mT
        ridge = torch.diag_embed(_RIDGE * excess.diagonal(dim1=-2, dim2=-1))
        return self._inverse(excess + ridge + self.least) / self.units

    def release(self, value: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(self._inverse(value * self.units) - self.least).L
        free = factor[..., self.rows, self.columns]
        return free.index_copy(-1, self.diagonal, free[..., self.diagonal].log())

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        d = len(self.floor)
        squaring = d * math.log(2) + free[..., self.diagonal] @ torch.arange(d + 1, 1, -1).to(free)
        inverting = 2 * (d + 1) * gaussian.log_determinant(torch.linalg.cholesky_ex(value * self.units).L)
        return squaring + inverting - 0.5 * (d + 1) * self.units.diagonal().log().sum()

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], len(self.rows))

    def value_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], *self.units.shape)


for _support in (Located, Loadings, Simplices, SparseSimplices, Precisions, Variances, PrecisionMatrices):
    biject_to.register(_support, _Onto)
    transform_to.register(_support, _Onto)
