"""The verbs on data that come a partition at a time."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ppl_models.io.detect import NotAVariable, empty_column
from ppl_models.io.partitions import Blocks, Distributed, Partitions, is_dask, lazily
from ppl_models.io.schema import Schema, encode
from ppl_models.io.survey import Survey
from ppl_models.io.tables import Table, take_rows
from ppl_models.kernels.rows import LARGE
from ppl_models.kernels.spread import Spread

F = TypeVar("F", bound=Callable)
_MOST_COPIED, _MOST_SCORED = 2**25, 2**22  # cells that are encoded at once
_SURVEYED_ROWS, _HEAD = 2**14, 1000


def _needs_no_copy(X: Any) -> bool:
    return isinstance(X, np.ndarray) and X.dtype == np.float64 and X.flags.c_contiguous


def _cells(X: Any) -> int:
    return (
        math.prod(shape) if isinstance(shape := getattr(X, "shape", None), tuple) and hasattr(X, "__getitem__") else 0
    )


def partitions_of(X: Any, is_able: bool, takes_numbers: bool) -> Partitions | None:
    """How a model that ``is_able`` to fit by partitions reads ``X``, unless it takes it whole."""
    if isinstance(X, Partitions):
        return X
    if is_dask(X):
        if not is_able:
            raise TypeError(
                "A Dask collection can be fitted only by EM, with no y and no sample_weight. Call X.compute()."
            )
        return Distributed(X)
    is_large = _cells(X) > _MOST_COPIED or (isinstance(X, np.memmap) and len(X) > LARGE)
    return Blocks.of(X) if is_able and is_large and not (takes_numbers and _needs_no_copy(X)) else None


class Found(NamedTuple):
    survey: Survey
    head: Any  # the first partition's table, cut short
    sizes: dict[int, int]
    lengths: list[np.ndarray]

    def joined(self, other: "Found") -> "Found":
        return Found(
            self.survey.joined(other.survey), self.head, self.sizes | other.sizes, self.lengths + other.lengths
        )


def survey(parts: Partitions, read: Callable[[Any], Table], size: int, with_labels: bool) -> Found:
    def look(i: int, part: Any) -> Found:
        table = read(part)
        steps, lengths = getattr(table, "steps", table), [table.lengths] if hasattr(table, "lengths") else []
        head = take_rows(steps, np.arange(steps.n) < _HEAD)
        head.is_text = getattr(table, "is_text", False)  # type: ignore[attr-defined]
        own = Survey.of(steps, i, size, with_labels).thinned(min(size, 4 * size // parts.count + 64))
        return Found(own, head, {i: table.n}, lengths)

    if (found := parts.fold(look, Found.joined)) is None:
        raise ValueError("Found 0 sample(s) while a minimum of 1 is required.")
    return found


def spread(parts: Partitions, found: Found, model: Any, schema: Schema) -> Spread:
    def read(_: int, part: Any) -> Any:
        table = model._partition_table(part)
        return model._grouped(table, encode(table, schema.locate(table, type(model).__name__)))

    sizes = np.array([found.sizes.get(i, 0) for i in range(parts.count)])
    if not found.lengths:
        return Spread(parts, read, sizes, len(schema.columns))
    return Spread(parts, read, sizes, len(schema.columns), np.concatenate(found.lengths), model._divisible())


def surveyed(model: Any, parts: Partitions) -> tuple[Table, Schema, Spread]:
    """One pass for an unfitted model: rows that stand for the data, their schema, and the means to read the rest."""
    model._settings()
    found = survey(parts, model._partition_table, _SURVEYED_ROWS, model._kinds != ("real",))
    try:  # only rows in a run show a row number
        model._detect(model._given(model._surveyed_table(found.head, found.head)))
    except ValueError as error:
        if isinstance(error, NotAVariable) and pd.api.types.is_numeric_dtype(
            found.head.series(found.head.names.index(error.column))
        ):
            raise
    table = model._surveyed_table(found.survey.table, found.head)
    schema = model._detect(given := model._given(table))
    for column, is_empty in zip(schema.columns, model._encoded(given, schema).isnan().all(0)):
        if is_empty:
            raise empty_column(column.name)
    return table, schema, spread(parts, found, model, schema)


def _call(verb: Callable, model: Any, arguments: tuple, options: dict, part: Any) -> Any:
    return verb(model, part, *arguments, **options)


def _example(model: Any, X: Any) -> Any:
    """Two rows of gaps that are typed like those of a Dask frame, or of a Dask array."""
    if isinstance(X._meta, np.ndarray):
        return np.full((2, *X.shape[1:]), np.nan).astype(X.dtype) if X.dtype.kind in "fO" else np.asarray(X[:2])
    return X._meta


def by_partition(verb: F) -> F:
    """A verb that answers for each row answers lazily for a Dask collection."""

    @functools.wraps(verb)
    def answer(model: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        if not is_dask(X):
            return verb(model, X, *arguments, **options)
        model._check_fitted()
        model._check_divisible(X)
        if options.get("n_draws") or options.get("y") is not None or (arguments and verb.__name__ in _WHOLE):
            raise TypeError(f"On a Dask collection, {verb.__name__} takes neither y nor n_draws.")
        function = functools.partial(_call, getattr(type(model), verb.__name__), model, arguments, options)
        return lazily(function, X, functools.partial(_example, model, X))

    return answer  # type: ignore[return-value]


_WHOLE = ("impute", "score_samples")


def scoring_blocks(X: Any) -> Blocks | None:
    """A large table is scored in blocks, so that it is never all encoded at once."""
    return Blocks.of(X) if _cells(X) > _MOST_SCORED and not isinstance(X, Table) and hasattr(X, "__len__") else None


def total_score(model: Any, parts: Partitions) -> tuple[float, float]:
    def add_up(_: int, part: Any) -> np.ndarray:
        scores = model.score_samples(part)
        return np.array([scores.sum(), len(scores)])

    total, n = parts.fold(add_up, operator.add)
    return float(total), float(n)
