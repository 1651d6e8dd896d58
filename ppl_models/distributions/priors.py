"""Distributions over parameters."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.distributions.supports import Loadings, Simplices, SparseSimplices, Support
from ppl_models.kernels import gaussian, noise
from ppl_models.kernels.categorical import Layout


class Within(TorchDistribution):
    """The distribution that ``build()`` returns, confined to ``support``.

    ``log_prob`` is that of the unconfined distribution, so it is off by a constant where the support cuts something
    away, and a draw from that part is moved to the boundary. Nothing is built for a site whose value is given.
    """

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, build: Callable[[], Any], shape: tuple[int, ...], support: Support) -> None:
        self._build, self._support = build, support
        split = len(shape) - support.event_dim
        super().__init__(torch.Size(shape[:split]), torch.Size(shape[split:]), validate_args=False)

    @cached_property
    def base(self) -> Any:
        return self._build()

    @property
    def support(self) -> Support:
        return self._support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._support.project(self.base.expand(self.batch_shape).sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value)


class Wishart(TorchDistribution):
    """The Wishart distribution whose scale matrix is the inverse of ``factor @ factor.mT``.

    Torch's own reports valid draws as singular and redraws them.
    """

    arg_constraints: ClassVar[dict] = {}
    support = constraints.positive_definite

    def __init__(self, degrees_of_freedom: Tensor, factor: Tensor) -> None:
        self.degrees_of_freedom, self.factor = degrees_of_freedom, factor
        super().__init__(factor.shape[:-2], factor.shape[-2:], validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape, rng = self.shape(sample_shape), noise.generator_from_torch()
        inverse = gaussian.invert_lower(self.factor).mT
        roots = inverse @ noise.bartlett(self.degrees_of_freedom.expand(shape[:-2]), shape[-1], rng)
        return roots @ roots.mT

    def log_prob(self, value: Tensor) -> Tensor:
        df, d = self.degrees_of_freedom, self.event_shape[0]
        normaliser = df * (gaussian.log_determinant(self.factor) - d * math.log(2) / 2) - torch.mvlgamma(df / 2, d)
        volume = (df - d - 1) * gaussian.log_determinant(torch.linalg.cholesky_ex(value).L)
        return normaliser + volume - 0.5 * (self.factor @ self.factor.mT * value).sum((-1, -2))


class Plateau(TorchDistribution):
    """A variance that is about evenly likely between ``low`` and a much larger ``high``.

    ``log_prob`` is right up to a constant. An inverse gamma would pile its mass just above ``low``.
    """

    arg_constraints: ClassVar[dict] = {}
    support = constraints.positive

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high = low, high
        super().__init__(low.shape, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        out = self.low.new_zeros(self.shape(sample_shape))
        while not out.all():
            tries = self.high * (1 / torch.rand_like(out) - 1)
            out = tries.where((out == 0) & (torch.rand_like(out).log() < -0.5 * self.low / tries), out)
        return out

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self.low / value - 2 * (value / self.high).log1p() - self.high.log()

    def mode_given(self, scatter: Tensor, cells: Tensor) -> Tensor:
        """The posterior mode after ``cells`` Gaussian deviations whose squares sum to ``scatter``."""
        ratio = (scatter + self.low) / self.high
        middle = cells - ratio
        root = (middle.square() + 4 * (cells + 4) * ratio).sqrt()
        return self.high * torch.where(middle > 0, 2 * ratio / (root + middle), (root - middle) / (2 * cells + 8))

    def extra_scatter(self, variances: Tensor, rng: np.random.Generator) -> Tensor:
        """A draw of the auxiliary scatter given which this prior is an inverse gamma of shape one."""
        return self.low + 2 * noise.gamma(torch.full_like(variances, 2.0), rng) / (1 / variances + 1 / self.high)


class AnyDirection(TorchDistribution):
    """Loadings that are uniform orthonormal directions times a square matrix of Normal(0, 1 / precision) lengths."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, support: Loadings, precision: Tensor, n_states: int) -> None:
        self._support, self.precision = support, precision
        shape = torch.Size([len(support.scale), support.n_factors])
        super().__init__(torch.Size([n_states]), shape, validate_args=False)

    @property
    def support(self) -> Loadings:
        return self._support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape, rng = self.shape(sample_shape), noise.generator_from_torch()
        directions = torch.linalg.qr(noise.normal(shape, self.precision, rng)).Q
        lengths = noise.normal((*shape[:-2], shape[-1], shape[-1]), self.precision, rng) / self.precision.sqrt()
        return self._support.scale * (directions @ lengths)

    def log_prob(self, value: Tensor) -> Tensor:
        normaliser = self.event_shape[1] ** 2 * (self.precision / (2 * math.pi)).log()
        return 0.5 * (normaliser - self.precision * (value / self._support.scale).square().sum((-1, -2)))


class Dirichlets(TorchDistribution):
    """Independent Dirichlet distributions of different sizes, laid end to end along the last axis."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, concentration: Tensor, layout: Layout) -> None:
        self.concentration, self.layout = concentration, layout
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args=False)

    @cached_property
    def support(self) -> Support:
        return Simplices(self.layout)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        concentration = self.concentration.expand(self.shape(sample_shape))
        return self.layout.normalise(noise.gamma(concentration, noise.generator_from_torch()))

    def log_prob(self, value: Tensor) -> Tensor:
        normaliser = self.layout.sums(self.concentration).lgamma().sum(-1) - self.concentration.lgamma().sum(-1)
        return torch.xlogy(self.concentration - 1, value).sum(-1) + normaliser


class SparseDirichlet(TorchDistribution):
    """A Dirichlet distribution along the last axis, over only the entries that ``support`` allows."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, concentration: Tensor, support: SparseSimplices) -> None:
        self._support, self.packed = support, Dirichlets(concentration[support.allowed], support.packed.layout)
        super().__init__(torch.Size(), concentration.shape, validate_args=False)

    @property
    def support(self) -> SparseSimplices:
        return self._support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._support.unpack(self.packed.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.packed.log_prob(value[..., self._support.allowed])
