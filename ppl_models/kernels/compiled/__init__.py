"""Numba kernels for float64 arrays on the CPU.

Each is called through the module of the same name one level up, which also holds its plain torch twin.
Numba's cache does not notice an edit to a helper in another file: delete this folder's ``__pycache__`` after one.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from torch import Tensor

# No ``parallel=True``: the kernels release the interpreter lock and ``kernels.chunks`` runs them on ordinary threads,
# which is safe when users fit from several threads or fork afterwards.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}


def kernel(function: Any, **options: Any) -> Any:
    """Compiled code is cached beside the package, or else in the user's cache folder, or else not at all."""
    try:
        return numba.njit(function, cache=True, **_OPTIONS, **options)
    except RuntimeError:  # neither can be written to
        return numba.njit(function, **_OPTIONS, **options)


# For a kernel that makes no array. Counting references to those it passes on would treble the time of a short step.
bare_kernel = partial(kernel, _nrt=False)


def serves(*tensors: Tensor) -> bool:
    """Whether the compiled route applies: the tensors are on the CPU and need no gradient."""
    return all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors)


def array(tensor: Tensor, *shape: Any) -> np.ndarray:
    """A C-ordered view of ``tensor``, reshaped if a shape is given. It copies only a strided tensor."""
    values = np.ascontiguousarray(tensor.numpy())
    return values.reshape(shape) if shape else values
