"""NADE's outputs. ``kernels.compiled.nade`` states the layout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.compiled import array
from ppl_models.kernels.compiled import nade as compiled


def plain_outputs(x: Tensor, weights: Tensor, bias: Tensor, readers: Tensor, layout: tuple) -> Tensor:
    """It holds rows times inputs times hidden units."""
    inputs, outputs, window = layout
    running = torch.nn.functional.pad((x[..., None] * weights).cumsum(1), (0, 0, 1, 0))
    places = np.arange(len(inputs) - 1).repeat(np.diff(outputs))
    sums = running[:, inputs[places]] - running[:, inputs[(places - window).clip(0)]] + bias
    return (sums.relu() * readers).sum(-1)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, bias: Tensor, readers: Tensor, layout: tuple) -> Tensor:
        out, ctx.sums = x.new_empty(len(x), len(readers)), x.new_empty(len(x), len(bias))
        compiled.forward(
            *(array(part.detach()) for part in (x, weights, bias, readers)), layout, out.numpy(), ctx.sums.numpy()
        )
        ctx.save_for_backward(x, weights, bias, readers)
        ctx.layout = layout
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple:
        x, weights, _, readers = (array(part.detach()) for part in ctx.saved_tensors)
        slopes = tuple(torch.zeros_like(part, memory_format=torch.contiguous_format) for part in ctx.saved_tensors[1:])
        compiled.backward(
            x, weights, readers, ctx.layout, array(outer[0]), ctx.sums.numpy().copy(), tuple(map(array, slopes))
        )
        return None, *slopes, None


def outputs(x: Tensor, weights: Tensor, bias: Tensor, readers: Tensor, layout: tuple) -> Tensor:
    """``readers[o] @ relu(bias + the inputs that output o sees @ weights)``, shape (N, outputs)."""
    if x.is_cpu and not x.requires_grad:
        return _Outputs.apply(x, weights, bias, readers, layout)
    return plain_outputs(x, weights, bias, readers, layout)
