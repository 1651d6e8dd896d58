"""The values that a numeric column can take: its bounds and its precision, as read off the data."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FEW_LEVELS = 10
_WALL_ROWS, _WALL_SHARE = 5, 0.02  # an extreme value that so many rows hold is a bound
_COARSE = 0.04  # share of rows on one value, above which a column's rounding matters to its density


class Grid(NamedTuple):
    """Each field has one entry for each column. A bound stands for everything beyond its edge."""

    low: Tensor
    high: Tensor
    low_edge: Tensor
    high_edge: Tensor
    per_unit: Tensor  # possible values in each unit: 1 for whole numbers, 10 for tenths, and 0 if there is no rounding
    cell: Tensor  # the width over which a value is spread; 0 where the rounding is too fine to matter

    def snap(self, x: Tensor) -> Tensor:
        """The nearest possible values."""
        rounded = ((x * self.per_unit).round() / self.per_unit).where(self.per_unit > 0, x) + 0.0
        return torch.where(x < self.low_edge, self.low, torch.where(x > self.high_edge, self.high, rounded))

    @property
    def levels(self) -> Tensor:
        """How many values a bounded column of whole numbers has; 0 for any other column."""
        return (self.high - self.low + 1).where((self.per_unit == 1) & (self.high - self.low).isfinite(), 0.0).long()


def _per_unit(values: np.ndarray) -> float:
    """The least power of ten that makes every value whole, if that is so by more than chance."""
    precision = 2e-7 if (values == values.astype(np.float32)).all() else 1e-13
    for power in range(1, 30):
        if np.abs(values).max() * 10.0**power * precision > 0.01:
            break
        scaled = values * 10.0**power
        if all((np.abs(part - np.rint(part)) <= precision * np.abs(part)).all() for part in (scaled[:50], scaled)):
            return 10.0**power
    return 0.0


def _usual_bounds(distinct: np.ndarray, counts: np.ndarray, per_unit: float) -> tuple[float, float]:
    least, most = distinct[[0, -1]]
    is_heap = counts[[0, -1]] >= max(_WALL_ROWS, _WALL_SHARE * counts.sum())
    is_scale = per_unit == 1 and len(distinct) <= FEW_LEVELS and most - least < FEW_LEVELS
    low, high = -math.inf, math.inf
    if is_heap[0] or is_scale or least == most:
        low = least
    elif least >= 0:  # zero is possible only if the data come near it
        low = 0.0 if least * per_unit <= 10 else 1 / per_unit
    if is_heap[1] or (is_scale and least > 0) or least == most:
        high = most
    elif most <= 0:
        high = 0.0
    elif least >= 0:  # a share or a percentage
        high = next((whole for whole in (1.0, 100.0) if 0.9 * whole <= most <= whole and least < 0.8 * whole), high)
    return low, high


def column_grid(values: np.ndarray, is_whole: bool, bounds: tuple) -> list[float]:
    """The fields of ``Grid`` for a column's observed ``values``. A bound that is None is read off them."""
    distinct, counts = np.unique(values, return_counts=True)
    per_unit = 1.0 if is_whole else 0.0 if (distinct == np.rint(distinct)).all() else _per_unit(distinct)
    usual = _usual_bounds(distinct, counts, per_unit)
    low, high = (found if given is None else float(given) for found, given in zip(usual, bounds))
    if per_unit:
        low, high = np.ceil(low * per_unit - 1e-6) / per_unit, np.floor(high * per_unit + 1e-6) / per_unit
        low, high = min(low, distinct[0]), max(high, distinct[-1])
    if low == high:
        return [low, high, low + 0.5, math.inf, 1.0 * is_whole, 0.0]
    if per_unit:
        margins = [0.5 / per_unit] * 2
    else:  # halfway to the nearest other value
        margins = [np.abs(distinct[distinct != bound] - bound).min(initial=np.inf) / 2 for bound in (low, high)]
        margins = [min(margin, (high - low) / 2) for margin in np.nan_to_num(margins, posinf=1.0)]
    is_coarse = per_unit and counts.max() > max(1, _COARSE * len(values))
    return [low, high, low + margins[0], high - margins[1], per_unit, 1 / per_unit if is_coarse else 0.0]


UNBOUNDED = [-math.inf, math.inf, -math.inf, math.inf, 0.0, 0.0]
