"""Excel workbooks, through openpyxl."""

import datetime
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd

from ppl_models.io.columns import Column, preview
from ppl_models.io.sheets.base import Fill, Reading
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
    """Text stays text, even if it starts like a formula."""
    from openpyxl.utils.exceptions import IllegalCharacterError

    try:
        cell.value = None if pd.isna(value) else value
    except (IllegalCharacterError, ValueError):
        raise ValueError(f"Excel cannot hold the cell {value!r}. Write a .csv or .parquet file instead.") from None
    if isinstance(value, str):
        cell.data_type = "s"
    return cell


class Excel(Laid):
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
            rows = [list(map(_text, row)) for row in book[chosen[0]].iter_rows(values_only=True)]
        finally:
            book.close()
        self.title, width = chosen[0], max(map(len, rows))
        self.rows = [Record(line, row + [""] * (width - len(row))) for line, row in enumerate(rows, 1)]
        self._find_header()

    def _open(self, **options: Any) -> Any:
        import openpyxl

        try:
            return openpyxl.load_workbook(self.path, **options)
        except (zipfile.BadZipFile, KeyError, ParseError) as error:
            raise self.error(f"this is not an Excel workbook, or it is damaged ({error}).") from None

    def records(self) -> Iterator[Record]:
        return iter(self.rows)

    def write_filled(self, file: BinaryIO, columns: Sequence[Column], fill: Fill) -> None:
        book, places = self._open(rich_text=True), dict(zip(self.names, self.positions))
        sheet = book[self.title]
        for block in self.blocks():
            for name, gaps, values in self.changes(block, columns, fill):
                for line, value in zip(block.cells.index[gaps].tolist(), values.tolist()):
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
