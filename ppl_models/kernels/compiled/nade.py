"""NADE's outputs and their gradient, from one running sum for each row.

Inputs and outputs are sorted by the place of their column in the ordering. Place i has the inputs from ``inputs[i]``
and the outputs from ``outputs[i]`` up to those of the next place. It sees the ``window`` places before it.
"""

from typing import Any

import numpy as np

from ppl_models.kernels.compiled import bare_kernel, kernel

_ROWS = 8  # at a time, so that each line of weights is fetched once for all of them


@bare_kernel
def _add(target: np.ndarray, source: np.ndarray, times: Any) -> None:
    for h in range(len(target)):
        target[h] += times * source[h]


@bare_kernel
def _pass(sums: Any, x: Any, weights: Any, inputs: Any, place: int, window: int, sign: Any) -> None:
    """Add a place's inputs to the sums and drop those that leave the window; or with the sign -1 undo that."""
    for own in range(place, max(place - window - 1, -1), -window):
        for f in range(inputs[own], inputs[own + 1]):
            for row in range(len(x)):
                if x[row, f] != 0:
                    _add(sums[row], weights[f], x[row, f] * (sign if own == place else -sign))


@kernel
def forward(x: Any, weights: Any, bias: Any, readers: Any, layout: Any, out: Any, sums: Any) -> None:
    """Fill ``out``, and leave each row's last running sum in ``sums``."""
    (inputs, outputs, window), zero = layout, bias.dtype.type(0)
    for start in range(0, len(x), _ROWS):
        own, cells = sums[start : start + _ROWS], x[start : start + _ROWS]
        for row in range(len(own)):
            for h in range(len(bias)):
                own[row, h] = bias[h]
        for place in range(len(inputs) - 1):
            for o in range(outputs[place], outputs[place + 1]):
                reader = readers[o]
                for row in range(len(own)):
                    total, running = zero, own[row]
                    for h in range(len(reader)):
                        total += reader[h] * (running[h] if running[h] > zero else zero)
                    out[start + row, o] = total
            _pass(own, cells, weights, inputs, place, window, bias.dtype.type(1))


@kernel
def backward(x: Any, weights: Any, readers: Any, layout: Any, outer: Any, sums: Any, slopes: Any) -> None:
    """Walk back, undoing the ``sums``, and add to the ``slopes`` of the weights, the bias and the readers."""
    (inputs, outputs, window), (of_weights, of_bias, of_readers) = layout, slopes
    zero, one = sums.dtype.type(0), sums.dtype.type(1)
    for start in range(0, len(x), _ROWS):
        own, cells = sums[start : start + _ROWS], x[start : start + _ROWS]
        later = np.zeros_like(own)  # the slope of the running sum, over all later places
        for place in range(len(inputs) - 2, -1, -1):
            for at in range(place, max(place - window - 1, -1), -window):
                for f in range(inputs[at], inputs[at + 1]):
                    for row in range(len(own)):
                        if cells[row, f] != 0:
                            _add(of_weights[f], later[row], cells[row, f] * (one if at == place else -one))
            _pass(own, cells, weights, inputs, place, window, -one)
            for o in range(outputs[place], outputs[place + 1]):
                reader, of_reader = readers[o], of_readers[o]
                for row in range(len(own)):
                    slope, running, total = outer[start + row, o], own[row], later[row]
                    for h in range(len(reader)):
                        active = slope if running[h] > zero else zero
                        of_reader[h] += active * running[h]
                        total[h] += active * reader[h]
        for row in range(len(own)):
            _add(of_bias, later[row], one)
