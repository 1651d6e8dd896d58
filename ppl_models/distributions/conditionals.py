"""The distribution of a cell given those before it. Parameters run along the last axis; others are batches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_models.kernels.categorical import corruption
from ppl_models.kernels.cells import Dice
from ppl_models.kernels.mixing import pick


def choose(log_probs: Tensor, dice: Dice) -> Tensor:
    return pick(log_probs.exp(), dice.uniform(log_probs[..., 0]))


class States(NamedTuple):
    log_probs: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "States":
        """A lone logit is that of the second of two states."""
        return cls((torch.nn.functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits).log_softmax(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_probs.take_along_dim(value.long()[..., None], -1)[..., 0]

    def sample(self, dice: Dice) -> Tensor:
        return choose(self.log_probs, dice).double()

    def given_reading(self, value: Tensor, rate: float) -> tuple["States", Tensor]:
        """The clean cell given a corrupted reading of it, and the reading's log probability."""
        size = self.log_probs.shape[-1]
        same = value[..., None] == torch.arange(size, device=value.device)
        joint = self.log_probs + torch.where(same, *corruption(self.log_probs.new_tensor(rate), size)).log()
        return States(joint.log_softmax(-1)), joint.logsumexp(-1)

    def profile(self) -> Tensor:
        """What can be averaged over models."""
        return self.log_probs.exp()


class Bumps(NamedTuple):
    """A mixture of Gaussians."""

    log_weights: Tensor
    means: Tensor
    sd: Tensor

    def _joint(self, value: Tensor, sd: Tensor) -> Tensor:
        return (
            self.log_weights
            - ((value[..., None] - self.means) / sd).square() / 2
            - sd.log()
            - math.log(2 * math.pi) / 2
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self._joint(value, self.sd).logsumexp(-1)

    def sample(self, dice: Dice) -> Tensor:
        chosen = choose(self.log_weights, dice)[..., None]
        mean, sd = (part.take_along_dim(chosen, -1)[..., 0] for part in (self.means, self.sd))
        return mean + sd * dice.normal(mean)

    def given_reading(self, value: Tensor, noise: float) -> tuple["Bumps", Tensor]:
        spread = (self.sd.square() + noise**2).sqrt()
        joint, means = self._joint(value, spread), self.means.lerp(value[..., None], (self.sd / spread).square())
        return Bumps(joint.log_softmax(-1), means, self.sd * noise / spread), joint.logsumexp(-1)

    def profile(self) -> Tensor:
        return (self.log_weights.exp() * self.means).sum(-1, keepdim=True)
