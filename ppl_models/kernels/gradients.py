"""Derivatives for compiled recursions that know their own gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_STEP = 1e-5


class _Slopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Callable, slopes: Callable, outer: Tensor, *inputs: Tensor) -> tuple:
        ctx.values, ctx.slopes = values, slopes
        ctx.save_for_backward(outer, *inputs)
        return tuple(slopes(outer.detach(), *(one.detach() for one in inputs)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *ways: Tensor) -> tuple:
        outer, *inputs = (one.detach() for one in ctx.saved_tensors)
        step = _STEP / (max(float(way.abs().max()) for way in ways) or 1.0)
        up, down = ([one + side * way for one, way in zip(inputs, ways)] for side in (step, -step))
        bends = [(a - b) / (2 * step) for a, b in zip(ctx.slopes(outer, *up), ctx.slopes(outer, *down))]
        along = (ctx.values(*up) - ctx.values(*down)) / (2 * step) if ctx.needs_input_grad[2] else None
        return None, None, along, *bends


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Callable, slopes: Callable, *inputs: Tensor) -> Tensor:
        ctx.functions = values, slopes
        ctx.save_for_backward(*inputs)
        return values(*(one.detach() for one in inputs))

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple:
        return None, None, *_Slopes.apply(*ctx.functions, *outer, *ctx.saved_tensors)


def with_gradient(values: Callable[..., Tensor], slopes: Callable[..., Any], *inputs: Tensor) -> Tensor:
    """``values(*inputs)``, differentiable twice.

    ``slopes(outer, *inputs)`` gives the gradient of ``outer @ values`` in each input. Second derivatives are its
    central differences, which suits inputs that have no unit, such as log probabilities.
    """
    return _Values.apply(values, slopes, *inputs)


def safe_log(probs: Tensor) -> Tensor:
    """``probs.log()``, whose gradient at an exact zero is zero."""
    return probs.where(probs > 0, 1.0).log().where(probs > 0, -torch.inf)
