"""Parquet, whose columns already have types."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ppl_models.io.columns import Column
from ppl_models.io.sheets.base import BLOCK_CELLS, Block, Fill, Reading, Sheet

_NULLABLE = {pa.bool_(): pd.BooleanDtype()} | {  # or one gap would turn whole numbers into rounded floats
    pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
    for name in (f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
}


class Parquet(Sheet):
    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        try:
            self.schema = pq.read_schema(path)
        except pa.ArrowException as error:
            raise self.error(f"this is not a Parquet file, or it is damaged ({error})") from None
        self.names = self.schema.names
        if len(set(self.names)) < len(self.names) or not self.names:
            raise self.error("it needs columns, each with its own name.")

    def _block(self, table: pa.Table, first: int) -> Block:
        cells = table.to_pandas(ignore_metadata=True, types_mapper=_NULLABLE.get)
        return Block(cells.set_axis(pd.RangeIndex(first, first + len(table))), table)

    def blocks(self) -> Iterator[Block]:
        first = 1
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=2**20) as file:
            for batch in file.iter_batches(max(256, BLOCK_CELLS // len(self.names))):
                yield self._block(pa.Table.from_batches([batch]), first)
                first += len(batch)
        if first == 1:
            yield self._block(self.schema.empty_table(), first)

    def guessed(self, cells: pd.DataFrame, declared: Mapping[str, str]) -> pd.DataFrame:
        odd = [field.name for field in self.schema if pa.types.is_nested(field.type) or field.type == pa.binary()]
        return cells.assign(**{name: cells[name].map(repr, "ignore") for name in odd})

    def _as(self, cells: pd.Series, column: Column) -> pd.Series:
        if not column.categories:
            return cells
        known = {str(label): label for label in column.categories} | {label: label for label in column.categories}
        codes, found = pd.factorize(cells)
        labels = [known.get(label, known.get(str(label))) for label in found.tolist()]
        if None in labels:
            raise self.unseen(cells, cells.index[(codes == labels.index(None)).argmax()], column)
        return pd.Series(pd.Series([*labels, None], dtype=object).to_numpy()[codes], cells.index, object)

    def write_filled(self, file: BinaryIO, columns: Sequence[Column], fill: Fill) -> None:
        with pq.ParquetWriter(file, self.schema) as writer:
            for block in self.blocks():
                table = block.source
                for name, gaps, values in self.changes(block, columns, fill):
                    field, mask = self.schema.field(name), np.isin(np.arange(len(table)), gaps)
                    plain = getattr(field.type, "value_type", field.type)  # a dictionary's
                    try:
                        new = pa.array(values.tolist()).cast(plain, safe=not pa.types.is_floating(plain))
                    except pa.ArrowException as error:
                        raise self.error(f"column {name!r} cannot hold what fills its gaps: {error}") from None
                    whole = pc.replace_with_mask(table[name].combine_chunks().cast(plain), pa.array(mask), new)
                    whole = whole if plain == field.type else whole.dictionary_encode().cast(field.type)
                    table = table.set_column(self.names.index(name), field, whole)
                writer.write_table(table)

    @staticmethod
    def write(file: BinaryIO, path: Path, frames: Iterable[pd.DataFrame], like: Any) -> None:
        described = (isinstance(like, Parquet) and like.schema.pandas_metadata) or {}
        index = [name for name in described.get("index_columns", []) if isinstance(name, str)]
        frames = (frame.set_index(index) if index else frame for frame in frames)
        tables = (pa.Table.from_pandas(frame.rename(columns=str), preserve_index=bool(index)) for frame in frames)
        first = next(tables)
        fields = [one.with_type(pa.string()) if one.type == pa.null() else one for one in first.schema]
        schema = pa.schema(fields, first.schema.metadata)
        with pq.ParquetWriter(file, schema) as writer:
            writer.write_table(first.cast(schema))
            for table in tables:
                writer.write_table(table.cast(schema))
