"""The factor algebra: one step multiplies two tables and may sum a variable out. Its derivative gives the marginals.

``values`` holds every node's table, starting at ``where[node]``. As a vector it serves one row of evidence, and as a
matrix of eight columns it serves eight at once. ``kernels.compiled.elimination`` lays out the steps.
"""

import math
from typing import Any

import numpy as np
from numba.extending import overload

from ppl_models.kernels.compiled import bare_kernel
from ppl_models.kernels.compiled.lanes import load8, store8, where_positive8


def _load(values: Any, i: int) -> Any: ...
def _store(values: Any, i: int, value: Any) -> None: ...
def _if_positive(values: Any, i: int, value: Any) -> Any: ...


@overload(_load, strict=False, jit_options={"_nrt": False})
def _load_by_type(values: Any, i: Any) -> Any:
    return (lambda values, i: values[np.uint64(i)]) if values.ndim == 1 else lambda values, i: load8(values, i, 0)


@overload(_store, strict=False, jit_options={"_nrt": False})
def _store_by_type(values: Any, i: Any, value: Any) -> Any:
    def single(values: Any, i: Any, value: Any) -> None:
        values[np.uint64(i)] = value

    return single if values.ndim == 1 else lambda values, i, value: store8(values, i, 0, value)


@overload(_if_positive, strict=False, jit_options={"_nrt": False})
def _if_positive_by_type(values: Any, i: Any, value: Any) -> Any:
    if values.ndim == 1:
        return lambda values, i, value: value if values[np.uint64(i)] > 0 else 0.0
    return lambda values, i, value: where_positive8(load8(values, i, 0), value)


@bare_kernel
def _corner(step: np.ndarray, offsets: np.ndarray, a: int, b: int, outer: int, state: int) -> tuple[int, int]:
    at = np.uint64(step[7] + 2 * outer)
    return a + offsets[at] + state * step[3], b + offsets[at + np.uint64(1)] + state * step[4]


@bare_kernel
def operands(step: np.ndarray, offsets: np.ndarray, entry: int, state: int) -> tuple[int, int]:
    """The entries of the two operands that meet in an entry of the result, for a state of the summed variable."""
    inner = step[5] + 2 * (entry % step[6])
    return _corner(step, offsets, offsets[inner], offsets[inner + 1], entry // step[6], state)


@bare_kernel
def multiply(values: Any, step: np.ndarray, offsets: np.ndarray, a: int, b: int, out: int) -> None:
    inner, n = offsets[step[5] :], step[6]
    for outer in range(step[8]):
        for state in range(step[2]):
            (left, right), first = _corner(step, offsets, a, b, outer, state), out + outer * n
            for i in range(n):
                term = _load(values, left + inner[np.uint64(2 * i)]) * _load(
                    values, right + inner[np.uint64(2 * i + 1)]
                )
                _store(values, first + i, term + _load(values, first + i) if state else term)


@bare_kernel
def differentiate(
    values: Any, slopes: Any, step: np.ndarray, offsets: np.ndarray, a: int, b: int, out: int, scale: int
) -> None:
    """Pass the result's slopes on to the operands. ``values[scale]`` is what the result was multiplied by."""
    inner, n, factor = offsets[step[5] :], step[6], _load(values, scale)
    for outer in range(step[8]):
        first = out + outer * n
        for i in range(first, first + n):  # the slope at a zero can overflow, and is never needed
            _store(slopes, i, _if_positive(values, i, _load(slopes, i) * factor))
        for state in range(step[2]):
            left, right = _corner(step, offsets, a, b, outer, state)
            for i in range(n):
                p, q, slope = (
                    left + inner[np.uint64(2 * i)],
                    right + inner[np.uint64(2 * i + 1)],
                    _load(slopes, first + i),
                )
                _store(slopes, p, _load(slopes, p) + slope * _load(values, q))
                _store(slopes, q, _load(slopes, q) + slope * _load(values, p))


@bare_kernel
def add_logs(
    values: np.ndarray, step: np.ndarray, offsets: np.ndarray, a: int, b: int, out: int, maximise: bool
) -> None:
    """``multiply`` for tables of logarithms. It may take the largest term in place of the sum."""
    inner, n = offsets[step[5] :], step[6]
    for outer in range(step[8]):
        for state in range(step[2]):
            (left, right), first = _corner(step, offsets, a, b, outer, state), out + outer * n
            for i in range(n):
                term = values[left + inner[2 * i]] + values[right + inner[2 * i + 1]]
                if state:
                    term, less = max(term, values[first + i]), min(term, values[first + i])
                    if not maximise and less > term - 37:
                        term += math.log1p(math.exp(less - term))
                values[first + i] = term


@bare_kernel
def share_out(
    values: np.ndarray, shares: np.ndarray, step: np.ndarray, offsets: np.ndarray, a: int, b: int, out: int
) -> None:
    """``differentiate`` for tables of logarithms, whose slopes are posterior probabilities."""
    inner, n = offsets[step[5] :], step[6]
    for outer in range(step[8]):
        for state in range(step[2]):
            (left, right), first = _corner(step, offsets, a, b, outer, state), out + outer * n
            for i in range(n):
                if shares[first + i] != 0:
                    p, q, share = left + inner[2 * i], right + inner[2 * i + 1], shares[first + i]
                    if step[2] > 1:
                        share *= math.exp(values[p] + values[q] - values[first + i])
                    shares[p] += share
                    shares[q] += share
