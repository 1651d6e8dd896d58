"""How a user's data become the arguments of their model."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyro
from torch import Tensor

from ppl_models.io.columns import Column
from ppl_models.io.detect import declared_types, detect_schema
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table, TensorTable
from ppl_models.kernels.rows import Rows
from ppl_models.models.user.structure import Structure

KINDS = ("real", "categorical", "binary", "count")


def reshaped(rows: Any, shape: Sequence[int]) -> Any:
    return rows.reshape(len(rows), *shape) if shape[1:] else rows


def detect(table: Table, column_types: Any, weights: np.ndarray | None) -> Schema:
    """Numbers reach the model as they are, and other labels as their positions in sorted order."""
    numeric = ("integer", "floating", "mixed-integer-float", "empty")
    if table.numbers(list(range(table.width))) is not None:
        kinds = dict.fromkeys(table.names, "real")
    else:
        kinds = {
            name: "real" for j, name in enumerate(table.names) if pd.api.types.infer_dtype(table.series(j)) in numeric
        }
    return detect_schema(
        table, KINDS, kinds | dict(declared_types(column_types, table, KINDS, "PyroModel")), weights, "PyroModel"
    )


def all_columns(schemas: Sequence[Schema]) -> list[Column]:
    """The columns of X, then those of y, which get a name if they have none."""
    x, *others = schemas
    return [
        *x.columns,
        *(c if y.named else replace(c, name="y" if y.flat else f"y_{c.name}") for y in others for c in y.columns),
    ]


def candidates(tables: Sequence[Table], schemas: Sequence[Schema], x: Tensor) -> list[Structure]:
    """The ways to call the model. A tensor is passed as it is; other inputs in whichever dtype the model accepts."""
    shapes, options = [], []
    for table, schema, cells in zip(tables, schemas, x.split([len(schema.columns) for schema in schemas], 1)):
        shapes.append([] if table.flat else list(table.row_shape or [len(schema.columns)]))
        whole = not (cells > cells.floor()).any()
        options.append(
            [table.dtypes[0]] if isinstance(table, TensorTable) else ["float64", "float32", *["int64"] * whole]
        )
    filler = x[:: 1 + len(x) // 4096].nanmedian(0).values
    filler = filler.where(~filler.isnan(), x.nanmedian(0).values if filler.isnan().any() else filler).nan_to_num()
    return [Structure(shapes, list(dtypes), filler.tolist(), len(x)) for dtypes in itertools.product(*options)]


def unweighted(rows: Rows) -> Rows:
    """Each row as many times as it counts, for a fit that keeps something for each row."""
    if (rows.weights % 1 != 0).any():
        raise ValueError("This model keeps values for each row, so sample_weight must be whole numbers.")
    x = rows.x.repeat_interleave(rows.weights.long(), 0)
    return Rows(x, x.new_ones(len(x)))


def without_sites(model: Callable, names: list[str]) -> Callable:
    return pyro.poutine.block(model, hide=names) if names else model
