"""Excel workbooks, through openpyxl."""

import datetime
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd

from ppl_models.io.columns import Column, preview
from ppl_models.io.sheets.base import Block, Fill, Reading, Sheet
from ppl_models.io.sheets.layout import Laid, Record

_MOST_ROWS = 2**20 - 1


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel keeps
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _width(sheet: Any) -> int:
    return max((len(row) - row.count(None) for row in sheet.iter_rows(max_row=200, values_only=True)), default=0)


def _put(cell: Any, value: Any) -> Any:
    """Text stays text, even if it starts like a formula. So does a number with more digits than Excel keeps."""
    from openpyxl.utils.exceptions import IllegalCharacterError

    if isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) > 15:
        value = str(value)
    try:
        cell.value = None if pd.isna(value) else value
    except (IllegalCharacterError, ValueError):
        raise ValueError(f"Excel cannot hold the cell {value!r}. Write a .csv or .parquet file instead.") from None
    if isinstance(value, str):
        cell.data_type = "s"
    return cell


class Excel(Laid):
    is_streamed = False  # in one block, a column has one type

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        book = self._open(read_only=True, data_only=True)
        try:
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" or reading.sheet]
            for sheet in shown:
                sheet.reset_dimensions()
            widths = {sheet.title: _width(sheet) for sheet in shown if reading.sheet in (None, sheet.title)}
            chosen = [title for title, width in widths.items() if width >= np.clip(max(widths.values()), 1, 2)]
            if len(chosen) != 1:  # a sheet of notes, in one column, is no rival to a table
                raise self.error(f"its sheets are {preview(book.sheetnames, 30)}. Name the table's with --sheet.")
            rows = list(book[chosen[0]].iter_rows(values_only=True))
        finally:
            book.close()
        self.title, width = chosen[0], max(map(len, rows))
        rows = [(*row, *[None] * (width - len(row))) for row in rows]
        self.rows = [Record(line, list(map(_text, row)), row) for line, row in enumerate(rows, 1)]
        self._find_header()

    def _open(self, **options: Any) -> Any:
        import openpyxl

        try:
            return openpyxl.load_workbook(self.path, **options)
        except (zipfile.BadZipFile, KeyError, ParseError) as error:
            raise self.error(f"this is not an Excel workbook, or it is damaged ({error}).") from None

    def records(self) -> Iterator[Record]:
        return iter(self.rows)

    def _values(self, block: Block, name: str) -> pd.Series:
        """A column with the types that the workbook gives its cells."""
        j, lines = self.positions[self.names.index(name)], block.cells.index
        return pd.Series([self.rows[line - 1].raw[j] for line in lines], lines, object)

    def carried(self, block: Block, target: type[Sheet]) -> pd.DataFrame:
        def column(name: str) -> pd.Series:
            typed = (values := self._values(block, name)).convert_dtypes()
            if target is Excel:
                return values
            return block.cells[name] if issubclass(target, Laid) or typed.dtype == object else typed

        return pd.DataFrame({name: column(name) for name in self.names})

    def write_filled(self, file: BinaryIO, columns: Sequence[Column], fill: Fill) -> None:
        book, places = self._open(rich_text=True), dict(zip(self.names, self.positions))
        sheet = book[self.title]
        for block in self.blocks():
            for name, gaps, values in self.changes(block, columns, fill):
                is_text = pd.api.types.infer_dtype(self._values(block, name)) == "string"
                is_spelled = is_text and pd.api.types.is_numeric_dtype(values)  # like its neighbours, such as "12%"
                cells = self.spelled(name, values) if is_spelled else values.tolist()
                for line, value in zip(block.cells.index[gaps].tolist(), cells):
                    if (cell := sheet.cell(line, places[name] + 1)).coordinate in sheet.merged_cells:
                        raise self.error(f"{cell.coordinate} is part of merged cells. Unmerge them first.")
                    if cell.data_type != "f":  # a formula is the user's, whatever it gave
                        _put(cell, value)
        book.save(file)

    @staticmethod
    def write(file: BinaryIO, path: Path, frames: Iterable[pd.DataFrame], like: Any) -> None:
        import openpyxl

        book, written = openpyxl.Workbook(), 0
        for i, frame in enumerate(frames):
            if (written := written + len(frame)) > _MOST_ROWS:
                raise ValueError(f"Excel holds at most {_MOST_ROWS:,} rows. Write a .csv or .parquet file instead.")
            for row in [list(map(str, frame.columns))] * (not i) + frame.astype(object).to_numpy().tolist():
                book.active.append([_put(openpyxl.cell.Cell(book.active), value) for value in row])
        book.save(file)
