"""Matrix products in single precision."""

import torch
from torch import Tensor

_WORTH_THE_CALL = 2**21  # multiplications
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b + bias`` for a matrix ``b``.

    On the CPU torch sends float32 products to MKL, which on AMD processors runs at half the speed of oneDNN.
    """
    plain = torch.is_grad_enabled() and (
        a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    )
    if plain or not (
        _HAS_ONEDNN and a.is_cpu and a.dtype == torch.float32 and a.numel() * b.shape[1] > _WORTH_THE_CALL
    ):
        return torch.nn.functional.linear(a, b.T, bias)
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
