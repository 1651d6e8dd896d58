"""Independent cells, each binary or Gaussian, in natural parameters; and sums over weighted sets of them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_models.kernels.compiled.uniforms import fill_uniform


class Dice(NamedTuple):
    """Random numbers. If they are ``shared``, every index of the first axis gets the same ones."""

    rng: np.random.Generator
    shared: bool = False

    def uniform(self, like: Tensor) -> Tensor:
        single = like.dtype == torch.float32
        out = torch.empty(like.shape[self.shared :], dtype=torch.float32 if single else torch.float64)
        fill_uniform(out.numpy().reshape(-1), int(self.rng.integers(2**62)), 24 if single else 53)
        return out.to(like.device)

    def normal(self, like: Tensor) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(like.shape[self.shared :])).to(like)

    def coins(self, logits: Tensor) -> Tensor:
        return logits.sigmoid().gt_(self.uniform(logits))


def log_one_plus_exp(values: Tensor) -> Tensor:
    return softplus(values, threshold=35)


class Cells(NamedTuple):
    """log p(u) = linear * u - precision * u^2 / 2, up to a constant, for each cell along the last axis."""

    linear: Tensor
    precision: Tensor  # zero for a binary cell
    real: Tensor | None  # (D,): which cells are Gaussian; None if none is

    def times(self, other: "Cells | None", power: float = 1.0) -> "Cells":
        if other is None:
            return self
        return Cells(self.linear + power * other.linear, self.precision + power * other.precision, self.real)

    def to_the(self, power: float) -> "Cells":
        return Cells(power * self.linear, power * self.precision, self.real)

    def log_kernel(self, u: Tensor) -> Tensor:
        return (u * (self.linear if self.real is None else self.linear - self.precision * u / 2)).sum(-1)

    def log_normalisers(self) -> Tensor:
        if self.real is None:
            return log_one_plus_exp(self.linear)
        precision = self.precision.where(self.real, 1.0)
        gaussian = (self.linear.square() / precision - (precision / (2 * math.pi)).log()) / 2
        return gaussian.where(self.real, log_one_plus_exp(self.linear))

    def mean(self) -> Tensor:
        heads = self.linear.sigmoid()
        return heads if self.real is None else (self.linear / self.precision).where(self.real, heads)

    def draw(self, dice: Dice) -> Tensor:
        coins = dice.coins(self.linear)
        if self.real is None:
            return coins
        return ((self.linear + dice.normal(self.linear) * self.precision.sqrt()) / self.precision).where(
            self.real, coins
        )


def binary_states(bits: int, numbers: range, like: Tensor) -> Tensor:
    """The numbers' binary digits, shape (len(numbers), bits)."""
    places = torch.arange(bits, device=like.device)
    return (torch.arange(numbers.start, numbers.stop, device=like.device)[:, None] >> places & 1).to(like.dtype)


class Block(NamedTuple):
    """K ways to complete each of N rows. Those that several blocks list add up to all the ways."""

    log_weights: Tensor  # (N, K)
    ways: Tensor | Cells  # (N, K, D), or (K, D) if the rows share them


def log_total(blocks: Iterable[Block]) -> Tensor:
    return torch.stack([block.log_weights.logsumexp(1) for block in blocks]).logsumexp(0)


def _running(blocks: Iterable[Block]) -> Iterable[tuple[Block, Tensor]]:
    """Each block, with its share of the weight so far, shape (N, 1, 1)."""
    total = None
    for block in blocks:
        mass = block.log_weights.logsumexp(1)
        total = mass if total is None else total.logaddexp(mass)
        yield block, (mass - total).exp().nan_to_num()[:, None, None]


def average(blocks: Iterable[Block]) -> Tensor:
    """The weighted mean of the ways, shape (N, D); NaN for a row that has none."""
    mean = torch.tensor(math.nan)
    for (log_weights, ways), share in _running(blocks):
        own = log_weights.softmax(1)[:, None] @ (ways.mean() if isinstance(ways, Cells) else ways)
        mean = (share * own + (1 - share) * mean.nan_to_num()).where(share > 0, mean)
    return mean[:, 0]


def pick(blocks: Iterable[Block], copies: int, dice: Dice) -> Tensor:
    """Draws from the ways, shape (N, copies, D); NaN for a row that has none."""
    drawn = torch.tensor(math.nan)
    for (log_weights, ways), share in _running(blocks):
        shape, running = log_weights.new_empty(len(share), copies), log_weights.softmax(1).nan_to_num().cumsum(1)
        picks = torch.searchsorted(running, dice.uniform(shape) * running[:, -1:], right=True)
        index = torch.arange(len(share), device=share.device)[:, None], picks.clamp(max=running.shape[1] - 1)
        if isinstance(ways, Cells):
            linear, precision = (part.expand(*running.shape, -1)[index] for part in ways[:2])
            own = Cells(linear, precision, ways.real).draw(dice)
        else:
            own = ways[index]
        drawn = own.where(dice.uniform(shape)[..., None] < share, drawn)
    return drawn


class Question(NamedTuple):
    """Rows, each with an axis of length one for its ways or chains."""

    u: Tensor  # (N, 1, D), with zero in the free cells
    free: Tensor  # (N, 1, D)
    field: Cells | None = None

    def take(self, index: Tensor | slice) -> "Question":
        field = self.field and Cells(self.field.linear[index], self.field.precision[index], self.field.real)
        return Question(self.u[index], self.free[index], field)
