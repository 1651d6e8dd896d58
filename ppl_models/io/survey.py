"""A few rows that stand for a partitioned table when its columns are typed and models are raced."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_models.io.sequences import joined
from ppl_models.io.tables import Table, take_rows

_MOST_LABELS, _HEAD = 4096, 1000
_GOLDEN = (5**0.5 - 1) / 2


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
    """``table`` is an even sample, together with the rows that show what a sample would miss.

    Each row holds a ticket between 0 and 1, and the sample is those under one cutoff. So every row has the same chance,
    whatever the partitions' sizes and the order in which they are joined.
    """

    table: Table
    tickets: np.ndarray
    cutoff: float
    size: int  # the most rows in the sample
    with_labels: bool  # whether numbers may be categories

    @classmethod
    def of(cls, table: Table, seed: int, size: int, with_labels: bool) -> "Survey":
        tickets = np.random.default_rng(seed).random() + _GOLDEN * np.arange(table.n)  # evenly spread along any stretch
        return cls(table, tickets - np.floor(tickets), 1.0, size, with_labels)

    @property
    def is_drawn(self) -> np.ndarray:
        """Which rows are the sample. The others would distort any frequency."""
        return self.tickets < self.cutoff

    def thinned(self, size: int) -> "Survey":
        if self.table.n <= size:
            return self
        cutoff = min(self.cutoff, float(np.partition(self.tickets, size)[size]))
        keep = self.tickets < cutoff
        for j in range(self.table.width):
            keep[_telling(self.table.series(j), self.with_labels)] = True
        return self._replace(table=take_rows(self.table, keep), tickets=self.tickets[keep], cutoff=cutoff)

    def joined(self, other: "Survey") -> "Survey":
        table, tickets = joined([self.table, other.table]), np.concatenate([self.tickets, other.tickets])
        return self._replace(table=table, tickets=tickets, cutoff=min(self.cutoff, other.cutoff)).thinned(self.size)
