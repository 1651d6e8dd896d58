"""What a model knows about its table, and the translation between that table and a tensor."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.io.columns import LARGEST, Column, label_from_json, label_to_json, preview
from ppl_models.io.tables import CONTAINERS, Table

_BLOCK = 2**16  # cells checked at a time


@dataclass(frozen=True)
class Schema:
    """The modelled columns in the order of the tensor, and the shape of the table that they came from."""

    columns: tuple[Column, ...]
    names: tuple  # every column of the training table, ignored ones included
    container: str = "numpy"
    flat: bool = False
    row_shape: tuple[int, ...] = ()  # of a row that is an image or another array

    @property
    def named(self) -> bool:
        return CONTAINERS[self.container].named

    @property
    def kinds(self) -> dict[Any, str]:
        """Each column's type, in the form that ``column_types`` takes."""
        return dict.fromkeys(self.names, "ignore") | {column.name: column.kind for column in self.columns}

    def __repr__(self) -> str:
        return f"Schema({self.kinds})"

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {column.name: j for j, column in enumerate(self.columns)}

    def index(self, name: Any) -> int:
        """The position of a column in the tensor."""
        if not isinstance(name, Hashable) or name not in self._positions:
            raise ValueError(f"The model has no column {name!r}. Its columns are {preview([*self._positions], 30)}.")
        return self._positions[name]

    def locate(self, table: Table, owner: str, without: int | None = None) -> dict[int, Column]:
        """Find the modelled columns in ``table``: by name if both sides have names, else by position.

        The column at position ``without`` in the tensor is not looked for.
        """
        ours, theirs = ([side for side in one.row_shape if side > 1] for one in (self, table))
        if ours and theirs and ours != theirs:
            raise ValueError(f"X has rows of shape {table.row_shape}, but {owner} was fitted to {self.row_shape}.")
        same = table.width == len(self.columns) == len(self.names) and without is None
        if same and not (table.named and self.named and tuple(table.names) != self.names):
            return dict(enumerate(self.columns))
        wanted = [column for j, column in enumerate(self.columns) if j != without]
        names = list(self.names)
        if table.flat and len(names) == table.width and len(wanted) == 1:
            return {0: wanted[0]}
        if table.named and self.named:
            names = table.names
        elif without is not None and table.width == len(names) - 1:
            names.remove(self.columns[without].name)
        elif table.width != len(names):
            hint = " Reshape your data with X.reshape(1, -1) if it is a single row." if table.flat else ""
            raise ValueError(
                f"X has {table.width} features, but {owner} is expecting {len(names)} features as input.{hint}"
            )
        positions = {name: j for j, name in enumerate(names)}
        if absent := [column.name for column in wanted if column.name not in positions]:
            raise ValueError(f"X lacks the columns {preview(absent)}. Add them, filled with NaN if they are unknown.")
        return {positions[column.name]: column for column in wanted}

    @cached_property
    def is_discrete(self) -> bool:
        return all(column.kind != "real" for column in self.columns)

    def decode(self, x: Tensor, expected: bool = False) -> Any:
        """New rows, in the container and dtypes of the training table."""
        rows = CONTAINERS[self.container].build(self.columns, x.numpy(force=True), self.flat, expected)
        return rows.reshape(len(x), *self.row_shape) if self.row_shape else rows

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [column.to_json() for column in self.columns],
            "names": [label_to_json(name) for name in self.names],
            "container": self.container,
            "flat": self.flat,
            "row_shape": list(self.row_shape),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Schema":
        columns, names = map(Column.from_json, fields["columns"]), map(label_from_json, fields["names"])
        container, row_shape = CONTAINERS[fields["container"]].container, tuple(fields["row_shape"])
        return cls(tuple(columns), tuple(names), container, bool(fields["flat"]), row_shape)


def _encode_block(table: Table, columns: dict[int, Column], by_row: bool) -> np.ndarray | None:
    """Encode numeric columns all at once. Anything that needs a lookup or an error message gives None."""
    real = all(column.kind in ("real", "integer") for column in columns.values())
    integers = not real and all(column.first_integer is not None for column in columns.values())
    numbers = table.numbers(list(columns)) if real or integers else None
    if numbers is None or not numbers.size:
        return None
    if real:
        if numbers.dtype != np.float64 or not (
            numbers.flags.c_contiguous or (numbers.flags.f_contiguous and not by_row)
        ):
            source, numbers, step = numbers, np.empty(numbers.shape), max(256, _BLOCK // len(columns))
            for start in range(0, table.n, step):  # a frame is stored by column, and transposes faster in blocks
                numbers[start : start + step] = source[start : start + step]
        if np.einsum("i,i", *[numbers.ravel("K")] * 2) < LARGEST**2:  # one pass settles it, unless there are gaps
            return numbers
        return None if max(np.fmax.reduce(numbers, None), -np.fmin.reduce(numbers, None)) > LARGEST else numbers
    step = max(1, _BLOCK // len(columns))
    firsts = np.tile([float(column.first_integer or 0) for column in columns.values()], (min(step, table.n), 1))
    sizes = np.tile([float(len(column.categories)) for column in columns.values()], (len(firsts), 1))
    out = np.empty(numbers.shape)
    for start in range(0, table.n, step):
        codes = out[start : start + step]
        np.subtract(numbers[start : start + step], firsts[: len(codes)], out=codes)
        if ((codes < 0) | (codes >= sizes[: len(codes)]) | (codes > np.floor(codes))).any():
            return None
    return out


def encode(table: Table, columns: dict[int, Column], by_row: bool = True) -> Tensor:
    """These columns as a float64 tensor on the CPU. It may share memory with the input, so never write to it.

    Unless it must be stored ``by_row``, a frame of floats is not copied.
    """
    out = _encode_block(table, columns, by_row)
    if out is None:
        out = np.empty((table.n, len(columns)))
        for target, (j, column) in zip(out.T, columns.items()):
            target[:] = column.encode(table.series(j))
    return torch.from_numpy(out) if out.flags.writeable else torch.from_dlpack(out)
