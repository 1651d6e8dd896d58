"""Matching one numbering of states to another."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def probe_rows(n_states: int) -> int:
    """How many rows it takes to tell the states apart."""
    return max(128, 16 * n_states)


def best_orders(overlaps: Tensor, fixed: Sequence[int] = ()) -> Tensor:
    """For each table of ``overlaps`` (T, own state, target state), the own state that goes to each target place."""
    tables = overlaps.mT.numpy(force=True).copy()
    tables[:, list(fixed), list(fixed)] += 1 + tables.sum((1, 2))[:, None]
    orders = tables.argmax(-1)
    for i in np.flatnonzero((np.sort(orders) != np.arange(orders.shape[1])).any(1)):  # two places want one state
        orders[i] = linear_sum_assignment(tables[i], maximize=True)[1]
    return torch.from_numpy(orders).to(overlaps.device)


def reorder(values: Tensor, orders: Tensor, axis: int) -> Tensor:
    """Apply ``orders`` (T, K) to the state axis of ``values`` (T, ...)."""
    shape = [len(orders), *[1] * (values.dim() - 1)]
    shape[axis] = -1
    return values.take_along_dim(orders.reshape(shape), axis)
