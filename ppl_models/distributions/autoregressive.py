"""Rows by the chain rule, and their gaps by enumeration or sequential Monte Carlo."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppl_models.distributions.rows import Undirected
from ppl_models.kernels.categorical import corruption
from ppl_models.kernels.cells import Dice

_MOST_ENUMERATED = 64  # ways to fill one row's gaps
_BLOCK_NUMBERS = 2**22


class Walk(ABC):
    """A network part of the way through n rows. It keeps what it has computed, so that a cell costs one step."""

    @abstractmethod
    def cell(self, j: int) -> Any:
        """The ``States`` or ``Bumps`` of column j, with batch shape (n,)."""

    @abstractmethod
    def absorb(self, j: int, values: Tensor) -> None:
        """Go past column j. Only an orderless network takes NaN, for a cell that it is not to see."""

    @abstractmethod
    def select(self, rows: Tensor) -> None:
        """Go on with these rows."""


class Conditioner(nn.Module, ABC):
    """An even mixture of one or more orderings. Under each, it gives a cell's distribution given earlier ones."""

    orders: Tensor  # (orderings, D): the columns, first to last
    sizes: Tensor  # (D,): each column's number of states; 0 if it is real
    row_numbers: int  # of working memory, for one row's ``log_joint``
    walk_numbers: int  # and for its walk
    is_orderless = False  # whether it can take the columns in any order
    is_replayable = False  # whether it has one ordering, whose ``log_joint`` never waits for the device

    @abstractmethod
    def log_joint(self, x: Tensor, member: int) -> Tensor:
        """Of complete rows, under one ordering."""

    @abstractmethod
    def walk(self, n: int, member: int) -> Walk: ...

    def log_mixture(self, x: Tensor) -> Tensor:
        members, parts = range(len(self.orders)), x.split(max(1, _BLOCK_NUMBERS // self.row_numbers))
        found = [
            torch.stack([self.log_joint(part, member).double() for member in members]).logsumexp(0) for part in parts
        ]
        return torch.cat(found) - math.log(len(members))


def _sweep(net: Conditioner, x: Tensor, noise: Tensor | None, member: int, k: int, dice: Dice) -> tuple[Tensor, Tensor]:
    """``k`` particles for each row, and log weights whose mean estimates the probability of what was seen.

    A gap is drawn, and an observed cell weighs the particles, which are resampled when their weights grow uneven.
    """
    n, walk, seen = len(x), net.walk(len(x) * k, member), ~x.isnan()
    cells, log_weights, own = (
        x[:, None].repeat(1, k, 1),
        x.new_zeros(n, k),
        torch.arange(n * k, device=x.device).reshape(n, k),
    )
    order, anyone, everyone = net.orders[member].tolist(), seen.any(0).tolist(), seen.all(0).tolist()
    if net.is_orderless and noise is None:  # the observed cells go first, so nothing needs weighing
        for j in order:
            walk.absorb(j, cells[..., j].flatten())
    for j in order:
        own_dice = Dice(np.random.default_rng([j, member]), True) if dice.shared else dice
        cell = (found := walk.cell(j))._make(part.double().unflatten(0, (n, k)) for part in found)
        given, shown, weighs = (
            x[:, j, None].nan_to_num(),
            seen[:, j, None],
            anyone[j] and not (net.is_orderless and noise is None),
        )
        if anyone[j] and noise is not None and noise[j] > 0:
            clean, gain = cell.given_reading(given, float(noise[j]))
            values = cell._make(a.where(shown[..., None], b) for a, b in zip(clean, cell)).sample(own_dice)
        else:
            gain = cell.log_prob(given) if weighs else 0.0
            values = given.expand(n, k) if everyone[j] else given.where(shown, cell.sample(own_dice))
        cells[..., j] = values
        walk.absorb(j, (values.masked_fill(shown, math.nan) if anyone[j] and not weighs else values).flatten())
        if not weighs:
            continue
        log_weights += torch.where(shown, gain, 0.0)
        if k > 1 and (uneven := (weights := log_weights.softmax(1)).square().sum(1, keepdim=True) * k > 2).any():
            points = (torch.arange(k).to(x) + own_dice.uniform(x[:, :1])) / k
            picks = torch.searchsorted(weights.cumsum(1), points.expand(n, k).contiguous()).clamp(max=k - 1)
            picks = (own[:, :1] + picks).where(uneven, own).flatten()
            walk.select(picks)
            cells = cells.flatten(0, 1)[picks].unflatten(0, (n, k))
            log_weights = (log_weights.logsumexp(1, True) - math.log(k)).where(uneven, log_weights)
    return log_weights, cells


def _enumerated(net: Conditioner, x: Tensor, free: Tensor, noise: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """Every way to set the ``free`` cells of rows that have ``k`` each."""
    radix = net.sizes.where(free, 1)
    states = torch.arange(k, device=x.device)[:, None] // (radix.cumprod(1) // radix)[:, None] % radix[:, None]
    cells = x[:, None].where(~free[:, None], states.to(x))
    log_weights = net.log_mixture(cells.flatten(0, 1)).reshape(len(x), k)
    if noise is not None:
        chances = torch.where(cells == x[:, None], *corruption(noise, net.sizes))
        log_weights = log_weights + chances.where((free & ~x.isnan())[:, None], 1.0).log().sum(-1)
    return log_weights, cells


def ways(
    net: Conditioner, x: Tensor, k: int, dice: Dice, noise: Tensor | None = None, only_totals: bool = False
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Blocks of row numbers, log weights (n, K) that sum to the rows' probabilities, and completions (n, K, D).

    With ``only_totals`` the completions need not be typical.
    """
    gaps, members = x.isnan(), len(net.orders)
    free = gaps if noise is None else gaps | ((noise > 0) & (net.sizes != 1))
    count = net.sizes.double().where(free, 1.0).prod(1).nan_to_num(0.0)
    route = count.where((count <= _MOST_ENUMERATED) & (not net.is_orderless), 0.0).long()
    if only_totals and noise is None:  # gaps that come after everything observed sum to one, so one particle is exact
        trailing = (gaps[:, net.orders].byte().diff() <= 1).all(2).all(1)
        route = route.masked_fill(trailing & (route == 0), -1)
    for size in route.unique().tolist():
        each = size if size > 0 else 1 if size else max(1, k // members)
        numbers = each * (x.shape[1] if size > 0 else net.walk_numbers + members * x.shape[1])
        for rows in (route == size).nonzero()[:, 0].split(max(1, _BLOCK_NUMBERS // numbers)):
            if size > 0:
                yield rows, *_enumerated(net, x[rows], free[rows], noise, size)
            else:
                log_weights, cells = zip(
                    *(_sweep(net, x[rows], noise, member, each, dice) for member in range(members))
                )
                yield rows, torch.cat(log_weights, 1) - math.log(each * members), torch.cat(cells, 1)


def log_marginal(net: Conditioner, x: Tensor, k: int) -> Tensor:
    """log p(observed cells). A row's particles are the same in every call."""
    if net.is_orderless or not x.sum().isnan():
        return net.log_mixture(x)
    scores = x.new_zeros(len(x))
    for rows, log_weights, _ in ways(net, x, k, Dice(np.random.default_rng(0), True), only_totals=True):
        scores = scores.index_copy(0, rows, log_weights.logsumexp(1))
    return scores.where(~x.isnan().all(1), 0.0)


def drawn_in_order(net: Conditioner, x: Tensor, dice: Dice) -> Tensor:
    """Each row's gaps, drawn under an ordering of its own. That is exact if no observed cell has to be weighed."""
    out, members = x.clone(), torch.from_numpy(dice.rng.integers(len(net.orders), size=len(x))).to(x.device)
    for member in members.unique().tolist():
        for rows in (members == member).nonzero()[:, 0].split(max(1, _BLOCK_NUMBERS // net.walk_numbers)):
            out[rows] = _sweep(net, x[rows], None, member, 1, dice)[1][:, 0]
    return out


class Autoregressive(Undirected):
    """The Pyro distribution of a row under an autoregressive network, such as a fitted model's ``module_``.

    Values are flat float64 rows, as ``to_tensor`` makes them. ``log_prob`` sums over NaN, with ``n_particles`` where
    that is not exact. Register the network with ``pyro.module`` to train it.
    """

    def __init__(self, network: Conditioner, n_particles: int = 256) -> None:
        def draw(n: int, rng: np.random.Generator) -> Tensor:
            blank = torch.full((n, len(network.sizes)), math.nan, dtype=torch.float64, device=network.sizes.device)
            return drawn_in_order(network, blank, Dice(rng))

        super().__init__(lambda x: log_marginal(network, x.double(), n_particles), draw, len(network.sizes))
