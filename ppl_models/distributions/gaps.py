"""Any distribution, with some cells of its value left unobserved."""

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Independent, LowRankMultivariateNormal, MultivariateNormal


def unwrap(fn: Any) -> Any:
    """The distribution inside any ``to_event``."""
    while isinstance(fn, Independent):
        fn = fn.base_dist
    return fn


class Unobserved(TorchDistribution):
    """``whole``, with the cells where ``gaps`` is true summed or integrated out.

    Those cells of a value must hold something valid, which is then ignored.
    """

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, whole: Any, gaps: Tensor, name: str) -> None:
        self.whole, self.base, self.gaps = whole, unwrap(whole), gaps
        self.is_normal = isinstance(self.base, MultivariateNormal | LowRankMultivariateNormal)
        draws = gaps.reshape(*gaps.shape[: gaps.dim() - len(self.base.event_shape)], -1)
        self.empty = draws.all(-1)
        if not self.is_normal and (draws.any(-1) & ~self.empty).any():
            raise ValueError(
                f"Site {name!r} is a {type(self.base).__name__} with only some of its cells missing, which has no "
                "closed-form marginal. Leave all or none of a draw's cells missing, or drop those rows."
            )
        super().__init__(whole.batch_shape, whole.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.whole.support

    def _seen_factor(self) -> Tensor:
        """The Cholesky factor of the observed cells' covariance, padded with the identity."""
        seen = (~self.gaps).to(self.base.loc)
        return torch.linalg.cholesky(
            self.base.covariance_matrix * seen[..., None] * seen[..., None, :] + torch.diag_embed(1 - seen)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        if self.is_normal:
            padded = MultivariateNormal(
                self.base.loc.where(~self.gaps, value), scale_tril=self._seen_factor(), validate_args=False
            )
            terms = padded.log_prob(value) + self.gaps.sum(-1).to(value) * (math.log(2 * math.pi) / 2)
        else:
            terms = self.base.log_prob(value).masked_fill(self.empty, 0.0)
        extra = len(self.event_shape) - len(self.base.event_shape)
        return terms.sum(tuple(range(-extra, 0))) if extra else terms

    def conditioned(self, guess: Tensor, value: Tensor) -> Tensor:
        """Turn the mean of ``whole``, or a draw from it, into the same given the observed cells of ``value``."""
        if self.is_normal:
            residual = (value - guess).masked_fill(self.gaps, 0.0)[..., None]
            guess = guess + (self.base.covariance_matrix @ torch.cholesky_solve(residual, self._seen_factor()))[..., 0]
        return guess.where(self.gaps, value.to(guess.dtype))
