"""CSV and TSV. CleverCSV finds the separator, and what is not a gap is copied character for character."""

import codecs
import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import clevercsv
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppl_models.io.columns import Column
from ppl_models.io.sheets.base import Fill, Reading
from ppl_models.io.sheets.layout import Laid, Record
from ppl_models.io.sheets.text import FORMULA, guarded

_SEPARATORS, _SNIFFED_LINES, _SNIFFED_CHARACTERS = [",", ";", "\t", "|"], 200, 2**16
_MARK = "\ufeff"


def _quoted(cell: str, separator: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if any(odd in cell for odd in (separator, '"', "\n", "\r")) else cell


def _is_one_column(sample: str) -> bool:
    """Whether its commas are decimal marks: each is inside a number that has a line to itself, under a plain name."""
    first, *lines = [line.strip() for line in sample.lstrip(_MARK).splitlines() if line.strip()] or [""]
    return "," in sample and "," not in first and all(re.fullmatch(r"[^,]*|[-+]?[\d.]*,\d+", line) for line in lines)


class Delimited(Laid):
    line = "line"

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        sample = ""
        for line in itertools.islice(self._lines(), _SNIFFED_LINES):
            if len(sample := sample + line) > _SNIFFED_CHARACTERS:
                break
        if "\0" in sample:
            raise self.error(f"this is not {reading.encoding} text. If it is UTF-16, pass --encoding utf-16.")
        dialect = clevercsv.Detector().detect(sample.lstrip(_MARK), _SEPARATORS) if sample.strip() else None
        self.separator = (dialect and dialect.delimiter) or max(_SEPARATORS, key=sample.count)
        if self.separator == "," and _is_one_column(sample):
            self.separator = ";"
        self.usual_mark = None if self.separator == ";" else "."
        self._find_header()

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.reading.encoding, newline="") as file:
                yield from file
        except (UnicodeError, LookupError) as error:
            raise self.error(
                f"this is not {self.reading.encoding} text ({error}). Save it as UTF-8, or pass --encoding, such as "
                "cp1252 or utf-16."
            ) from None

    def records(self) -> Iterator[Record]:
        lines, taken = itertools.tee(self._lines())
        start = itertools.chain([next(lines, "").lstrip(_MARK)], lines)
        reader, done = csv.reader(start, delimiter=self.separator, skipinitialspace=True), 0
        try:
            for cells in reader:
                span = reader.line_num - done
                raw = next(taken, "") if span == 1 else "".join(itertools.islice(taken, span))
                if span > 1 and raw.count('"') % 2:
                    raise csv.Error("it does not end")
                yield Record(done + 1, cells, raw)
                done += span
        except csv.Error as error:
            raise self.error(f"a quoted cell starts here, but {error}.", done + 1) from None

    def _patched(self, record: Record, edits: dict[int, str]) -> str:
        body = record.raw.rstrip("\r\n")
        pieces = body.split(self.separator)
        if len(pieces) > len(record.cells):  # some separators lie inside quotes
            rest = iter(pieces)
            spans = (itertools.islice(rest, 1 + cell.count(self.separator)) for cell in record.cells)
            pieces = list(map(self.separator.join, spans))
        pieces += [""] * (max(edits) + 1 - len(pieces))
        for j, cell in edits.items():
            pieces[j] = cell
        return self.separator.join(pieces) + record.raw[len(body) :]

    def write_filled(self, file: BinaryIO, columns: Sequence[Column], fill: Fill) -> None:
        encode, places = (
            codecs.getincrementalencoder(self.reading.encoding)().encode,
            dict(zip(self.names, self.positions)),
        )
        for block in self.blocks():
            edits: dict[int, dict[int, str]] = defaultdict(dict)
            for name, gaps, values in self.changes(block, columns, fill):
                codes, distinct = pd.factorize(values)
                cells, j = [_quoted(cell, self.separator) for cell in self.spelled(name, distinct)], places[name]
                for line, code in zip(block.cells.index[gaps].tolist(), codes.tolist()):
                    edits[line][j] = cells[code]
            rows = (self._patched(row, edits[row.line]) if row.line in edits else row.raw for row in block.source)
            file.write(encode("".join(rows)))

    @staticmethod
    def write(file: BinaryIO, path: Path, frames: Iterable[pd.DataFrame], like: Any) -> None:
        frames = itertools.chain([next(frames := iter(frames))], frames)  # the mark shows once a block has been read
        separator, mark = (like.separator, like.mark or ".") if isinstance(like, Delimited) else (",", ".")
        if (is_tsv := path.suffix.lower() == ".tsv") or (path.suffix.lower() == ".csv" and separator == "\t"):
            separator = "\t" if is_tsv else ","

        def safe(values: pd.Series) -> pd.Series:
            if values.dtype == "float64":  # Arrow spells these several times faster than pandas does
                digits = pa.array(values).cast(pa.string())
                return pd.Series(pc.replace_substring(digits, ".", mark), values.index, "string[pyarrow]")
            if values.dtype.kind != "O":
                return values
            risky = pc.match_substring_regex(pa.array(text := values.astype("string[pyarrow]")), f"^{FORMULA}")
            risky = risky.fill_null(False).to_numpy(zero_copy_only=False)
            return text.mask(risky, text[risky].map(guarded)) if risky.any() else text

        for i, frame in enumerate(frames):
            text = pd.DataFrame({guarded(str(name)): safe(values) for name, values in frame.items()})
            file.write(text.to_csv(sep=separator, decimal=mark, index=False, header=not i).encode())
