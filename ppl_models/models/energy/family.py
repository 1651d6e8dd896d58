"""What energy-based models share: the story, and sums over a row's free cells by enumeration or by annealing.

Real columns are handled in standard units, as ``u``. A *field* is what noisy readings say about the clean cells.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.components.scales import locate
from ppl_models.distributions.rows import Undirected
from ppl_models.inference.annealing import CHAINS, Normaliser, anneal, refined, resampled
from ppl_models.inference.family import StoryFamily, check_possible
from ppl_models.io.columns import Column
from ppl_models.kernels import cells
from ppl_models.kernels.cells import Block, Cells, Dice, Question
from ppl_models.kernels.chunks import split
from ppl_models.kernels.rows import Rows
from ppl_models.models.states import count_rows

MOST_ENUMERATED = 20  # binary units in a layer that is summed exactly
_FEW_GAPS = 12  # are summed exactly, however wide the row
_BLOCK_NUMBERS = 2**19
_ROW_CHAINS, _ROW_STEPS = 16, 100  # to anneal one row's gaps
_SETTLING = 10  # moves that tell resampled chains apart


class EnergyFamily(StoryFamily):
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Draw the parameters of the energy, then each row with probability exp(-energy) / Z."""
        params = {}
        for name, shape in self.shapes.items():
            prior = dist.Normal(0.0, self.prior["weight_scale"]).expand(shape).to_event(len(shape))
            params[name] = pyro.sample(name, prior.mask(not self.flat)).double()
        boltzmann = Undirected(partial(self.log_prob, params), partial(self._new_rows, params), self.n_columns)
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            return pyro.sample("x", boltzmann, obs=x)

    energy_cost: int  # numbers of working memory for one row's energy
    is_quickly_summed: bool  # whether log Z is cheap enough to compute again and again
    chain_dtype = torch.float64  # of the annealing for log Z, whose weights add up in float64 anyway
    most_steps = 16_000  # of the annealing for log Z

    def __init__(self, columns: Sequence[Column], prior: Params, flat: bool, steps: int | None) -> None:
        self.columns, self.prior, self.flat, self.steps = columns, prior, flat, steps
        self.n_columns = self.row_width = self.row_cost = len(columns)
        real = torch.tensor([column.kind == "real" for column in columns], device=prior["mean"].device)
        require((prior["scale"] > 0) & (prior["weight_scale"] > 0), "The prior's scales must be positive.")
        self.real = real if real.any() else None
        self.shift, self.unit = prior["mean"] * real, prior["scale"].where(real, 1.0)
        self.is_small = self.real is None and len(columns) <= MOST_ENUMERATED
        self.normaliser = Normaliser()

    @staticmethod
    def weak_prior(columns: Sequence[Column], rows: Rows) -> Params:
        return locate(rows, columns) | {"weight_scale": rows.weights.new_tensor(3.0)}

    @property
    def has_cheap_gaps(self) -> bool:
        return self.is_quickly_summed

    def sites(self, params: Params) -> Params:
        return params

    def params_from(self, sites: Params) -> Params:
        return {name: sites[name] for name in self.shapes}

    def log_prior(self, params: Params) -> Tensor | float:
        terms = (-(value / self.prior["weight_scale"]).square().sum() / 2 for name, value in params.items())
        return 0.0 if self.flat else sum(terms, 0.0)

    def chunks(self, n: int) -> list[slice]:
        return [slice(0, n)]  # the blocks below bound the memory, and torch's own threads do the work

    # What a model supplies

    @abstractmethod
    def energy(self, params: Params, u: Tensor) -> Tensor:
        """Of rows (..., D) in standard units, with any hidden units summed out."""

    @abstractmethod
    def move(self, params: Params, u: Tensor, asked: Question, before: float, beta: float, dice: Dice) -> tuple:
        """One step of annealing on the free cells of ``u`` (N, K, D): the new cells, and the gain in log weight.

        At ``beta`` = 0 the chains follow ``base`` times the field, and at 1 the model times the field.
        """

    def base(self, like: Tensor) -> Cells:
        """Independent cells that are somewhat wider than the data."""
        if self.real is None:
            return Cells(self.prior["mean"].logit().to(like), like.new_zeros(self.n_columns), None)
        return Cells(self.prior["mean"].logit().where(~self.real, 0.0).to(like), self.real.to(like) / 2, self.real)

    def summed(self, params: Params, asked: Question, bits: int) -> Iterator[Block] | None:
        """Every way to fill in rows with this many free cells, all binary, or -1. None if there are too many."""
        return self._enumerated(params, asked, bits) if bits >= 0 else None

    # Ways to complete rows

    def question(self, x: Tensor, noise: Tensor | None = None) -> Question:
        u, gaps = ((x - self.shift) / self.unit)[:, None], x.isnan()[:, None]
        if noise is None:
            return Question(u.nan_to_num(0.0), gaps)
        real = torch.zeros_like(gaps[0, 0]) if self.real is None else self.real
        u = (1 - u).where(~real & (noise == 1), u)
        noisy = (noise > 0) & (real | (noise < 1)) & ~gaps
        precision = (self.unit / noise).square().where(noisy & real, 0.0)
        linear = (precision * u).where(real, (1 - 2 * u) * noise.logit()).where(noisy, 0.0)
        return Question(u.where(~(gaps | noisy), 0.0), gaps | noisy, Cells(linear, precision, self.real))

    def stretches(self, bits: int, numbers: int) -> list[range]:
        """The 2^bits states, in runs that fit in a block if each needs this many ``numbers``."""
        return [range(2**bits)[part] for part in split(2**bits, -(-(2**bits) * numbers // _BLOCK_NUMBERS))]

    def _enumerated(self, params: Params, asked: Question, bits: int) -> Iterator[Block]:
        places = asked.free[:, 0].nonzero()[:, 1].reshape(len(asked.u), 1, bits)
        for numbers in self.stretches(bits, len(places) * self.energy_cost):
            states = cells.binary_states(bits, numbers, asked.u).expand(len(places), -1, -1)
            u = asked.u.expand(-1, len(numbers), -1).scatter(2, places.expand_as(states), states)
            yield Block((asked.field.log_kernel(u) if asked.field else 0) - self.energy(params, u), u)

    def annealed(self, params: Params, asked: Question, chains: int, steps: int, dice: Dice) -> tuple[Tensor, Tensor]:
        """The log weights and the ends of this many chains for each row."""
        if torch.is_grad_enabled() and any(value.requires_grad for value in params.values()):
            raise ValueError(
                "SVI and NUTS need the gradient of log Z, which this model can only estimate. They work when the "
                f"columns or the hidden units are at most {MOST_ENUMERATED} binary ones. Use fit, which does without."
            )
        start = self.base(asked.u).times(asked.field)
        u = start._replace(linear=start.linear.expand(len(asked.u), chains, -1)).draw(dice).where(asked.free, asked.u)

        def advance(before: float, beta: float) -> Tensor:
            nonlocal u
            u, gain = self.move(params, u, asked, before, beta, dice)
            return gain.double()

        log_base = (start.log_normalisers() * asked.free).sum(-1) + self.base(u).log_kernel(asked.u)
        return log_base + anneal(advance, steps), u

    def _by_route(self, params: Params, asked: Question, dice: Dice, finish: Callable, effort: tuple = ()) -> Tensor:
        """``finish`` of each row's ways: all of them where they can be listed, else those that annealing finds.

        A rough answer gives the ``effort`` as chains and steps, and lists only a few ways.
        """
        bits, (chains, steps) = asked.free[:, 0].sum(1), effort or (_ROW_CHAINS, self.steps or _ROW_STEPS)
        listed = bits <= (4 if effort else MOST_ENUMERATED if self.is_small else _FEW_GAPS)
        bits = bits.where(listed if self.real is None else listed & ~(asked.free[:, 0] & self.real).any(1), -1)
        order, results = [], []
        for size in bits.unique().tolist():
            ways = chains if size < 0 else 2 ** min(size, 4)
            for rows in (bits == size).nonzero()[:, 0].split(max(1, _BLOCK_NUMBERS // (ways * self.energy_cost))):
                part = asked.take(rows)
                blocks = None if effort and size < 0 else self.summed(params, part, size)
                if blocks is None:  # shared dice start afresh, so that a row's answer does not depend on the others
                    own = _fixed_dice() if dice.shared else dice
                    log_weights, ends = self.annealed(params, part, chains, steps, own)
                    blocks = iter([Block(log_weights - math.log(chains), ends)])
                order.append(rows)
                results.append(finish(blocks))
        return torch.cat(results)[torch.cat(order).argsort()]

    def _nothing_known(self) -> Question:
        return self.question(torch.full_like(self.unit, math.nan)[None])

    def all_ways(self, params: Params, asked: Question) -> Iterator[Block] | None:
        """``summed``, for one row."""
        bits = int(asked.free.sum())
        has_real = self.real is not None and bool((asked.free & self.real).any())
        return self.summed(params, asked, -1 if has_real or (bits > _FEW_GAPS and not self.is_small) else bits)

    # The verbs

    def annealed_log_partition(self, params: Params, steps: int | None, rng: np.random.Generator) -> float:
        """log Z in standard units, as an ``Estimate``."""

        asked, single = self._nothing_known(), {name: value.to(self.chain_dtype) for name, value in params.items()}

        def run(chains: int, steps: int) -> np.ndarray:
            found = self.annealed(single, asked._replace(u=asked.u.to(self.chain_dtype)), chains, steps, Dice(rng))
            return found[0][0].numpy(force=True)

        return refined(run, steps, self.most_steps)

    def log_partition(self, params: Params) -> float:
        """log Z in standard units."""

        def compute() -> float:
            ways = self.all_ways(params, self._nothing_known())
            if ways is None:
                return self.annealed_log_partition(params, self.steps, np.random.default_rng(0))
            return float(cells.log_total(ways))

        return self.normaliser.of(params, compute)

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        log_z: Tensor | float
        if torch.is_grad_enabled() and any(value.requires_grad for value in params.values()):
            log_z = self._by_route(params, self._nothing_known(), _SHARED, cells.log_total)
        else:
            log_z = self.log_partition(params)
        return (self.log_masses(params, x) - log_z).where(~x.isnan().all(1), 0.0)

    def log_masses(self, params: Params, x: Tensor, dtype: Any = torch.float64, effort: tuple = ()) -> Tensor:
        """log p(observed cells) + log Z, for rows in which something is observed."""
        masses, known = x.new_zeros(len(x)), ~x.isnan().all(1)
        for rows in known.nonzero()[:, 0].split(_BLOCK_NUMBERS // self.n_columns + 1) if known.any() else ():
            asked = self.question(x[rows])
            found = self._by_route(params, asked._replace(u=asked.u.to(dtype)), _SHARED, cells.log_total, effort)
            masses.index_copy_(0, rows, found.double() - (~asked.free[:, 0]).double() @ self.unit.log())
        return masses

    def in_units(self, u: Tensor) -> Tensor:
        """Cells or their means in the data's units, with binary ones at their mode."""
        return (u > 0.5).double() if self.real is None else (self.shift + self.unit * u).where(self.real, u > 0.5)

    def _filled(self, x: Tensor, asked: Question, u: Tensor) -> Tensor:
        check_possible(-u.sum(1).abs())
        rows = self.in_units(u.where(asked.free[:, 0], asked.u[:, 0]))
        return rows if self.real is None else rows.where(asked.free[:, 0] | ~self.real, x)

    def denoise(self, params: Params, x: Tensor, noise: Tensor | None) -> Tensor:
        asked = self.question(x, noise)
        return self._filled(x, asked, self._by_route(params, asked, _SHARED, cells.average))

    def impute(self, params: Params, x: Tensor) -> Tensor:
        return self.denoise(params, x, None)

    def _copies(self, params: Params, asked: Question, n: int, dice: Dice) -> Tensor:
        """Draws for one row. Annealed chains are resampled by their weights, and then move apart."""
        if (ways := self.all_ways(params, asked)) is not None:
            return cells.pick(ways, n, dice)[0]
        steps, drawn = self.steps or int(np.clip(2 * int(asked.free.sum()), _ROW_STEPS, 1000)), []
        for part in split(n, -(-n * self.energy_cost // (4 * _BLOCK_NUMBERS))):
            log_weights, ends = self.annealed(params, asked, max(CHAINS, size := part.stop - part.start), steps, dice)
            check_possible(log_weights.amax(1))
            u = ends[:, resampled(log_weights[0], size, dice.rng)]
            for _ in range(_SETTLING):
                u = self.move(params, u, asked, 1.0, 1.0, dice)[0]
            drawn.append(u[0])
        return torch.cat(drawn)

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        dice = Dice(rng)
        if x.stride(0) == 0 or len(x) == 1:  # one row, repeated
            return self._filled(x, asked := self.question(x[:1]), self._copies(params, asked, len(x), dice))
        drawn = self._by_route(params, asked := self.question(x), dice, lambda ways: cells.pick(ways, 1, dice)[:, 0])
        return self._filled(x, asked, drawn)

    def typical(self, params: Params, x: Tensor, copies: int) -> Tensor:
        """Completions of each row, one after another, that are the same in every call."""
        asked = self.question(x)
        u = self._by_route(params, asked, _SHARED, lambda ways: cells.pick(ways, copies, _fixed_dice()))
        return self.in_units(u.where(asked.free, asked.u)).flatten(0, 1)

    def _new_rows(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        blank = torch.full_like(self.unit, math.nan).expand(n, -1)
        return self.draw_gaps(params, blank, rng) if n else blank


def _fixed_dice() -> Dice:
    return Dice(np.random.default_rng(0), shared=True)


_SHARED = _fixed_dice()
