"""Tables in files, as people save them: CSV, TSV, Excel and Parquet."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from ppl_models.io.sheets.base import Reading, Sheet
from ppl_models.io.sheets.delimited import Delimited
from ppl_models.io.sheets.excel import Excel
from ppl_models.io.sheets.parquet import Parquet

_FORMATS: dict[str, type[Sheet]] = {".xlsx": Excel, ".parquet": Parquet, ".pq": Parquet}
_OTHERS = {".xls", ".xlsm", ".xlsb", ".ods", ".json", ".jsonl", ".gz", ".zip", ".npz", ".npy", ".ppl", ".html"}


def format_of(path: str | os.PathLike) -> type[Sheet]:
    if (suffix := Path(path).suffix.lower()) in _OTHERS:
        raise ValueError(f"{path}: a table must be a .csv, .tsv, .txt, .xlsx or .parquet file, not {suffix}.")
    return _FORMATS.get(suffix, Delimited)


def open_sheet(path: str | os.PathLike, reading: Reading | None = None) -> Sheet:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    return format_of(path)(Path(path), reading or Reading())


def write_frames(file: BinaryIO, path: Path, frames: Iterable[pd.DataFrame], like: Sheet | None = None) -> None:
    """A new table in the format that ``path`` names. Text takes the separator and decimal mark of ``like``."""
    format_of(path).write(file, path, frames, like)
