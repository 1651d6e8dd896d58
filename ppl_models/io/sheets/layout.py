"""Finding the table among the rows of a text file or a worksheet: its header, and the rows that are not data."""

import gc
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from ppl_models.io.sheets.base import BLOCK_CELLS, Block
from ppl_models.io.sheets.text import GAPS, TextSheet, unguarded

_HEAD_ROWS, _STYLE_ROWS = 200, 2000
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|mean|average|summe|gesamt):?", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+")


class Record(NamedTuple):
    line: int
    cells: Sequence[str]
    raw: Any = None


def _filled(record: Record) -> list[int]:
    return [j for j, cell in enumerate(record.cells) if cell.strip()]


def _take(records: Iterator[Record], n: int | None) -> list[Record]:
    """Python would search all that it holds for cycles, again and again, while these lists pile up."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        return list(itertools.islice(records, n))
    finally:
        if was_on:
            gc.enable()


def _could_be_names(numeric: list[str]) -> bool:
    """Whole numbers that rise: positions, years, or so many that chance would seldom put them in order."""
    numbers = [int(name) for name in numeric if name.isdecimal()]
    if len(numbers) < len(numeric) or numbers != sorted(numbers):
        return False
    return len(numbers) > 2 or numbers in ([0], [1], [0, 1], [1, 2]) or all(1800 < year < 2200 for year in numbers)


class Laid(TextSheet):
    """A format supplies ``records``. A block's source is every record that it covers, data or not."""

    is_streamed = True

    def records(self) -> Iterator[Record]:
        raise NotImplementedError

    def _find_header(self) -> None:
        """The header is the first row that names nearly every column in use. Rows above it are titles."""
        head = list(itertools.islice(filter(_filled, self.records()), _HEAD_ROWS))
        if not head:
            raise self.error("there is no table in it.")
        used = Counter(j for record in head for j in _filled(record))
        width = sum(count > min(2, len(head) // 4) for count in used.values())
        rows = [record for record in head if not record.cells[0].startswith("# ")] or head
        least = min(max(width - 1 - width // 5, 2), width)
        wide = (row for row in rows if len(_filled(row)) >= least or (width == 2 and _filled(row) == [max(used)]))
        self.header = header = next(wide, rows[0])
        self.positions = sorted(
            {*_filled(header), *(j for row in head if row.line > header.line for j in _filled(row))}
        )
        self.positions = [j for j in self.positions if j < len(header.cells)]
        self.names = [unguarded(" ".join(header.cells[j].split())) or f"Unnamed: {j}" for j in self.positions]
        numeric = [name for name in self.names if _NUMBER.fullmatch(name)]
        if len(numeric) >= len(self.names) / 2 and not _could_be_names(numeric):
            raise self.error("this looks like data. Put a row of column names above it.", header.line)
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise self.error(f"the header names {repeated[0]!r} twice. Give each column its own name.", header.line)

    def _is_note(self, record: Record, after_gap: bool) -> bool:
        """Words on a row of their own, such as a source or a comment, or a rule or a Markdown fence."""
        first = record.cells[0].strip()
        apart = first[:1] == "#" or ((after_gap or len(record.cells) == 1) and bool(re.search("[ :]", first)))
        apart |= len(record.cells) == 1 and bool(re.fullmatch(r"([-=_*~`])\1{2,}", first))
        return apart and len(self.names) > 1 and _filled(record) == [0]

    def _data(self, records: list[Record], is_last: bool) -> list[Record]:
        rows, after_gap, width = [], False, len(self.header.cells)
        for record in records:
            cells = record.cells
            if len(cells) == width > 1 and cells[1].strip() and record.line > self.header.line:  # the usual row
                filled = True
            elif record.line <= self.header.line or not (filled := bool(_filled(record))):
                after_gap = True
                continue
            elif self._is_note(record, after_gap):
                continue
            elif _filled(record)[-1] >= width:
                raise self.error(
                    f"it has {_filled(record)[-1] + 1} cells, but the header on {self.line} {self.header.line} has "
                    f"{width}. Is a name missing, or a separator inside a cell that has no quotes?",
                    record.line,
                )
            elif len(cells) != width:
                record = record._replace(cells=[*cells, *[""] * width][:width])
            if filled and cells != self.header.cells:
                rows.append(record)
            after_gap = False
        if is_last and len(rows) > 1 and self._is_totals(rows[-1], rows[:-1]):
            warnings.warn(f"{self.path}, {self.line} {rows.pop().line}: skipped, as a row of totals.", stacklevel=2)
        return rows

    def _is_totals(self, row: Record, others: list[Record]) -> bool:
        """Such a word, which is no category, and then only numbers."""
        first, *rest = _filled(row)
        if not _TOTAL.fullmatch(label := row.cells[first].strip().casefold()) or label in self.reading.labels:
            return False
        has_words = any(row.cells[j].strip()[0].isalpha() and row.cells[j].strip().lower() not in GAPS for j in rest)
        return not has_words and all(other.cells[first].strip().casefold() != label for other in others)

    def blocks(self) -> Iterator[Block]:
        records, size = self.records(), max(_HEAD_ROWS + self.header.line, BLOCK_CELLS // len(self.header.cells))
        ahead = _take(records, size if self.is_streamed else None)
        while batch := ahead:
            if len(ahead := _take(records, size)) < _HEAD_ROWS:  # the last rows are judged together
                batch, ahead = batch + ahead, []
            rows = self._data(batch, not ahead)
            width = len(self.header.cells)
            flat = pa.array(list(itertools.chain.from_iterable(row.cells for row in rows)), pa.string())
            for j in set(range(width)) - set(self.positions):
                if stray := next((row for row in rows if row.cells[j].strip()), None):
                    raise self.error(f"{stray.cells[j]!r} lies in a column that has no name.", stray.line)
            cells = {name: pd.arrays.ArrowStringArray(flat[j::width]) for name, j in zip(self.names, self.positions)}
            frame = pd.DataFrame(cells, pd.Index([row.line for row in rows], "int64"))
            frame = pd.DataFrame({name: text.str.strip() for name, text in frame.items()})
            vars(self).setdefault("_head", frame[:_STYLE_ROWS])
            yield Block(frame, batch)
