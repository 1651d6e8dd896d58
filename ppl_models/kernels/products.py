"""Matrix products for training."""

from typing import Any

import torch
from torch import Tensor

from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled.products import add_chosen_rows

_WORTH_THE_CALL = 2**21  # multiplications
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b + bias`` for a matrix ``b``.

    On the CPU torch sends float32 products to MKL, which on AMD processors runs at half the speed of oneDNN.
    """
    if not (_HAS_ONEDNN and a.is_cpu and a.numel() * b.shape[1] > _WORTH_THE_CALL) or b.dtype == torch.float64:
        return torch.nn.functional.linear(a, b.T, bias)
    if torch.is_autocast_enabled("cpu"):
        a, b, bias = a.bfloat16(), b.T.bfloat16().T, None if bias is None else bias.bfloat16()
    return _Product.apply(a, b, bias) if torch.is_grad_enabled() else _by_onednn(a, b, bias)


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.dtype == torch.bfloat16:  # which goes to oneDNN anyway
        return torch.nn.functional.linear(a, b.T, bias)
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b)
        return _by_onednn(a, b, bias)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple:
        (a, b), needs, flat = ctx.saved_tensors, ctx.needs_input_grad, outer[0].reshape(-1, outer[0].shape[-1])
        return (
            product(outer[0], b.T) if needs[0] else None,
            product(flat.T, a.reshape(len(flat), -1)).T if needs[1] else None,  # laid out as a layer's weight is
            flat.sum(0) if needs[2] else None,
        )


def marked_product(marks: Tensor, table: Tensor, shares: Tensor, start: Tensor, is_sparse: bool) -> Tensor:
    """``marks @ table + outer(shares, start)`` for marks of 0 and 1. If few are 1, it only adds up the marked rows."""
    if not (is_sparse and serves(marks, table)):
        return product(marks, table).addr_(shares, start)
    out = table.new_empty(len(marks), table.shape[1])
    add_chosen_rows(marks.numpy(), array(table), shares.numpy(), start.numpy(), out.numpy())
    return out


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself. Elsewhere that is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
