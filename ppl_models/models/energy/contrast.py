"""Persistent contrastive divergence (Tieleman 2008): lower the energy of the data, and raise that of running chains."""

import math

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.annealing import resampled
from ppl_models.inference.epochs import Learner
from ppl_models.kernels.cells import Dice, log_total
from ppl_models.kernels.rows import Rows
from ppl_models.models.energy.family import EnergyFamily, Question

_LEAST_CHAINS = 64
_SMALL = 50_000  # parameters
_ROUGHLY = 2, 10  # chains and steps for the gaps of a validation row
_RUNAWAY = 1e4  # standard deviations


class Contrastive(Learner):
    """Each gap holds a draw, which moves on whenever its row is in a batch."""

    learning_rate = 0.01
    clip = None
    annealing_steps = 400  # in a validation; fewer while so few steps of training have left the weights small
    steps = 0

    def __init__(
        self,
        family: EnergyFamily,
        weights: Params,
        rows: Rows,
        batch_size: int,
        moves: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.family, self.moves, self.rng = family, moves or (3 if family.size < _SMALL else 1), rng
        self.judged_every = self.annealing_steps * (1 if family.size < _SMALL else 5)
        self.steps_an_epoch = rows.total / batch_size
        self.weights = {name: value.requires_grad_() for name, value in weights.items()}
        self.shrinkage = 0.0 if family.flat else float(family.prior["weight_scale"]) ** -2 / rows.total
        self.dtype = next((value.dtype for value in weights.values()), torch.float64)
        self.data, gaps = self._completed(rows.x, Dice(rng))
        self.gaps = gaps if gaps.any() else None
        starts = torch.from_numpy(
            rng.integers(rows.n, size=max(batch_size, _LEAST_CHAINS if family.size < _SMALL else 2))
        )
        self.memory = {"chains": self.data[starts][None]} | ({} if self.gaps is None else {"data": self.data})
        self.anywhere = Question(self.data[:1, None], torch.ones_like(gaps[:1, None]))

    def _completed(self, x: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
        family = self.family
        u = (x if family.real is None else (x - family.shift) / family.unit).to(self.dtype, copy=True)
        if (gaps := u.isnan()).any():
            base = family.base(u)
            u = base._replace(linear=base.linear.expand_as(u)).draw(dice).where(gaps, u)
        return u, gaps

    def _moved(self, params: Params, u: Tensor, asked: Question, moves: int, dice: Dice) -> Tensor:
        for _ in range(moves):
            u = self.family.move(params, u, asked, 1.0, 1.0, dice)[0]
        return u

    def contrast(self, data: Tensor, dice: Dice) -> None:
        """Move the chains, and leave the gradient of the data's mean energy minus theirs."""
        with torch.no_grad():
            chains = self._moved(self.params(self.weights), self.memory["chains"], self.anywhere, self.moves, dice)
        if not chains.abs().max() < _RUNAWAY:
            raise ValueError(
                "The chains ran off to infinity, so exp(-energy) has no finite integral. Add a term that grows in "
                "every direction, such as a sum of squares, or lower learning_rate."
            )
        self.memory["chains"] = chains
        energies = self.family.energy(self.params(self.weights), torch.cat([data, chains[0]]))
        (energies[: len(data)].mean() - energies[len(data) :].mean()).backward()

    def slopes(self, rows: Tensor, epochs: float, rng: np.random.Generator) -> float:
        data, dice, self.rng = self.data.index_select(0, rows), Dice(rng), rng
        self.steps = round(epochs * self.steps_an_epoch)
        if self.gaps is not None:
            with torch.no_grad():
                asked = Question(data[:, None], self.gaps[rows][:, None])
                self.data[rows] = data = self._moved(self.params(self.weights), asked.u, asked, self.moves, dice)[:, 0]
        self.contrast(data, dice)
        for leaf in self.weights.values():
            if leaf.grad is not None and self.shrinkage:
                leaf.grad.add_(leaf.detach(), alpha=self.shrinkage)
        return 0.0  # the likelihood is unknown without log Z

    def restart(self, params: Params, fresh: Tensor) -> None:
        """Put these rows in place of the chains that have run longest."""
        self.memory["chains"] = torch.cat([self.memory["chains"][:, len(fresh) :], fresh[None]], 1)

    def validate(self, weights: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        """The log-likelihood, from a short annealing run.

        The run also finds modes that the persistent chains cannot reach, so some of them start again from its ends.
        """
        params, family, chains = self.params(weights), self.family, self.memory["chains"].shape[1]
        asked, rng = self.anywhere._replace(u=torch.zeros_like(self.anywhere.u)), self.rng  # new chains every time
        steps = min(self.annealing_steps, max(8, self.steps // (1 + 7 * family.is_quickly_summed)))
        log_weights, ends = family.annealed(params, asked, _LEAST_CHAINS, steps, Dice(rng))
        self.restart(params, ends[0, resampled(log_weights[0], chains // 2, rng)])
        log_z = log_weights.logsumexp(1) - math.log(_LEAST_CHAINS)
        if family.is_quickly_summed:
            log_z = log_total(family.all_ways(params, asked) or ())
        return family.log_masses(params, x, self.dtype, _ROUGHLY) - log_z
