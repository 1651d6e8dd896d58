"""The story of every autoregressive model, its verbs and its training."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.distributions.autoregressive import Autoregressive, drawn_in_order, log_marginal, ways
from ppl_models.inference.family import check_possible
from ppl_models.kernels.cells import Block, Dice, pick
from ppl_models.kernels.noise import generator_from_torch
from ppl_models.kernels.rows import Rows
from ppl_models.models.neural.family import NetLearner, NeuralFamily
from ppl_models.models.states import count_rows

_TRAINING_PARTICLES = 8


class ChainRule(NeuralFamily):
    def story(
        self, net: Any, prefix: str, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None
    ) -> Tensor:
        """Each row is drawn one cell at a time, from what the network makes of the cells before."""
        pyro.module(prefix, net)
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            return pyro.sample("x", Autoregressive(net, self.n_particles), obs=x)

    def __init__(self, build: Callable, prior: Params, n_columns: int, n_particles: int) -> None:
        super().__init__(build, prior, n_columns)
        self.n_particles = n_particles

    @property
    def has_cheap_gaps(self) -> bool:
        return self.template.is_orderless and self.n_columns <= 64

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        return log_marginal(self.bound(params), x, self.n_particles)

    def denoise(self, params: Params, x: Tensor, noise: Tensor | None) -> Tensor:
        net, out = self.bound(params), x.clone()
        for rows, log_weights, cells in ways(net, x, self.n_particles, Dice(np.random.default_rng(0), True), noise):
            check_possible(log_weights.amax(1))
            weights = log_weights.softmax(1)
            for j in (x[rows].isnan().any(0) | (noise is not None and noise > 0)).nonzero()[:, 0].tolist():
                if size := int(net.sizes[j]):
                    out[rows, j] = (
                        x.new_zeros(len(rows), size).scatter_add_(1, cells[..., j].long(), weights).argmax(1).double()
                    )
                else:
                    out[rows, j] = (weights * cells[..., j]).sum(1)
        return x.where(~x.isnan() & (noise is None or noise == 0), out)

    def impute(self, params: Params, x: Tensor) -> Tensor:
        net, out, gappy = self.bound(params), x.clone(), x.isnan().any(1)
        for rows in gappy.nonzero()[:, 0].split(4096) if gappy.any() else ():
            if not net.is_orderless:
                out[rows] = self.denoise(params, x[rows], None)
                continue
            gaps = x[rows].isnan()
            for j, cell in _each_gap(net, x[rows]):
                found = cell.profile()
                out[rows, j] = (found.argmax(1).double() if net.sizes[j] else found[:, 0]).where(gaps[:, j], x[rows, j])
        return out

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        return complete(self.bound(params), x, self.n_particles, Dice(rng))

    def gap_draws(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        net, out, dice = self.bound(params), x[:, None].repeat(1, copies, 1), Dice(rng)
        if not net.is_orderless:
            for found in ways(net, x, self.n_particles, dice):
                out[found[0]] = _picked(found, copies, dice)
            return out
        for j, cell in _each_gap(net, x):
            rows = x[:, j].isnan()
            out[rows, :, j] = cell._make(part[rows, None].expand(-1, copies, -1) for part in cell).sample(dice)
        return out

    def checks(self, params: Params, x: Tensor, n: int, rng: np.random.Generator) -> dict[str, tuple]:
        return {"posterior": (None, self.simulate(params, n * len(x), rng).unflatten(0, (n, -1)))}


def _each_gap(net: Any, x: Tensor) -> Iterator[tuple[int, Any]]:
    """Each column that has a gap, and its distribution given the rows' observed cells, from an orderless network."""
    outputs = net.given(net.heads.read(x, net.offset.dtype), ~x.isnan())
    return ((j, net.cell(j, outputs[:, net.outputs_of[j]])) for j in x.isnan().any(0).nonzero()[:, 0].tolist())


def complete(net: Any, x: Tensor, k: int, dice: Dice) -> Tensor:
    """Draw the gaps. Going through the cells in order is a true conditional only if no observed cell follows a gap."""
    out, gaps = x.clone(), x.isnan()
    gappy = gaps.any(1)
    is_easy = gappy & (
        net.is_orderless or (len(net.orders) == 1 and (gaps[:, net.orders[0]].byte().diff() <= 1).all(1))
    )
    out[is_easy], hard = drawn_in_order(net, x[is_easy], dice), (gappy & ~is_easy).nonzero()[:, 0]
    if len(hard) > 1 and x.stride(0) == 0:  # one row, repeated: each group of draws shares its particles
        groups = math.ceil(len(x) / (copies := max(1, k // 16)))
        drawn = torch.cat([_picked(found, copies, dice) for found in ways(net, x[:groups], k, dice)])
        return drawn.flatten(0, 1)[torch.from_numpy(dice.rng.permutation(groups * copies)[: len(x)])]
    for found in ways(net, x[hard], k, dice):
        out[hard[found[0]]] = _picked(found, 1, dice)[:, 0]
    return out


def _picked(found: tuple[Tensor, Tensor, Tensor], copies: int, dice: Dice) -> Tensor:
    check_possible(found[1].amax(1))
    return pick([Block(*found[1:])], copies, dice)


class ChainLearner(NetLearner):
    """Each step takes one ordering. Under fixed orderings, gaps hold draws that are renewed every epoch."""

    def __init__(self, family: ChainRule, rows: Rows) -> None:
        super().__init__(family, False)
        self.x = self.completed = rows.x
        self.has_gaps, self.epoch = bool(rows.x.sum().isnan()), -1

    def is_replayable(self, epochs: float) -> bool:
        return self.net.is_replayable and not self.has_gaps

    def loss(self, rows: Tensor, epochs: float) -> Tensor:
        if self.has_gaps and not self.net.is_orderless and self.epoch != int(epochs):
            with torch.no_grad():
                self.completed = complete(self.net.eval(), self.x, _TRAINING_PARTICLES, Dice(generator_from_torch()))
            self.epoch = int(epochs)
            self.net.train()
        x = self.completed.index_select(0, rows)
        member = int(torch.randint(len(self.net.orders), ()))
        return -(self.net.guess(x) if self.net.is_orderless else self.net.log_joint(x, member)).mean()

    def judge(self, net: Any, x: Tensor) -> Tensor:
        if net.is_orderless:
            return net.guess(x.repeat(8, 1)).reshape(8, -1).mean(0)
        return log_marginal(net, x, _TRAINING_PARTICLES)
