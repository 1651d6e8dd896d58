"""Training a variational autoencoder on the ELBO or the importance-weighted bound."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_models.components.heads import Seen
from ppl_models.kernels.rows import Rows
from ppl_models.models.neural.codes import log_normal
from ppl_models.models.neural.family import NetLearner, NeuralFamily


class Objective(NamedTuple):
    weighted: bool  # the importance-weighted bound, not the ELBO
    n_samples: int
    warmup: float  # epochs
    free_bits: float  # nats for each dimension


def closed_kl(mean: Tensor, log_scale: Tensor) -> Tensor:
    """From each dimension of the guide to the standard normal."""
    return (mean.square() + (2 * log_scale).exp() - 1) / 2 - log_scale


class BoundLearner(NetLearner):
    def __init__(self, family: NeuralFamily, rows: Rows, objective: Objective, in_bfloat16: bool) -> None:
        super().__init__(family, in_bfloat16)
        self.seen, self.objective = self.net.heads.read(rows.x, torch.float32), objective

    def _terms(self, net: Any, seen: Seen, k: int, precision: Any) -> tuple[Tensor, ...]:
        """For ``k`` codes a row: their log likelihoods and log(guide / prior). Then the guide, and the codes."""
        with precision:
            mean, log_scale = (part[:, None] for part in net.encode(seen))
            z = torch.addcmul(mean, log_scale.exp(), torch.randn(len(mean), k, net.n_latent, device=mean.device))
            out = net.decode(z)
        if self.objective.weighted or net.generator.is_mixture:
            # With the guide's density held fixed, the gradient's noise vanishes as the guide becomes exact.
            white = (z - mean.detach()) * (-log_scale.detach()).exp()
            ratios = log_normal(white, log_scale.detach()) - net.generator.log_prior(z)
        else:
            ratios = closed_kl(mean, log_scale).sum(-1)
        return net.heads.log_prob(out, seen.take((slice(None), None))), ratios, mean, log_scale, z

    def is_replayable(self, epochs: float) -> bool:
        return self.net.is_built_in and epochs >= self.objective.warmup

    def loss(self, rows: Tensor, epochs: float) -> Tensor:
        weighted, k, warmup, free_bits = self.objective
        self.is_ready, beta = epochs >= warmup, min(1.0, epochs / warmup) if warmup else 1.0
        log_likelihoods, ratios, mean, log_scale, z = self._terms(self.net, self.seen.take(rows), k, self.precision)
        bounds = torch.sub(log_likelihoods, ratios, alpha=beta)
        if weighted:  # the doubly reparameterised gradient (Tucker et al. 2019) weighs the codes' slopes once more
            weights = bounds.detach().softmax(1)
            z.register_hook(lambda slope: slope * weights[..., None])
            bounds = (weights * bounds).sum(1)
        if not free_bits:
            return -bounds.mean()
        return beta * (free_bits - closed_kl(mean, log_scale).mean(0)).relu().sum() - bounds.mean()

    def judge(self, net: Any, x: Tensor) -> Tensor:
        """The objective, with the whole KL."""
        k = self.objective.n_samples
        log_likelihoods, ratios, *_ = self._terms(net, net.heads.read(x, torch.float32), k, nullcontext())
        bounds = log_likelihoods - ratios
        return bounds.logsumexp(1) - math.log(k) if self.objective.weighted else bounds.mean(1)
