"""A table in a file, which is read a block of rows at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from ppl_models.io.columns import Column, preview

BLOCK_CELLS, _TYPING_BLOCKS = 2**19, 8
Fill = Callable[[pd.DataFrame], pd.DataFrame]


class Reading(NamedTuple):
    """What a user may say about a file, where it cannot be told from the file."""

    sheet: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    missing: Sequence[str] | None = None  # the spellings of a gap, besides an empty cell
    labels: frozenset[str] = frozenset()  # a model's categories, in lower case, which never mark a row of totals


class Block(NamedTuple):
    cells: pd.DataFrame  # as the file has them, indexed by line number
    source: Any  # whatever the format needs to write them again


class Sheet(ABC):
    names: list[str]
    line = "row"  # what the format calls one

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading

    def error(self, message: str, line: Any = None) -> ValueError:
        return ValueError(f"{self.path}{'' if line is None else f', {self.line} {line}'}: {message}")

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """At least one."""

    @abstractmethod
    def guessed(self, cells: pd.DataFrame, declared: Mapping[str, str]) -> pd.DataFrame:
        """Every column as numbers or labels, for training."""

    @abstractmethod
    def _as(self, cells: pd.Series, column: Column) -> pd.Series: ...

    @abstractmethod
    def write_filled(self, file: BinaryIO, columns: Sequence[Column], fill: Fill) -> None:
        """Copy the file, with the gaps in these columns as ``fill`` fills them."""

    @staticmethod
    @abstractmethod
    def write(file: BinaryIO, path: Path, frames: Iterable[pd.DataFrame], like: Any) -> None: ...

    def find(self, name: Any) -> str:
        """The file's name for a column. It may differ in letter case and spacing."""

        def bare(text: Any) -> str:
            return " ".join(str(text).casefold().split())

        found = [own for own in self.names if own == str(name)] or [
            own for own in self.names if bare(own) == bare(name)
        ]
        if len(found) != 1:
            raise self.error(f"there is no column {name!r}. The columns are {preview(self.names, 30)}.")
        return found[0]

    def frames(self, declared: Mapping[str, str]) -> Iterator[pd.DataFrame]:
        """The table, indexed by line number. A very large one comes in several frames, typed like the first."""
        blocks = (block.cells for block in self.blocks())
        cells = pd.concat(itertools.islice(blocks, _TYPING_BLOCKS))
        if cells.empty:
            raise self.error("there are no rows under the header.")
        first = self.guessed(cells, declared)
        kinds = {name: "real" if values.dtype.kind in "fiu" else "categorical" for name, values in first.items()}
        yield first
        del cells, first
        yield from (
            self.guessed(cells, kinds | {k: v for k, v in declared.items() if v == "ignore"}) for cells in blocks
        )

    def carried(self, block: Block, target: type["Sheet"]) -> pd.DataFrame:
        """The block's cells, as a file of the ``target`` format should hold those that no model reads."""
        return block.cells

    def typed(self, cells: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
        """A model's columns, as it takes them."""
        return pd.DataFrame({column.name: self._as(cells[self.find(column.name)], column) for column in columns})

    def changes(self, block: Block, columns: Sequence[Column], fill: Fill) -> Iterator[tuple[str, np.ndarray, Any]]:
        """For each column with gaps: its name in the file, the positions of those in the block, and their values."""
        before = self.typed(block.cells, columns)
        after = fill(before)
        for column in columns:
            if len(gaps := np.flatnonzero(before[column.name].isna())):
                yield self.find(column.name), gaps, after[column.name].iloc[gaps]

    def unseen(self, cells: pd.Series, line: Any, column: Column) -> ValueError:
        return self.error(
            f"column {cells.name!r} holds {str(cells[line])!r}, a category that the model has not seen. It knows "
            f"{preview(column.categories)}. Correct or empty the cell, or fit again.",
            line,
        )
