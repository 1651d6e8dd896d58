"""Distributions over parameters."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.distributions.supports import Simplices, Support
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
