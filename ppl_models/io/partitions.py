"""Data that come a partition at a time: a memory map, a very large table, or a Dask array, frame or bag."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

BLOCK_CELLS = 2**21
_FAN_IN = 8  # results that one task of a cluster combines


def is_dask(X: Any) -> bool:
    return hasattr(type(X), "__dask_graph__") and hasattr(X, "to_delayed")


def _combined(combine: Callable, *results: Any) -> Any:
    found = [result for result in results if result is not None]
    return reduce(combine, found) if found else None


def _visited(function: Callable, i: int, part: Any) -> Any:
    return function(i, part) if len(part) else None


class Partitions(ABC):
    count: int

    @abstractmethod
    def fold(self, function: Callable[[int, Any], Any], combine: Callable, only: Sequence[int] | None = None) -> Any:
        """Combine ``function`` of each partition's number and rows, in order. Empty ones and None are skipped."""


class Blocks(Partitions):
    """Partitions that this process reads in turn."""

    def __init__(self, read: Callable[[int], Any], count: int) -> None:
        self.read, self.count = read, count

    @classmethod
    def of(cls, X: Any) -> "Blocks":
        step = max(256, BLOCK_CELLS * len(X) // int(np.prod(X.shape)))
        return cls(lambda i: getattr(X, "iloc", X)[i * step : (i + 1) * step], -(-len(X) // step))

    def fold(self, function: Callable[[int, Any], Any], combine: Callable, only: Sequence[int] | None = None) -> Any:
        total = None
        for i in range(self.count) if only is None else only:
            total = _combined(combine, total, _visited(function, i, self.read(i)))
        return total


def _whole_rows(X: Any) -> Any:
    return (
        X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
        if hasattr(X, "rechunk") and max(X.numblocks[1:], default=1) > 1
        else X
    )


def _shared(value: Any) -> Any:
    """One copy in the graph, however many tasks take it."""
    import dask

    return dask.delayed(value, name=f"ppl-models-{uuid.uuid4().hex}", traverse=False)


class Distributed(Partitions):
    """Tasks hold no state, so Dask can run one again when a worker dies."""

    def __init__(self, X: Any) -> None:
        parts = _whole_rows(X).to_delayed()
        self.parts = list(parts.ravel() if isinstance(parts, np.ndarray) else parts)
        self.count = len(self.parts)

    def fold(self, function: Callable[[int, Any], Any], combine: Callable, only: Sequence[int] | None = None) -> Any:
        import dask

        visit, join, shared = dask.delayed(_visited), dask.delayed(_combined), _shared(function)
        level = [visit(shared, int(i), self.parts[i]) for i in (range(self.count) if only is None else only)]
        while len(level) > 1:
            level = [join(combine, *level[i : i + _FAN_IN]) for i in range(0, len(level), _FAN_IN)]
        return level[0].compute(optimize_graph=False)


def _answer(part: Any, function: Callable) -> Any:
    return function(part)


def _answers(part: Any, function: Callable) -> list:
    return list(function(sequences)) if (sequences := list(part)) else []


def lazily(function: Callable[[Any], Any], X: Any, example: Callable[[], Any]) -> Any:
    """``function`` of each partition of a Dask collection, as another. ``example`` gives a few rows like its own."""
    shared = _shared(function)
    if not hasattr(X, "ndim"):  # a bag
        return X.map_partitions(_answers, shared)
    like = function(example())
    if isinstance(like, pd.DataFrame | pd.Series):
        return X.map_partitions(_answer, shared, meta=like.iloc[:0], enforce_metadata=False)
    if not hasattr(X, "rechunk"):
        return X.map_partitions(_answer, shared, meta=like[:0])
    X, axes = _whole_rows(X), {"drop_axis": list(range(1, X.ndim)), "new_axis": list(range(1, like.ndim))}
    return X.map_blocks(_answer, shared, chunks=(X.chunks[0], *like.shape[1:]), meta=like[:0], **axes)
