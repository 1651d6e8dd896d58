"""Networks over a table's columns: NADE's, MADE's and the orderless one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ppl_models.components.base import Params
from ppl_models.components.heads import Heads, Seen
from ppl_models.components.layers import Dense
from ppl_models.distributions.autoregressive import Conditioner, Walk
from ppl_models.distributions.conditionals import Bumps, States
from ppl_models.io.columns import Column
from ppl_models.kernels import nade
from ppl_models.kernels.cells import log_one_plus_exp
from ppl_models.kernels.products import product


class OverColumns(Conditioner):
    """Inputs and outputs lie in the order of ``Heads``. ``reads`` and ``writes`` give their columns."""

    def __init__(self, columns: Sequence[Column], design: dict[str, Any], prior: Params) -> None:
        super().__init__()
        self.columns, self.prior, self.n_components, device = (
            columns,
            prior,
            design["n_components"],
            prior["mean"].device,
        )
        self.heads, self.window, self.dropout = (
            Heads(columns, prior, "row"),
            design["window"] or len(columns),
            design["dropout"],
        )
        self.sizes = torch.tensor([len(column.categories) for column in columns], device=device)
        self.orders, self.own_heads = torch.tensor(design["orders"], device=device), dict[int, Heads]()
        self.places = self.orders.argsort(1)
        read = [size if column.kind == "categorical" else 1 for column, size in zip(columns, self.sizes.tolist())]
        widths = torch.tensor(read, device=device)[self.heads.order]
        self.reads = self.heads.order.repeat_interleave(widths)
        self.writes = self.heads.order.repeat_interleave(
            widths.where(self.sizes[self.heads.order] > 0, 3 * self.n_components)
        )
        self.inputs_of, self.outputs_of = (_spans(owners, len(columns)) for owners in (self.reads, self.writes))
        spread = torch.linspace(-1, 1, self.n_components + 2)[1:-1] * 1.5
        bumps = torch.cat([0 * spread, spread, 0 * spread - 0.5]).repeat(self.heads.counts[3])
        self.offset = nn.Parameter(torch.cat([self.heads.resting()[: sum(self.heads.widths[:2])].float().cpu(), bumps]))
        self.row_numbers = self.walk_numbers = 4 * len(self.writes) + sum(design["hidden"])

    def _bumps(self, out: Tensor, floor: Tensor) -> Bumps:
        logits, means, log_sd = out.unflatten(-1, (3, -1)).unbind(-2)
        return Bumps(logits.log_softmax(-1), means, log_sd.clamp(-30, 30).exp().hypot(floor))

    def log_cells(self, out: Tensor, cells: Tensor) -> Tensor:
        """Of each cell, in the order of ``Heads``, given all the outputs."""
        heads, terms = self.heads, []
        logits, states, bumps = (out + self.offset).tensor_split([heads.widths[0], sum(heads.widths[:2])], -1)
        coins, dice, _, reals = cells.split(heads.counts, -1)
        terms.append(coins * logits - log_one_plus_exp(logits))
        if heads.sizes:
            terms.append(
                States(pad(states, (0, 1), value=-math.inf)[..., heads.entries].log_softmax(-1)).log_prob(dice)
            )
        if n_real := heads.counts[3]:
            mixtures = self._bumps(bumps.unflatten(-1, (n_real, -1)), heads.get_buffer("floor")[:, None])
            terms.append(mixtures.log_prob(reals) - heads.unit[-n_real:].log().to(reals))
        return torch.cat(terms, -1) if len(terms) > 1 else terms[0]

    def heads_of(self, j: int) -> Heads:
        if j not in self.own_heads:
            prior = {name: self.prior[name][j : j + 1] for name in ("mean", "scale", "min_sd")}
            self.own_heads[j] = Heads(self.columns[j : j + 1], prior, "row")
        return self.own_heads[j]

    def cell(self, j: int, out: Tensor) -> Any:
        """Column j's distribution in the data's units, given its own outputs."""
        out = out + self.offset[self.outputs_of[j]]
        if self.columns[j].categories:
            return States(out.log_softmax(-1)) if self.columns[j].kind == "categorical" else States.of(out)
        heads = self.heads_of(j)
        log_weights, means, sd = self._bumps(out.double(), heads.get_buffer("floor").double())
        return Bumps(log_weights, heads.shift + heads.unit * means, heads.unit * sd)

    def features_of(self, j: int, values: Tensor) -> Tensor:
        heads = self.heads_of(j)
        return heads.features(heads.read(values[:, None], self.offset.dtype), False)

    def outputs(self, features: Tensor, member: int) -> Tensor:
        raise NotImplementedError

    def log_joint(self, x: Tensor, member: int) -> Tensor:
        seen = self.heads.read(x, self.offset.dtype)
        return self.log_cells(self.outputs(self.thinned(self.heads.features(seen, False)), member), seen.cells).sum(-1)

    def thinned(self, features: Tensor) -> Tensor:
        return nn.functional.dropout(features, self.dropout, self.training)


def _spans(owners: Tensor, n: int) -> list[slice]:
    columns, lengths = (part.tolist() for part in owners.unique_consecutive(return_counts=True))
    spans = dict(zip(columns, itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(lengths)]))))
    return [spans[j] for j in range(n)]


class _Sums(Walk):
    """A first layer's running sums, and the inputs so far. ``read(j, sums, features)`` gives column j's outputs."""

    def __init__(
        self, net: OverColumns, n: int, weights: Tensor, bias: Tensor, read: Any, leaving: dict[int, int]
    ) -> None:
        self.net, self.weights, self.read, self.leaving = net, weights, read, leaving
        self.sums, self.features = bias.repeat(n, 1), bias.new_zeros(n, len(net.reads))

    def cell(self, j: int) -> Any:
        return self.net.cell(j, self.read(self.net.outputs_of[j], self.sums, self.features))

    def absorb(self, j: int, values: Tensor) -> None:
        net, own, features = self.net, self.net.inputs_of[j], self.net.features_of(j, values)
        if net.is_orderless:
            shown = (~values.isnan()).to(features)[:, None]
            features = features * shown
            self.sums = self.sums.addmm(shown, self.weights[len(net.reads) + j, None])
        self.features[:, own] = features
        self.sums = self.sums.addmm(features, self.weights[own])
        if j in self.leaving:
            old = net.inputs_of[self.leaving[j]]
            self.sums = self.sums.addmm(self.features[:, old].clone(), self.weights[old], alpha=-1)

    def select(self, rows: Tensor) -> None:
        self.sums, self.features = self.sums[rows], self.features[rows]


class Shared(OverColumns):
    """NADE: every column reads the same hidden layer, to which the columns before it have added their weights."""

    def __init__(self, columns: Sequence[Column], design: dict[str, Any], prior: Params) -> None:
        super().__init__(columns, design, prior)
        (hidden,), places = design["hidden"], self.places[0]
        # The weights lie in the order of the places, as the kernel reads them.
        self.by_place, by_output = (places[owners].argsort(stable=True) for owners in (self.reads, self.writes))
        self.input_rows, self.output_rows = self.by_place.argsort(), by_output.argsort()
        starts = (
            pad(places[owners].bincount().cumsum(0), (1, 0)).cpu().numpy() for owners in (self.reads, self.writes)
        )
        self.layout = *starts, self.window
        self.weights = nn.Parameter(torch.randn(len(self.reads), hidden) * min(0.3, len(self.reads) ** -0.5))
        self.readers = nn.Parameter(torch.randn(len(self.writes), hidden) * 0.1 / hidden**0.5)
        self.bias = nn.Parameter(0.1 * torch.randn(hidden))

    def outputs(self, features: Tensor, member: int) -> Tensor:
        out = nade.outputs(features.index_select(1, self.by_place), self.weights, self.bias, self.readers, self.layout)
        return out.index_select(1, self.output_rows)

    def walk(self, n: int, member: int) -> Walk:
        order, readers = self.orders[0].tolist(), self.readers[self.output_rows]
        leaving = dict(zip(order[self.window :], order))
        return _Sums(
            self,
            n,
            self.weights[self.input_rows],
            self.bias,
            lambda own, sums, _: sums.relu() @ readers[own].T,
            leaving,
        )


class Masked(OverColumns):
    """MADE: each hidden unit covers a stretch of places, and feeds only what may see all of it.

    Inputs also feed the outputs directly. With no hidden layer, that is the fully visible sigmoid belief network.
    """

    def __init__(self, columns: Sequence[Column], design: dict[str, Any], prior: Params) -> None:
        super().__init__(columns, design, prior)
        sizes, rng, width = [len(self.reads), *design["hidden"]], np.random.default_rng(0), len(columns)
        self.layers = nn.ModuleList(Dense(*pair) for pair in itertools.pairwise(sizes))
        self.readers = nn.Parameter(
            torch.randn(len(self.writes), sizes[-1] * bool(self.layers)) * 0.1 / sizes[-1] ** 0.5
        )
        self.direct, self.stretches = nn.Parameter(torch.zeros(len(self.writes), len(self.reads))), []
        self.masks: dict[tuple, list[Tensor]] = {}
        for _ in self.orders:
            lasts = [rng.permutation(size) * max(width - 1, 1) // size for size in sizes[1:]]
            reach = [rng.integers(self.window, size=len(last)) if self.window < width else last for last in lasts]
            self.stretches.append([torch.tensor(np.stack([last - back, last])) for last, back in zip(lasts, reach)])

    def _masked(self, member: int) -> tuple[list[Tensor], Tensor, Tensor]:
        """The hidden layers' weights, the readers and the direct weights, under one ordering."""
        if (key := (member, self.offset.dtype)) not in self.masks:
            first, last = self.places[member][self.reads], self.places[member][self.writes]
            inputs, outputs = torch.stack([first, first]), torch.stack([last - self.window, last - 1])
            chain = [inputs, *(part.to(first) for part in self.stretches[member])]
            pairs = [
                *itertools.pairwise(chain),
                (chain[-1] if self.layers else inputs[:, :0], outputs),
                (inputs, outputs),
            ]
            self.masks[key] = [((b[0, :, None] <= a[0]) & (a[1] <= b[1, :, None])).to(self.offset) for a, b in pairs]
        *hidden, readers, direct = self.masks[key]
        return (
            [layer.get_parameter("weight") * mask for layer, mask in zip(self.layers, hidden)],
            self.readers * readers,
            self.direct * direct,
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"masks": {}}

    def _hidden(self, sums: Tensor, weights: list[Tensor]) -> Tensor:
        for layer, own in zip(list(self.layers)[1:], weights[1:]):
            sums = product(sums.relu(), own.T, layer.get_parameter("bias"))
        return sums.relu()

    def outputs(self, features: Tensor, member: int) -> Tensor:
        weights, readers, direct = self._masked(member)
        out = product(features, direct.T)
        if weights:
            out = out + product(
                self._hidden(product(features, weights[0].T, self.layers[0].get_parameter("bias")), weights), readers.T
            )
        return out

    def walk(self, n: int, member: int) -> Walk:
        weights, readers, direct = self._masked(member)
        first, bias = (
            (weights[0].T, self.layers[0].get_parameter("bias")) if weights else (direct[:0].T, self.offset[:0])
        )

        def read(own: slice, sums: Tensor, features: Tensor) -> Tensor:
            return (
                self._hidden(sums, weights) @ readers[own].T
                + (features.clone() if torch.is_grad_enabled() else features) @ direct[own].T
            )

        return _Sums(self, n, first, bias, read, {})


class Orderless(OverColumns):
    """One network that predicts every column from any others, which a mask marks (Uria et al. 2014)."""

    is_orderless = True

    def __init__(self, columns: Sequence[Column], design: dict[str, Any], prior: Params) -> None:
        super().__init__(columns, design, prior)
        sizes = [len(self.reads) + len(columns), *design["hidden"], len(self.writes)]
        self.layers = nn.ModuleList(Dense(*pair) for pair in itertools.pairwise(sizes))
        nn.init.zeros_(self.layers[-1].get_parameter("bias"))

    def _rest(self, sums: Tensor, own: slice) -> Tensor:
        if len(self.layers) == 1:
            return sums[:, own]
        for layer in list(self.layers)[1:-1]:
            sums = layer(sums.relu())
        return product(
            sums.relu(), self.layers[-1].get_parameter("weight")[own].T, self.layers[-1].get_parameter("bias")[own]
        )

    def given(self, seen: Seen, shown: Tensor) -> Tensor:
        """All the outputs, from the cells that are ``shown``."""
        features, mask = self.thinned(self.heads.features(seen, False)), shown.to(self.offset)
        return self._rest(self.layers[0](torch.cat([features * mask[:, self.reads], mask], 1)), slice(None))

    def guess(self, x: Tensor) -> Tensor:
        """An unbiased estimate of the mean ``log_joint`` over all orderings, from one pass."""
        seen = ~x.isnan()
        count, ranks = seen.sum(1, keepdim=True), (torch.rand_like(x) + ~seen).argsort(1).argsort(1)
        shown = ranks < (torch.rand_like(x[:, :1]) * count).floor()
        read = self.heads.read(x, self.offset.dtype)
        terms = self.log_cells(self.given(read, shown), read.cells)
        asked = (seen & ~shown)[:, self.heads.order]
        return (terms * asked).sum(1) * count[:, 0] / asked.sum(1).clamp(min=1)

    def log_joint(self, x: Tensor, member: int) -> Tensor:
        """The ordering skips a row's gaps."""
        walk, total = self.walk(len(x), member), x.new_zeros(len(x))
        for j in self.orders[member].tolist():
            total = total + walk.cell(j).log_prob(x[:, j].nan_to_num()).where(~x[:, j].isnan(), 0.0)
            walk.absorb(j, x[:, j])
        return total

    def walk(self, n: int, member: int) -> Walk:
        weights, bias = (self.layers[0].get_parameter(name) for name in ("weight", "bias"))
        return _Sums(self, n, weights.T.contiguous(), bias, lambda own, sums, _: self._rest(sums, own), {})
