"""Reading a network's outputs as the parameters of a row's columns, which are then independent.

The outputs are the binary columns' logits, the categorical ones' logits, the counts' log rates, the real columns' means
and, if they depend on the row, their log scales. Real columns are in standard units throughout.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ppl_models.components.base import Params, require
from ppl_models.io.columns import Column
from ppl_models.kernels.categorical import corruption
from ppl_models.kernels.cells import log_one_plus_exp

VARIANCES = ("row", "column", "shared")
_KINDS = ("binary", "categorical", "count", "real")
_LINEAR = 6.0  # standard deviations, beyond which an input is compressed
_LARGEST_LOG = 30.0


class Seen(NamedTuple):
    """Rows in the order of ``_KINDS``, with zero in the gaps. They broadcast against the outputs."""

    cells: Tensor
    mask: Tensor | None  # one where a cell is observed; None if all are
    noise: Tensor | None = None  # (D,): a corruption rate, or a standard deviation in standard units

    def take(self, index: Tensor | slice | tuple) -> "Seen":
        return Seen(self.cells[index], None if self.mask is None else self.mask[index], self.noise)


class Heads(nn.Module):
    """The real columns' ``variance`` is a fixed number, or one of ``VARIANCES`` and learned."""

    def __init__(self, columns: Sequence[Column], prior: Params, variance: str | float) -> None:
        super().__init__()
        require((prior["scale"] > 0) & (prior["min_sd"] >= 0), "prior['scale'] must be positive, and min_sd from 0.")
        order = sorted(range(len(columns)), key=lambda j: _KINDS.index(columns[j].kind))
        self.counts = [sum(column.kind == kind for column in columns) for kind in _KINDS]
        self.is_sorted, self.variance, device = order == list(range(len(columns))), variance, prior["mean"].device
        self.order, self.sizes = (
            torch.tensor(order, device=device),
            [len(c.categories) for c in columns if c.kind == "categorical"],
        )
        coins, _, counts, reals = self.counts
        self.widths = [coins, sum(self.sizes), counts, reals, reals * (variance == "row")]
        self.width = sum(self.widths)
        # The data's location stays in float64, whatever the network computes in.
        self.mean, scale, least = (prior[name][self.order] for name in ("mean", "scale", "min_sd"))
        is_real = torch.arange(len(columns), device=device) >= len(columns) - reals
        if reals and variance not in VARIANCES[:2]:
            scale, least = scale[is_real].square().mean().sqrt(), least[is_real].min()
        self.shift, self.unit = self.mean * is_real, torch.where(is_real, scale, 1.0)
        self.register_buffer("floor", (least / self.unit)[is_real].float(), persistent=False)
        if reals and variance in VARIANCES[1:]:
            self.log_sd = nn.Parameter(torch.full((reals if variance == "column" else 1,), -0.5))
        # Each categorical column's outputs, padded to one length with an entry past their end.
        sizes, states = (
            torch.tensor(self.sizes, dtype=torch.long, device=device),
            torch.arange(max(self.sizes, default=0), device=device),
        )
        self.exists = states < sizes[:, None]
        self.existing = self.exists.flatten().nonzero()[:, 0]  # a mask would make a GPU wait at every step
        self.entries = ((sizes.cumsum(0) - sizes)[:, None] + states).where(self.exists, sum(self.sizes))

    def resting(self) -> Tensor:
        """Outputs that give each column about its overall distribution."""
        coins, _, counts, _ = self.mean.split(self.counts)
        return torch.cat(
            [coins.logit(), coins.new_zeros(self.widths[1]), counts.log(), coins.new_zeros(sum(self.widths[3:]))]
        )

    def read(self, x: Tensor, dtype: torch.dtype, noise: Tensor | None = None) -> Seen:
        u = x if self.is_sorted else x[..., self.order]
        u = ((u - self.shift) / self.unit if self.counts[3] else u).to(dtype)
        noise = None if noise is None else (noise[self.order] / self.unit).to(dtype)
        if not u.sum().isnan():
            return Seen(u, None, noise)
        return Seen(u.nan_to_num(0.0), (~u.isnan()).to(dtype), noise)

    def written(self, u: Tensor) -> Tensor:
        """The inverse of ``read``."""
        x = self.shift + self.unit * u.double()
        return x if self.is_sorted else x[..., self.order.argsort()]

    def n_features(self, with_gaps: bool) -> int:
        return sum(self.widths[:4]) + with_gaps * sum(self.counts)

    def features(self, seen: Seen, with_gaps: bool) -> Tensor:
        """A network's input, in which a gap is at its column's mean. ``with_gaps`` adds a mark for each gap."""
        if seen.mask is None and self.counts[0] == sum(self.counts) and not with_gaps:
            return seen.cells
        mask = torch.ones_like(seen.cells) if seen.mask is None else seen.mask
        (coins, dice, counts, reals), masks = seen.cells.split(self.counts, -1), mask.split(self.counts, -1)
        rates = self.mean.to(mask).split(self.counts)
        parts = [coins + (1 - masks[0]) * rates[0]]
        if self.sizes:
            marks = (dice[..., None] == torch.arange(self.exists.shape[1], device=dice.device)) * masks[1][..., None]
            parts.append(marks.flatten(-2)[..., self.existing])
        parts.append((counts.log1p() - rates[2].log1p()) * masks[2])
        parts.append((near := reals.clamp(-_LINEAR, _LINEAR)) + (reals - near).asinh())
        return torch.cat([*parts, 1 - mask] if with_gaps else parts, -1)

    def _parameters_of(self, out: Tensor) -> tuple[Tensor, ...]:
        """Logits, padded log probabilities, log rates, means and standard deviations."""
        coins, dice, counts, means, log_sd = out.split(self.widths, -1)
        if self.sizes:
            dice = pad(dice, (0, 1), value=-math.inf)[..., self.entries].log_softmax(-1)
        if not self.counts[3]:
            sd = means
        elif isinstance(self.variance, str):
            sd = (log_sd if self.variance == "row" else self.log_sd).clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()
            sd = sd.hypot(self.get_buffer("floor"))
        else:
            sd = (self.variance**0.5 / self.unit[-1:]).to(out)
        return coins, dice, counts.clamp(max=_LARGEST_LOG) if self.counts[2] else counts, means, sd

    def normal(self, out: Tensor) -> tuple[Tensor, ...]:
        return self._parameters_of(out)[3:]

    def _corruption(self, cells: Tensor, rates: Tensor) -> Tensor:
        """log p(a categorical cell as it was read | each true state)."""
        stay, move = corruption(rates, self.exists.sum(1))
        same = cells[..., None] == torch.arange(self.exists.shape[1], device=cells.device)
        return torch.where(same, stay[:, None], move[:, None]).clamp(min=1e-30).log()

    def log_prob(self, out: Tensor, seen: Seen) -> Tensor:
        """Of the observed cells, in the data's units."""
        if self.counts[0] == sum(self.counts) and seen.mask is None and seen.noise is None:
            linear = (
                (out @ seen.cells.mT)[..., 0]
                if seen.cells.shape[-2] == 1 < out.shape[-2]
                else (out * seen.cells).sum(-1)
            )
            return linear - log_one_plus_exp(out).sum(-1)
        (logits, log_probs, log_rates, means, sd), terms = self._parameters_of(out), []
        coins, dice, counts, reals = seen.cells.split(self.counts, -1)
        noise = None if seen.noise is None else seen.noise.split(self.counts)
        if self.counts[0]:
            right = coins * logits - log_one_plus_exp(logits)
            terms.append(
                right if noise is None else (noise[0] + (1 - 2 * noise[0]) * right.exp()).clamp(min=1e-30).log()
            )
        if self.sizes and noise is None:
            terms.append(log_probs.take_along_dim(dice.long()[..., None], -1)[..., 0])
        elif self.sizes and noise is not None:
            terms.append((log_probs + self._corruption(dice, noise[1])).logsumexp(-1))
        if self.counts[2]:
            large, rates = counts.double(), log_rates.double()  # the terms nearly cancel
            terms.append((large * rates - rates.exp() - (large + 1).lgamma()).to(out))
        if self.counts[3]:
            sd = sd if noise is None else sd.hypot(noise[3])
            constant = (self.unit[-self.counts[3] :] * math.sqrt(2 * math.pi)).log().to(out)
            terms.append(-((reals - means) / sd).square() / 2 - (sd.log() + constant))
        cells = torch.cat(terms, -1) if len(terms) > 1 else terms[0]
        return (cells if seen.mask is None else cells * seen.mask).sum(-1)

    def profile(self, out: Tensor, seen: Seen | None = None) -> Tensor:
        """What can be averaged: the states' probabilities and the means. With ``seen``, given its noisy cells too."""
        logits, log_probs, log_rates, means, sd = self._parameters_of(out)
        if seen is not None and seen.noise is not None:
            (coins, dice, _, reals), noise = seen.cells.split(self.counts, -1), seen.noise.split(self.counts)
            masks = (torch.ones_like(seen.cells) if seen.mask is None else seen.mask).split(self.counts, -1)
            logits = logits + masks[0] * (1 - 2 * coins) * noise[0].logit().clamp(-70, 70)
            means = means + masks[3] * (reals - means) / (1 + (noise[3] / sd).square())
            log_probs = log_probs + masks[1][..., None] * self._corruption(dice, noise[1]) if self.sizes else log_probs
        probs = log_probs.softmax(-1)[..., self.exists] if self.sizes else log_probs
        return torch.cat([logits.sigmoid(), probs, log_rates.exp(), means], -1)

    def point(self, profile: Tensor, modes: bool = True) -> Tensor:
        """Rows at their means, with categories at their modes. Without ``modes``, a binary cell is its probability."""
        coins, dice, counts, means = profile.split(self.widths[:4], -1)
        dice = pad(dice, (0, 1))[..., self.entries].argmax(-1) if self.sizes else dice
        return self.written(torch.cat([coins > 0.5 if modes else coins, dice, counts, means], -1))

    def sample(self, out: Tensor) -> Tensor:
        logits, log_probs, log_rates, means, sd = (part.double() for part in self._parameters_of(out))
        dice = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1) if self.sizes else log_probs
        coins = torch.rand_like(logits) < logits.sigmoid()
        return self.written(
            torch.cat([coins, dice, torch.poisson(log_rates.exp()), means + sd * torch.randn_like(means)], -1)
        )
