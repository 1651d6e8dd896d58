"""One view of the containers that users pass in, and the way back out to each."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from ppl_models.io.columns import Column, preview
from ppl_models.io.partitions import is_dask

_dtype_name = cache(str)  # NumPy takes microseconds to spell a dtype


@lru_cache(64, typed=True)
def _index(*names: Any) -> pd.Index:
    """pandas takes longer to make this than a small model does to answer."""
    return pd.Index(list(names))


def _are_numbers(columns: Iterable[Column]) -> bool:
    """Whether every value is its code, or its code plus a whole number."""
    return all(not column.categories or column.first_integer is not None for column in columns)


def cast(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Convert to a NumPy dtype, taking the nearest value that an integer type holds."""
    dtype = np.dtype(dtype)
    if values.dtype.kind == "f" and dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.rint(values).clip(low, np.nextafter(high + 1.0, 0))
    return values.astype(dtype, copy=False)


class Table:
    """A two-dimensional input. This class serves NumPy arrays and nested lists; subclasses serve the rest."""

    container = "numpy"
    named = False
    row_shape: tuple[int, ...] = ()  # of a row before it was flattened, if it was

    def __init__(self, source: Any, flat: bool) -> None:
        self.source, self.flat = source, flat  # flat: the user passed one column, as a vector or series
        self.n, self.width = source.shape
        if any(dtype.startswith("complex") for dtype in set(self.dtypes)):
            raise ValueError("Complex data not supported: pass the real and imaginary parts as separate columns.")

    @cached_property
    def names(self) -> list:
        return list(self.source.columns) if self.named else list(range(self.width))

    @cached_property
    def positions(self) -> dict[Any, int]:
        return {name: j for j, name in enumerate(self.names)}

    @cached_property
    def dtypes(self) -> list[str]:
        return [_dtype_name(self.source.dtype)] * self.width

    def series(self, j: int) -> pd.Series:
        values = self.source[:, j]
        return pd.Series(values.astype(np.float32) if values.dtype == np.float16 else values, copy=False)

    def numbers(self, positions: list[int]) -> np.ndarray | None:
        """These columns as one array, if their dtypes are numeric."""
        if self.source.dtype.kind not in "fiub":
            return None
        return self.source if positions == list(range(self.width)) else self.source[:, positions]

    def _out(self, values: Any) -> Any:
        return values[:, 0] if self.flat else values.reshape(self.n, *(self.row_shape or [self.width]))

    def replaced(self, columns: Mapping[int, Column], values: np.ndarray, only_gaps: bool) -> Any:
        """A copy of the input with the encoded ``values`` in these positions' gaps, or in all their cells."""
        dtype = self.source.dtype
        if any(isinstance(label, str) for column in columns.values() for label in column.categories):
            dtype = np.dtype(object)
        elif not only_gaps and dtype.kind in "iub" and not all(column.categories for column in columns.values()):
            dtype = np.dtype(float)
        is_whole = list(columns) == list(range(self.width)) and _are_numbers(columns.values())
        if is_whole and dtype.kind == "f" and dtype.itemsize <= 8:  # observed cells come through encoding unchanged
            firsts = np.array([column.first_integer or 0 for column in columns.values()])
            return self._out((values + firsts if firsts.any() else values).astype(dtype, copy=False))
        out = self.source.astype(dtype)
        for encoded, (j, column) in zip(values.T, columns.items()):
            cells = pd.isna(out[:, j]) if only_gaps else slice(None)
            out[cells, j] = cast(column.decode(encoded[cells]), dtype)
        return self._out(out)

    def beside(self, values: np.ndarray, names: Any) -> Any:
        """A result with one entry (and one name) or one row (and a list of names) for each row of the input."""
        return values

    @classmethod
    def build(cls, columns: Sequence[Column], values: np.ndarray, flat: bool, expected: bool) -> Any:
        """New rows. ``expected`` marks averages, which an integer dtype should not round."""
        dtype = np.dtype(columns[0].dtype)
        if dtype.kind in "iub" and any(c.kind == "real" or (expected and c.kind == "count") for c in columns):
            dtype = np.dtype(float)
        if _are_numbers(columns):
            firsts = np.array([column.first_integer or 0 for column in columns])
            values = values + firsts if firsts.any() else values
            if dtype.kind != "O":
                return cast(values[:, 0] if flat else values, dtype)
            values = values - firsts
        out = np.empty(values.shape, dtype)
        for j, column in enumerate(columns):
            out[:, j] = cast(column.decode(values[:, j]), dtype)
        return out[:, 0] if flat else out


class TensorTable(Table):
    container = "torch"

    def __init__(self, tensor: torch.Tensor) -> None:
        self.device, self.is_bfloat = tensor.device, tensor.dtype == torch.bfloat16
        super().__init__(*_as_matrix((tensor.float() if self.is_bfloat else tensor).numpy(force=True)))

    def replaced(self, columns: Mapping[int, Column], values: np.ndarray, only_gaps: bool) -> Any:
        out = self.beside(super().replaced(columns, values, only_gaps), None)
        return out.bfloat16() if self.is_bfloat else out

    def beside(self, values: np.ndarray, names: Any) -> Any:
        return torch.from_numpy(values).to(self.device) if values.dtype.kind in "fiub" else values

    @classmethod
    def build(cls, columns: Sequence[Column], values: np.ndarray, flat: bool, expected: bool) -> Any:
        return torch.from_numpy(super().build(columns, values, flat, expected))


def _extension_name(dtype: Any) -> str:
    """A name from which pandas can make the dtype again, or else a plain one that holds the same values."""
    if isinstance(dtype, pd.SparseDtype):
        return str(dtype.subtype)
    if isinstance(dtype, pd.ArrowDtype) and "(" in str(dtype).replace("<", "("):  # it has parameters
        return "float64" if pd.api.types.is_numeric_dtype(dtype) else "object"
    return str(dtype)


class PandasTable(Table):
    container = "pandas"
    named = True

    @cached_property
    def _dtypes(self) -> list:
        return self.source.dtypes.tolist()

    @cached_property
    def dtypes(self) -> list[str]:
        return [_dtype_name(dtype) if isinstance(dtype, np.dtype) else _extension_name(dtype) for dtype in self._dtypes]

    def series(self, j: int) -> pd.Series:
        return self.source.iloc[:, j]

    def numbers(self, positions: list[int]) -> np.ndarray | None:
        if not all(isinstance(self._dtypes[j], np.dtype) and self._dtypes[j].kind in "fiub" for j in positions):
            return None
        frame = self.source if positions == list(range(self.width)) else self.source.iloc[:, positions]
        return frame.to_numpy(np.float64)

    def _out(self, values: Any) -> Any:
        return values.iloc[:, 0] if self.flat else values

    @staticmethod
    def _typed(values: np.ndarray, dtype: Any) -> Any:
        dtype = pd.api.types.pandas_dtype(dtype)
        if dtype.kind in "fiub" and values.dtype.kind != "O":
            values = cast(values, getattr(dtype, "numpy_dtype", dtype))
        return pd.Series(values, dtype=dtype, copy=False)

    @classmethod
    def _new(cls, column: Column, encoded: np.ndarray, expected: bool) -> pd.Series:
        if column.dtype == "category" and column.categories:
            return pd.Series(pd.Categorical.from_codes(encoded.astype(int), list(column.categories), column.ordered))
        if not column.categories and (expected or column.dtype == "category") and "float" not in column.dtype.lower():
            return pd.Series(encoded)
        return cls._typed(column.decode(encoded), column.dtype)

    @property
    def _is_block(self) -> bool:
        """Whether all the columns share a NumPy dtype of floats, so that it can be treated as one array."""
        return len(set(self.dtypes)) == 1 and self.dtypes[0] in ("float64", "float32")

    def _filled(self, j: int, column: Column, encoded: np.ndarray, only_gaps: bool) -> pd.Series | None:
        old = self.series(j)
        if isinstance(old.dtype, pd.SparseDtype | pd.ArrowDtype) and str(old.dtype) != self.dtypes[j]:
            old = old.astype(self.dtypes[j]) if old.hasnans or not only_gaps else old
        gaps = old.isna().to_numpy()
        if only_gaps and not gaps.any():
            return None
        new = column.decode(encoded)
        if gaps.all() and (new.dtype.kind not in "fiu" and old.dtype.kind == "f"):  # NaN alone says nothing of type
            return pd.Series(new)
        if not only_gaps and not column.categories and old.dtype.kind != "f":
            return pd.Series(new)
        cells = gaps if only_gaps else np.ones_like(gaps)
        if isinstance(old.dtype, pd.CategoricalDtype):
            old = old.cat.add_categories([label for label in pd.unique(new[cells]) if label not in old.cat.categories])
        out = old.array.copy()
        out[cells] = self._typed(new[cells], old.dtype).array
        return pd.Series(out, dtype=old.dtype, copy=False)

    def replaced(self, columns: Mapping[int, Column], values: np.ndarray, only_gaps: bool) -> Any:
        if self._is_block and list(columns) == list(range(self.width)) and _are_numbers(columns.values()):
            cells = Table(self.source.to_numpy(), False).replaced(columns, values, only_gaps)
            return self._out(pd.DataFrame(cells, self.source.index, self.source.columns, copy=False))
        out = self.source.copy()
        for encoded, (j, column) in zip(values.T, columns.items()):
            if (new := self._filled(j, column, encoded, only_gaps)) is not None:
                out.isetitem(j, new.set_axis(out.index))
        return self._out(out)

    def beside(self, values: np.ndarray, names: Any) -> Any:
        if values.ndim == 1:
            return pd.Series(values, self.source.index, name=names, copy=False)
        return pd.DataFrame(values, self.source.index, _index(*names).copy(), copy=False)

    @classmethod
    def build(cls, columns: Sequence[Column], values: np.ndarray, flat: bool, expected: bool) -> Any:
        dtype, names = columns[0].dtype, _index(*(column.name for column in columns)).copy()
        is_plain = dtype == "float64" or (dtype in ("int64", "uint8", "bool") and all(c.categories for c in columns))
        if is_plain and all(column.dtype == dtype for column in columns) and _are_numbers(columns):
            frame = pd.DataFrame(Table.build(columns, values, False, expected), columns=names, copy=False)
        else:
            frame = pd.DataFrame({c.name: cls._new(c, encoded, expected) for c, encoded in zip(columns, values.T)})
        return frame.iloc[:, 0] if flat else frame


class PolarsTable(Table):
    """Polars is imported only once a user has passed one of its frames."""

    container = "polars"
    named = True

    @cached_property
    def dtypes(self) -> list[str]:
        return [dtype.base_type().__name__ for dtype in self.source.dtypes]

    def series(self, j: int) -> pd.Series:
        values = self.source.to_series(j)
        if self.dtypes[j] == "Enum":
            return pd.Series(pd.Categorical(values.to_numpy(), values.dtype.categories.to_list()))
        return pd.Series(values.to_numpy())

    def numbers(self, positions: list[int]) -> np.ndarray | None:
        dtypes = self.source.dtypes
        numeric = all(dtypes[j].is_float() or dtypes[j].is_integer() for j in positions)
        return self.source[:, positions].to_numpy(order="c") if numeric else None

    def _out(self, values: Any) -> Any:
        return values.to_series() if self.flat else values

    @staticmethod
    def _typed(name: str, values: np.ndarray, dtype: Any, expected: bool) -> Any:
        import polars

        series = polars.Series(name, values.tolist() if values.dtype.kind == "O" else values)
        if dtype == polars.Null or (expected and not dtype.is_float()):
            return series
        if dtype.is_integer() and series.dtype.is_float():
            return series.round().clip(*polars.select(low=dtype.min(), high=dtype.max()).row(0)).cast(dtype)
        return series.cast(dtype)

    def replaced(self, columns: Mapping[int, Column], values: np.ndarray, only_gaps: bool) -> Any:
        changed = []
        for encoded, (j, column) in zip(values.T, columns.items()):
            old = self.source.to_series(j)
            if only_gaps and old.dtype.is_float():
                old = old.fill_nan(None)
            if not only_gaps or old.has_nulls():
                new = self._typed(old.name, column.decode(encoded), old.dtype, not only_gaps and not column.categories)
                changed.append(old.cast(new.dtype).zip_with(old.is_not_null(), new) if only_gaps else new)
        return self._out(self.source.with_columns(changed))

    def beside(self, values: np.ndarray, names: Any) -> Any:
        import polars

        if values.ndim == 1:
            return polars.Series(str(names), values.tolist() if values.dtype.kind == "O" else values)
        return polars.DataFrame(values, schema=list(map(str, names)), orient="row")

    @classmethod
    def build(cls, columns: Sequence[Column], values: np.ndarray, flat: bool, expected: bool) -> Any:
        import polars

        def new(column: Column, encoded: np.ndarray) -> Any:
            dtype = getattr(polars, column.dtype)
            dtype = dtype(column.categories) if dtype == polars.Enum else polars.Null if dtype.is_decimal() else dtype
            return cls._typed(column.name, column.decode(encoded), dtype, expected and not column.categories)

        frame = polars.DataFrame([new(column, encoded) for column, encoded in zip(columns, values.T)])
        return frame.to_series() if flat else frame


CONTAINERS = {table.container: table for table in (Table, TensorTable, PandasTable, PolarsTable)}


def _as_matrix(array: np.ndarray) -> tuple[np.ndarray, bool]:
    if array.ndim not in (1, 2):
        raise ValueError(
            f"X must be a table of rows and columns, but has shape {array.shape}. "
            "Reshape your data, for example with X.reshape(len(X), -1)."
        )
    return (array[:, None], True) if array.ndim == 1 else (array, False)


def as_table(X: Any) -> Table:
    """Wrap a pandas or Polars frame or series, a tensor, an array or nested lists."""
    if isinstance(X, Table):
        return X
    if isinstance(X, pd.DataFrame | pd.Series):
        table = PandasTable(X.to_frame() if X.ndim == 1 else X, X.ndim == 1)
        if not (names := table.source.columns).is_unique:
            raise ValueError(f"Column names must be unique, but {preview(names[names.duplicated()])} repeat.")
        return table
    if type(X).__module__.startswith("polars."):
        if not hasattr(X, "shape"):
            raise TypeError("X is a lazy Polars frame: call X.collect() first.")
        return PolarsTable(X if len(X.shape) == 2 else X.to_frame(), len(X.shape) == 1)
    if isinstance(X, torch.Tensor):
        return TensorTable(X)
    if is_dask(X):
        raise TypeError(
            "This call does not take a Dask collection. Call X.compute() first, or map it over the partitions."
        )
    if scipy.sparse.issparse(X):
        raise TypeError("Sparse matrices are not supported: pass X.toarray().")
    if isinstance(X, str | Mapping) or hasattr(X, "__fspath__"):
        raise TypeError(
            f"X must be a frame, array or tensor, not a {type(X).__name__}. Load it into a DataFrame first."
        )
    if np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(float if X.dtype.kind in "fiub" else object), np.nan)
    array = np.asarray(X)
    if array.dtype.kind in "US" and not isinstance(X, np.ndarray):  # NumPy would spell NaN and numbers as text
        array = np.asarray(X, dtype=object)
    return Table(*_as_matrix(array))


def as_flat_table(X: Any) -> Table:
    """Rows of any shape, such as images, as rows of a table that gives them their shape back."""
    if getattr(X, "ndim", 0) <= 2:
        return as_table(X)
    table = as_table(X.reshape(len(X), -1))
    table.row_shape = tuple(X.shape[1:])
    return table


def take_rows(table: Table, keep: np.ndarray) -> Table:
    """The rows of ``table`` where ``keep`` is true."""
    part = copy.copy(table)
    part.source = table.source.filter(keep) if isinstance(table, PolarsTable) else table.source[keep]
    part.n = len(part.source)
    return part
