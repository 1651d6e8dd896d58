"""A few rows that stand for a partitioned table when its columns are typed."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_models.io.sequences import joined
from ppl_models.io.tables import Table, take_rows

_MOST_LABELS, _HEAD = 4096, 1000


def _telling(values: pd.Series, with_labels: bool) -> list:
    """The rows that hold a column's extremes, its first fraction and, if it has few, each of its values."""
    found, is_number, head = [], values.dtype.kind in "fiub", values[:_HEAD]
    if is_number:
        numbers = np.ascontiguousarray(values.to_numpy(float, na_value=np.nan))
        if np.isnan(low := np.fmin.reduce(numbers)):
            return []
        high, fractions = np.fmax.reduce(numbers), numbers > np.floor(numbers)
        found = [(numbers == low).argmax(), (numbers == high).argmax(), fractions.argmax()]
        if not with_labels or (distinct := head.nunique()) > _HEAD // 2:
            return found
        values = head if distinct == high - low + 1 and not fractions.any() else values  # it has them all
    return found + np.flatnonzero(~values.duplicated().to_numpy())[:_MOST_LABELS].tolist()


class Survey(NamedTuple):
    """``table`` is an even sample of ``n`` rows, together with the rows that show what a sample would miss."""

    n: int
    table: Table
    size: int  # of the sample
    with_labels: bool  # whether numbers may be categories

    def thinned(self, size: int) -> "Survey":
        if self.table.n <= size:
            return self
        keep = np.zeros(self.table.n, bool)
        keep[((np.arange(size) + np.random.default_rng(self.n).random(size)) * self.table.n / size).astype(int)] = True
        for j in range(self.table.width):
            keep[_telling(self.table.series(j), self.with_labels)] = True
        return self._replace(table=take_rows(self.table, keep))

    def joined(self, other: "Survey") -> "Survey":
        n = self.n + other.n
        tables = [part.thinned(max(1, self.size * part.n // n)).table for part in (self, other)]
        return self._replace(n=n, table=joined(tables))
