"""The ways in which users pass sequences, as one table of steps, and the way back out to each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_models.io.columns import Column, preview
from ppl_models.io.tables import Table, as_table


def _characters(text: str) -> np.ndarray:
    return np.array(list(text), object)


def is_sequence(item: Any) -> bool:
    return isinstance(item, str | list | tuple | range) or len(getattr(item, "shape", ())) > 0


def is_nested_rows(X: Any) -> bool:
    """Whether ``X`` is a list of equally long lists of single values, as a table's ``tolist`` gives."""
    is_nested = isinstance(X, list) and all(isinstance(row, list | tuple) and len(row) == len(X[0]) > 0 for row in X)
    return is_nested and bool(X) and np.ndim(X[0][0]) == 0


def joined(pieces: Sequence) -> Table:
    """The steps of all the pieces."""
    if len(pieces) > 1 and all(isinstance(piece, str) for piece in pieces):
        pieces = ["".join(pieces)]
    if len(pieces) > 1 and all(
        type(piece) is np.ndarray and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces
    ):
        pieces = [np.concatenate(pieces)] if len({piece.dtype for piece in pieces}) == 1 else pieces
    first, *others = tables = [as_table(_characters(piece) if isinstance(piece, str) else piece) for piece in pieces]
    if not others:
        return first
    for i, table in enumerate(others, 1):
        if (
            table.container != first.container
            or (table.width != 1 and set(table.names) != set(first.names))
            or table.width != first.width
        ):
            raise ValueError(
                f"All sequences must be alike, but the first is {first.container} with {preview(first.names)}"
                f" and number {i} is {table.container} with {preview(table.names)}."
            )
    if first.container == "pandas":
        frames = [table.source.set_axis(first.names, axis=1) if table.flat else table.source for table in tables]
        return type(first)(pd.concat(frames, ignore_index=True), first.flat)
    if first.container == "polars":
        import polars

        return type(first)(polars.concat([table.source for table in tables], how="diagonal_relaxed"), first.flat)
    numeric = all(table.source.dtype.kind in "fiub" for table in tables)
    cells = np.concatenate([table.source for table in tables], dtype=None if numeric else object)
    return (
        as_table(torch.from_numpy(cells[:, 0] if first.flat else cells))
        if first.container == "torch"
        else Table(cells, first.flat)
    )


class SequenceTable(Table):
    """The steps of one or more sequences. A result comes back with one part for each sequence.

    ``stacked`` is the user's array or frame if its first axis runs over the sequences.
    """

    def __init__(self, pieces: Any, is_list: bool, stacked: Any = None) -> None:
        self.pieces, self.is_list, self.stacked, self.source = pieces, is_list, stacked, None
        self.lengths = np.array([len(piece) for piece in pieces], np.int64)
        if not self.lengths.all():
            raise ValueError(f"Sequence {self.lengths.argmin()} is empty. A sequence needs at least one step.")
        self.is_text = any(isinstance(piece, str) for piece in pieces)
        self.steps = steps = joined(pieces if stacked is None else [np.reshape(pieces, (-1, *np.shape(pieces)[2:]))])
        self.n, self.width, self.flat, self.names, self.dtypes = (
            steps.n,
            steps.width,
            steps.flat,
            steps.names,
            steps.dtypes,
        )
        self.container, self.named = "torch" if isinstance(stacked, torch.Tensor) else steps.container, steps.named

    def series(self, j: int) -> pd.Series:
        return self.steps.series(j)

    def numbers(self, positions: list[int]) -> np.ndarray | None:
        return self.steps.numbers(positions)

    def _restacked(self, values: np.ndarray, like_input: bool) -> Any:
        values = values.reshape(len(self.lengths), -1, *values.shape[1:])
        if isinstance(self.stacked, pd.DataFrame) and like_input:
            return pd.DataFrame(values, self.stacked.index, self.stacked.columns).infer_objects()
        return as_table(self.stacked[0]).beside(values, None) if isinstance(self.stacked, torch.Tensor) else values

    def _split(self, values: np.ndarray, function: Callable[[Any, np.ndarray], Any]) -> Any:
        ends = self.lengths.cumsum().tolist()
        parts = [function(piece, values[end - len(piece) : end]) for piece, end in zip(self.pieces, ends)]
        return parts if self.is_list else parts[0]

    def replaced(self, columns: Mapping[int, Column], values: np.ndarray, only_gaps: bool) -> Any:
        def one(piece: Any, own: np.ndarray) -> Any:
            if isinstance(piece, str):
                return "".join(columns[0].decode(own[:, 0]))
            table = as_table(piece)
            if table.named and table.width > 1:  # frames may list their columns in different orders
                return table.replaced({table.positions[self.names[j]]: c for j, c in columns.items()}, own, only_gaps)
            return table.replaced(columns, own, only_gaps)

        if self.stacked is not None:
            return self._restacked(self.steps.replaced(columns, values, only_gaps), like_input=True)
        return self._split(values, one)

    def beside(self, values: np.ndarray, names: Any) -> Any:
        if self.stacked is not None:
            return self._restacked(values, like_input=False)
        is_plain = self.container == "numpy"
        return self._split(values, lambda piece, own: own if is_plain else as_table(piece).beside(own, names))

    def only(self, keep: np.ndarray) -> "SequenceTable":
        """The sequences where ``keep`` is true."""
        pieces = [piece for piece, kept in zip(self.pieces, keep) if kept]
        return SequenceTable(pieces, self.is_list, self.stacked)

    def labels(self, y: Any) -> Table:
        """``y`` as one column, with an entry for each step. In a list, None stands for a sequence with no label."""
        several = self.is_list or self.stacked is not None
        pieces = list(y) if several else [y]
        if len(pieces) == len(self.lengths):
            pieces = [[None] * n if piece is None else piece for piece, n in zip(pieces, self.lengths)]
        if not all(map(is_sequence, pieces)) or [len(piece) for piece in pieces] != self.lengths.tolist():
            raise ValueError(
                "y must give each step of each sequence its state, or a gap. To pass several sequences, put them in a "
                "list rather than giving their lengths."
            )
        columns = [as_table(_characters(piece) if isinstance(piece, str) else piece).series(0) for piece in pieces]
        return as_table(pd.concat([column.astype(object) for column in columns], ignore_index=True))


def as_sequences(X: Any, one_column: bool, tokens: bool) -> SequenceTable:
    """Wrap one sequence, a list of them, or an array whose first axis runs over them.

    Args:
        one_column: whether a step is one value, so that the rows of a matrix are sequences.
        tokens: whether a list of strings is one sequence of tokens, rather than several of characters.
    """
    if isinstance(X, SequenceTable):
        return X
    if isinstance(X, list | tuple):
        if not X:
            raise ValueError("X is empty. Pass a sequence, or a list of them.")
        nested = [is_sequence(item) and not (tokens and isinstance(item, str)) for item in X]
        if all(nested):
            return SequenceTable(X, is_list=True)
        if any(is_one and not isinstance(item, str) for is_one, item in zip(nested, X)):
            raise ValueError("X mixes sequences with single values. Pass one sequence, or a list of sequences.")
    shape: tuple = getattr(X, "shape", ())
    if len(shape) == 3 or (one_column and len(shape) == 2):
        cells = X.numpy(force=True) if isinstance(X, torch.Tensor) else X.to_numpy() if hasattr(X, "to_numpy") else X
        return SequenceTable(cells, is_list=False, stacked=X)
    if not is_sequence(X):
        raise TypeError(f"X must be a sequence or a list of them, not a {type(X).__name__}.")
    return SequenceTable([X], is_list=False)
