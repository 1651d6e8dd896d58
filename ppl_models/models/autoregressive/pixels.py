"""PixelRNN's networks (van den Oord, Kalchbrenner and Kavukcuoglu 2016), over whole images and one pixel at a time.

Images are (height, width, rows, features). Features are dealt in turn to the colour channels, and a feature at the
pixel being predicted may see only its own channel's and earlier ones'.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ppl_models.components.base import Params
from ppl_models.components.layers import image_layout
from ppl_models.distributions.autoregressive import Conditioner, Walk
from ppl_models.distributions.conditionals import States
from ppl_models.kernels.products import product

_REACH = 3  # of the first convolution, which is 7 by 7
_NEIGHBOURS = [(row, column) for row in range(_REACH + 1) for column in range(2 * _REACH + 1)][
    : _REACH * (2 * _REACH + 2) + 1
]


class _Masked(nn.Linear):
    """The channel of each input and output decides what is joined. An input of channel -1 is from an earlier pixel."""

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        super().__init__(len(inputs), len(outputs))
        self.register_buffer("mask", (inputs <= outputs[:, None]).float(), persistent=False)

    def masked(self) -> Tensor:
        return (self.weight * self.get_buffer("mask")).T

    def forward(self, input: Tensor) -> Tensor:
        return product(input, self.masked(), self.bias)


def _lstm(gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    take, keep, show, new = gates.sigmoid().chunk(4, -1)
    memory = torch.addcmul(keep * memory, take, 2 * new - 1)  # a tanh, from the same sigmoid
    return show * memory.tanh(), memory


class _RowLayer(nn.Module):
    """Each row's state comes from three neighbours in the row above, so a pixel sees a triangle."""

    def __init__(self, channel: Tensor, inner: Tensor, n_channels: int) -> None:
        super().__init__()
        self.into = _Masked(torch.cat([0 * channel - 1, channel]), inner.repeat(4))
        self.across, self.out = nn.Linear(3 * len(inner), 4 * len(inner), bias=False), _Masked(inner, channel)

    def from_above(self, state: Tensor) -> Tensor:
        wide = pad(state, (0, 0, 0, 0, 1, 1))
        return product(torch.cat([wide[:-2], state, wide[2:]], -1), self.across.weight.T)

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        gates, states = self.into(torch.cat([pad(features, (0, 0, 0, 0, 1, 0))[:, :-1], features], -1)), []
        state = memory = gates.new_zeros(*gates.shape[1:-1], self.out.in_features)
        for row in gates.unbind(0):
            state, memory = _lstm(row + self.from_above(state), memory)
            states.append(state)
        return features + self.out(torch.stack(states))


class _DiagonalLayer(nn.Module):
    """Two LSTMs sweep the diagonals, from the top left and the top right. Each state follows the ones beside and above.

    The second is read one row down. It also takes the pixels themselves, or the last of a row would go unseen.
    """

    def __init__(self, channel: Tensor, inner: Tensor, n_channels: int) -> None:
        super().__init__()
        self.into, self.out = _Masked(channel, inner.repeat(4)), _Masked(inner, channel)
        self.into_mirror = nn.Linear(len(channel) + n_channels, 4 * len(inner))
        self.across = nn.Parameter(torch.randn(2, 2 * len(inner), 4 * len(inner)) / len(inner) ** 0.5)

    def mirror_gates(self, features: Tensor, image: Tensor) -> Tensor:
        return product(torch.cat([features, image], -1), self.into_mirror.weight.T, self.into_mirror.bias)

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        (height, width, n), states = features.shape[:3], []
        places = torch.arange(height * width, device=features.device)
        order = (places // width + places % width).argsort(stable=True)
        sizes = [n * min(step, height, width, height + width - step) for step in range(1, height + width)]
        mirrored = order + width - 1 - 2 * (order % width)
        features, image = features.flatten(0, 1), image.flatten(0, 1)
        gates = torch.stack([self.into(features[order]), self.mirror_gates(features[mirrored], image[mirrored])])
        state = memory = gates.new_zeros(2, 0, self.out.in_features)
        for step, own in enumerate(gates.flatten(1, 2).split(sizes, 1)):
            drop, size = n * (step >= width), own.shape[1]  # from here on, each diagonal starts one row lower
            both, memory = pad(state, (0, 0, n - drop, n)), pad(memory, (0, 0, -drop, size + drop - memory.shape[1]))
            state, memory = _lstm(
                own.baddbmm(torch.cat([both[:, :size], both[:, n : n + size]], -1), self.across), memory
            )
            states.append(state)
        first, second = torch.cat(states, 1).unflatten(1, (-1, n)).unbind(0)
        lowered = pad(second[mirrored.argsort()], (0, 0, 0, 0, width, -width))
        return (features + self.out(first[order.argsort()] + lowered)).unflatten(0, (height, width))


class Pixels(Conditioner):
    is_replayable = True

    def __init__(self, shape: tuple[int, ...], design: dict[str, Any], prior: Params) -> None:
        super().__init__()
        self.channels, self.height, self.width, channels_last = image_layout(shape)
        self.levels, size, device = design["levels"], design["hidden"][0], prior["mean"].device
        columns = torch.arange(len(prior["mean"]), device=device)
        self.orders = (columns if channels_last else columns.reshape(self.channels, -1).T.flatten())[None]
        self.sizes, self.places = torch.full_like(columns, self.levels), self.orders[0].argsort().tolist()
        own, inner, channel = (torch.arange(k) % self.channels for k in (self.channels, size, 2 * size))
        earlier = torch.full(((len(_NEIGHBOURS) - 1) * (self.channels + 1),), -1)
        patch = torch.cat([earlier, own + 1, earlier[:1]])  # a channel does not see itself
        self.first = _Masked(patch, channel)
        layer = _RowLayer if design["kind"] == "row" else _DiagonalLayer
        self.layers = nn.ModuleList(layer(channel, inner, self.channels) for _ in design["hidden"])
        self.outputs, wide = (
            1 if self.levels == 2 else self.levels,
            torch.arange(2 * size * (1 if self.levels == 2 else 2)) % self.channels,
        )
        self.middle, self.last = _Masked(channel, wide), _Masked(wide, own.repeat_interleave(self.outputs))
        if self.levels > 2:
            self.bumps, self.guess = _Masked(wide, own.repeat_interleave(2)), _Masked(patch, own)
            for leaf in (*self.bumps.parameters(), *self.guess.parameters()):
                nn.init.zeros_(leaf)
            for neighbour in ((_REACH, _REACH - 1), (_REACH - 1, _REACH)):  # start between the pixels beside and above
                self.guess.weight.data[own, _NEIGHBOURS.index(neighbour) * (self.channels + 1) + own] = 0.5
        self.row_numbers = self.height * self.width * (16 * size + 3 * self.channels * self.outputs)
        self.walk_numbers = 2 * len(columns) + 6 * self.width * size * len(self.layers) + 4 * self.levels

    def scaled(self, values: Tensor) -> Tensor:
        return (values * (2 / (self.levels - 1)) - 1).to(self.first.weight)

    def logits(self, hidden: Tensor, patch: Tensor, pixel: Any) -> Tensor:
        """Each channel's logits, shape (..., channels, outputs). ``pixel`` applies a masked layer.

        A softmax has to learn that near levels are alike, so it is added to a bump whose place and width are predicted.
        """
        hidden = pixel(self.middle, hidden.relu()).relu()
        logits = pixel(self.last, hidden).unflatten(-1, (self.channels, -1))
        if self.levels == 2:
            return logits
        place, log_width = pixel(self.bumps, hidden).unflatten(-1, (self.channels, 2, 1)).unbind(-2)
        place = place / 10 + pixel(self.guess, patch)[..., None]
        distances = (self.scaled(torch.arange(self.levels, device=hidden.device)) - place) * (2 - log_width).clamp(
            max=7
        ).exp()
        return logits - 2.5 * distances.square().log1p()

    def conditionals(self, cells: Tensor) -> Tensor:
        """The logits for images (height, width, rows, channels). A plane of ones tells the border from grey."""
        image = self.scaled(cells)
        framed = pad(pad(image, (0, 1), value=1.0), (0, 0, 0, 0, _REACH, _REACH, _REACH, 0))
        patch = torch.cat([framed[i : i + self.height, j : j + self.width] for i, j in _NEIGHBOURS], -1)
        features = self.first(patch)
        for layer in self.layers:
            features = layer(features, image)
        return self.logits(features, patch, lambda layer, inputs: layer(inputs))

    def log_joint(self, x: Tensor, member: int) -> Tensor:
        cells = x[:, self.orders[0]].reshape(len(x), self.height, self.width, -1).permute(1, 2, 0, 3)
        logits = self.conditionals(cells).to(self.first.weight)
        if self.levels == 2:
            return (cells.to(logits) * logits[..., 0] - softplus(logits[..., 0], threshold=35)).sum((0, 1, 3))
        return States(logits.log_softmax(-1)).log_prob(cells).sum((0, 1, 3))

    def walk(self, n: int, member: int) -> Walk:
        return _Raster(self, n)


class _Raster(Walk):
    """For each layer it keeps the states of the row above, and the inputs and states of this row so far."""

    def __init__(self, net: Pixels, n: int) -> None:
        self.net, self.layers = net, list[Any](net.layers)
        self.weights = {layer: layer.masked() for layer in net.modules() if isinstance(layer, _Masked)}
        self.image = net.first.weight.new_zeros(net.height + _REACH, net.width + 2 * _REACH, n, net.channels + 1)
        self.image[_REACH:, _REACH:-_REACH, :, -1] = 1
        blank = self.image.new_zeros(net.width, n, self.layers[0].out.in_features)
        # State and memory in the row above, then the mirror sweep's state or else the gates that they lead to.
        self.above = [
            [blank, blank, blank if isinstance(layer, _DiagonalLayer) else blank.repeat(1, 1, 4)]
            for layer in self.layers
        ]
        self.row: list[list[tuple[Tensor, ...]]] = [[] for _ in self.layers]
        self.pending: list[tuple[Tensor, ...]] = []

    def _pixel(self, layer: Any, inputs: Tensor) -> Tensor:
        return torch.addmm(layer.bias, inputs, self.weights[layer])

    def cell(self, j: int) -> States:
        net, (pixel, channel) = self.net, divmod(self.net.places[j], self.net.channels)
        i, k = divmod(pixel, net.width)
        patch = self.image[i : i + _REACH + 1, k : k + 2 * _REACH + 1].permute(2, 0, 1, 3).flatten(1)
        features, self.pending = self._pixel(net.first, patch := patch[:, : net.first.in_features]), []
        for layer, (states, memories, extra), row in zip(self.layers, self.above, self.row):
            left = row[-1] if row else (0 * features, 0 * states[0], 0 * states[0])
            if isinstance(layer, _RowLayer):
                state, memory = _lstm(
                    self._pixel(layer.into, torch.cat([left[0], features], 1)) + extra[k], memories[k]
                )
            else:
                gates = self._pixel(layer.into, features).addmm(torch.cat([states[k], left[1]], 1), layer.across[0])
                state, memory = _lstm(gates, left[2])
            self.pending.append((features, state, memory))
            features = features + self._pixel(layer.out, state if isinstance(layer, _RowLayer) else state + extra[k])
        return States.of(net.logits(features, patch, self._pixel)[:, channel])

    def absorb(self, j: int, values: Tensor) -> None:
        net, (pixel, channel) = self.net, divmod(self.net.places[j], self.net.channels)
        i, k = divmod(pixel, net.width)
        self.image = self.image.clone() if torch.is_grad_enabled() else self.image
        self.image[i + _REACH, k + _REACH, :, channel] = net.scaled(values)
        if channel == net.channels - 1:  # nothing at a pixel sees its last channel, so its states are final
            for row, found in zip(self.row, self.pending):
                row.append(found)
            if k == net.width - 1:
                self._next_row(self.image[i + _REACH, _REACH:-_REACH, :, :-1])

    def _next_row(self, pixels: Tensor) -> None:
        for layer, above, row in zip(self.layers, self.above, self.row):
            features, above[0], above[1] = map(torch.stack, zip(*row))
            row.clear()
            if isinstance(layer, _RowLayer):
                above[2] = layer.from_above(above[0])
                continue
            state, memory, found = 0 * above[0][0], 0 * above[0][0], []
            for gates, upper in zip(layer.mirror_gates(features, pixels).flip(0), above[2].flip(0)):
                state, memory = _lstm(gates.addmm(torch.cat([upper, state], 1), layer.across[1]), memory)
                found.append(state)
            above[2] = torch.stack(found[::-1])

    def select(self, rows: Tensor) -> None:
        self.image = self.image[:, :, rows]
        self.above = [[part[:, rows] for part in above] for above in self.above]
        self.row = [[tuple(part[rows] for part in found) for found in row] for row in self.row]
