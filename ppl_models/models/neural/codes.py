"""Importance sampling of each row's code, in bounded memory.

A complete row draws from its guide. The encoder may never have seen gaps or noise like a row's own, so such a row first
improves its guide by gradient steps, and then also draws from a wider one and from the prior.
"""

import hashlib
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from ppl_models.components.heads import Seen
from ppl_models.inference.family import check_possible
from ppl_models.inference.runtime import isolated
from ppl_models.kernels.compiled.uniforms import fill_uniform
from ppl_models.models.neural.family import BLOCK_NUMBERS

_REFINING_STEPS, _REFINING_DRAWS, _REFINING_RATE = 60, 4, 0.2
_WIDER = 2.0


def block_size(net: Any) -> int:
    """How many codes to decode at a time."""
    return max(1, BLOCK_NUMBERS // net.activations)


@lru_cache(8)
def _even_points(n: int, size: int) -> Tensor:
    """Points that cover the unit cube more evenly than random ones."""
    return torch.from_numpy(scipy.stats.qmc.Sobol(size, seed=0).random_base2((n - 1).bit_length())[:n])


def _as_normal(points: Tensor) -> Tensor:
    return torch.special.ndtri(points.clamp(1e-7, 1 - 1e-7))


def _shifts(seen: Seen, size: int) -> Tensor:
    """Uniform numbers (N, 1, size) that follow from each row's standardised cells, so not from the data's units.

    Even points, shifted by them, are the same for a row in every call. The errors of different rows still cancel.
    """
    rounded = seen.cells.half().double() + 0.0
    cells = (rounded if seen.mask is None else rounded.where(seen.mask > 0, 1e300)).numpy(force=True)
    seeds = (int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=7).digest()) for row in cells)
    out = np.empty((len(cells), 1, size))
    for own, seed in zip(out, seeds):
        fill_uniform(own[0], seed, 53)
    return torch.from_numpy(out)


def log_normal(white: Tensor, log_scale: Tensor) -> Tensor:
    return -white.square().sum(-1) / 2 - log_scale.sum(-1) - white.shape[-1] * math.log(2 * math.pi) / 2


def _refined(net: Any, seen: Seen, mean: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Adam on each row's own ELBO. It treats every number apart, so the rows do not affect each other."""
    noise = (
        _as_normal(_even_points(_REFINING_STEPS * _REFINING_DRAWS // 2, net.n_latent))
        .to(mean)
        .split(_REFINING_DRAWS // 2)
    )
    mean, log_scale = mean.clone().requires_grad_(), log_scale.clone().requires_grad_()
    adam = torch.optim.Adam([mean, log_scale], betas=(0.8, 0.9), fused=True)
    with torch.enable_grad():
        for step, white in enumerate(noise):
            z = mean + log_scale.exp() * torch.cat([white, -white])
            joint = net.heads.log_prob(net.decode(z), seen) + net.generator.log_prior(z)
            slopes = torch.autograd.grad(-joint.mean(1).sum() - log_scale.sum(), [mean, log_scale])
            mean.grad, log_scale.grad = (slope.nan_to_num(0.0, 0.0, 0.0) for slope in slopes)
            adam.param_groups[0]["lr"] = _REFINING_RATE * (1 - step / len(noise))
            adam.step()
    return mean.detach(), log_scale.detach()


class Ways:
    """Weighted codes ``z`` (N, K, Q) for a few rows, whose ``seen`` has an axis of length one for the codes."""

    def __init__(
        self, net: Any, seen: Seen, guide: tuple[Tensor, Tensor], white: Tensor, from_prior: Tensor | None
    ) -> None:
        self.net, self.seen, self.guide, (mean, log_scale) = net, seen, guide, guide
        self.step = max(1, block_size(net) // len(mean))
        if from_prior is None:
            self.z, log_proposal = mean + log_scale.exp() * white, log_normal(white, log_scale)
            log_prior = net.generator.log_prior(self.z)
        else:
            k, n_prior = white.shape[-2], from_prior.shape[-2]
            stretch = torch.where(torch.arange(k, device=white.device) < 2 * n_prior, _WIDER, 1.0).to(white)[:, None]
            self.z = torch.cat([mean + log_scale.exp() * white * stretch, from_prior.expand(len(mean), -1, -1)], 1)
            apart, log_prior = (self.z - mean) / log_scale.exp(), net.generator.log_prior(self.z)
            parts = [log_normal(apart, log_scale), log_normal(apart / _WIDER, log_scale + math.log(_WIDER)), log_prior]
            shares = mean.new_tensor([k - 2 * n_prior, 2 * n_prior, n_prior]) / (k + n_prior)
            log_proposal = (torch.stack(parts, -1) + shares.log()).logsumexp(-1)
        self.log_likelihoods = torch.cat(
            [net.heads.log_prob(net.decode(z), seen) for z in self.z.split(self.step, 1)], 1
        )
        self.log_ratios = log_proposal - log_prior
        self.log_weights = (self.log_likelihoods - self.log_ratios).double().nan_to_num(-math.inf, math.inf, -math.inf)

    def log_evidence(self) -> Tensor:
        return self.log_weights.logsumexp(1) - math.log(self.log_weights.shape[1])

    def profiles(self, z: Tensor) -> Tensor:
        return self.net.heads.profile(self.net.decode(z), self.seen)

    def average(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        weights = self.log_weights.softmax(1).to(self.z)[:, None].split(self.step, 2)
        return torch.stack([share @ function(z) for share, z in zip(weights, self.z.split(self.step, 1))]).sum(0)[:, 0]

    def draw(self, copies: int) -> Tensor:
        check_possible(self.log_weights.amax(1))
        return self.z.take_along_dim(torch.multinomial(self.log_weights.softmax(1), copies, True)[..., None], 1)


def by_block(
    net: Any,
    x: Tensor,
    k: int,
    answer: Callable[[Ways], Tensor],
    noise: Tensor | None = None,
    fixed: bool = True,
    plain: bool = False,
) -> Tensor:
    """``answer`` for every row, from ``k`` codes each.

    Args:
        fixed: whether a row gets the same random numbers in every call. Otherwise they follow torch's generator.
        plain: whether even a row with gaps draws from its guide alone.
    """
    needs_care = (x.isnan().any(1) | (noise is not None)) & (not plain)
    order, found, like = [], [], net.generator.get_buffer("origin")
    with torch.no_grad():
        for careful in needs_care.unique().tolist():
            n_prior, prior = k // 8 if careful else 0, net.generator.prior()
            points = _even_points(k - n_prior, net.n_latent).to(like)
            with isolated(np.random.default_rng(0), x.device) if fixed and careful else nullcontext():
                from_prior = prior.sample((n_prior,)) if careful else None
            for rows in (needs_care == careful).nonzero()[:, 0].split(max(1, block_size(net) // _REFINING_DRAWS)):
                seen = net.heads.read(x[rows], net.dtype, noise)
                (mean, log_scale), seen = (part[:, None] for part in net.encode(seen)), seen.take((slice(None), None))
                if careful:
                    mean, log_scale = _refined(net, seen, mean, log_scale)
                order.append(rows)
                shifts = (_shifts(seen, net.n_latent) if fixed else torch.rand(mean.shape)).to(like)
                for start in range(0, len(rows), step := max(1, block_size(net) // k)):
                    part = slice(start, start + step)
                    own = _as_normal((points + shifts[part]).frac())
                    found.append(answer(Ways(net, seen.take(part), (mean[part], log_scale[part]), own, from_prior)))
    return torch.cat(found)[torch.cat(order).argsort()]
