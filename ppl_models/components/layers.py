"""The networks that the neural models build when the user brings none."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ppl_models.components.base import require
from ppl_models.kernels.products import product

_CHANNELS = 32, 64


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return product(input, self.weight.T, self.bias)


def perceptron(inputs: int, hidden: Sequence[int], resting: Tensor, dropout: float = 0.0) -> nn.Sequential:
    """It starts with outputs near ``resting``. With no hidden layer it is linear."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *hidden]):
        layers += [Dense(before, after), nn.SiLU(), *[nn.Dropout(dropout)] * (dropout > 0)]
        nn.init.normal_(layers[-2 - (dropout > 0)].get_parameter("weight"), std=(1.5 / before) ** 0.5)
    last = Dense([inputs, *hidden][-1], len(resting))
    last.bias.data.copy_(resting)
    return nn.Sequential(*layers, last)


def image_layout(shape: Sequence[int]) -> tuple[int, int, int, bool]:
    """Channels, height and width; and whether the channels come last, as they do if that axis is the shorter."""
    require(
        len(shape) in (2, 3),
        f"This needs images, as an array of shape (N, H, W) or with channels, not rows of {shape}.",
    )
    if len(shape) == 2:
        return 1, shape[0], shape[1], False
    return (shape[2], shape[0], shape[1], True) if shape[2] < shape[0] else (shape[0], shape[1], shape[2], False)


class ConvEncoder(nn.Module):
    """Two strided convolutions, then a perceptron. Its input is ``planes`` flat images, one after another."""

    def __init__(self, shape: Sequence[int], planes: int, hidden: Sequence[int], resting: Tensor) -> None:
        super().__init__()
        self.channels, self.height, self.width, self.channels_last = image_layout(shape)
        sizes = itertools.pairwise([planes * self.channels, *_CHANNELS])
        self.convolutions = nn.Sequential(*(layer for a, b in sizes for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.SiLU())))
        self.rest = perceptron(_CHANNELS[1] * math.ceil(self.height / 4) * math.ceil(self.width / 4), hidden, resting)

    def forward(self, rows: Tensor) -> Tensor:
        if self.channels_last:
            rows = rows.reshape(len(rows), -1, self.height * self.width, self.channels).mT
        images = rows.reshape(len(rows), -1, self.height, self.width).contiguous(memory_format=torch.channels_last)
        return self.rest(self.convolutions(images).permute(0, 2, 3, 1).flatten(1))


class ConvDecoder(nn.Module):
    """The mirror of ``ConvEncoder``."""

    def __init__(self, inputs: int, shape: Sequence[int], hidden: Sequence[int], resting: Tensor) -> None:
        super().__init__()
        self.channels, self.height, self.width, self.channels_last = image_layout(shape)
        self.grid = math.ceil(self.height / 4), math.ceil(self.width / 4), _CHANNELS[1]
        self.first, self.bias = (
            perceptron(inputs, hidden, torch.zeros(math.prod(self.grid))),
            nn.Parameter(resting.float()),
        )
        sizes = itertools.pairwise([*_CHANNELS[::-1], len(resting) // (self.height * self.width)])
        self.convolutions = nn.Sequential(
            *(layer for a, b in sizes for layer in (nn.SiLU(), nn.ConvTranspose2d(a, b, 4, 2, 1)))
        )

    def forward(self, codes: Tensor) -> Tensor:
        images = self.convolutions(self.first(codes).unflatten(1, self.grid).permute(0, 3, 1, 2))
        images = images[..., : self.height, : self.width]
        if self.channels_last:
            images = images.unflatten(1, (-1, self.channels)).movedim(2, -1)
        return images.flatten(1) + self.bias
