"""Logs as Parquet files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from optiserve.traffic.traces.columns import REQUIRED, Columns, Name, required_found
from optiserve.traffic.traces.files import MAX_ROWS, open_bytes, parquet_batches
from optiserve.traffic.traces.nested import RECORDS_SAMPLED, examples, plain_values
from optiserve.traffic.traces.skipped import Skipped
from optiserve.traffic.traces.table import Batch, Table, batch_of_table

_BATCH_ROWS = 16_384


class Parquet(Table):
    """The `Table` of a Parquet file."""

    place = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        with open_bytes(path) as file:
            schema = parquet.read_schema(file)
        self.names = list(_names(schema))
        self._stored = set(self.names)
        if 0 < required_found(self.names) < len(REQUIRED):
            first = next(parquet_batches(path, RECORDS_SAMPLED, MAX_ROWS), None)
            rows = plain_values(first.to_struct_array()) if first else []
            self.names += [name for name in examples(rows) if name not in self._stored]

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        wanted = {".".join(name) if name in self._stored else name[0] for name in columns.values()}
        first = 1
        for rows in parquet_batches(self._path, _BATCH_ROWS, MAX_ROWS, list(wanted)):
            yield batch_of_table(pa.Table.from_batches([rows]), columns, first)
            first += rows.num_rows


def _names(fields: Iterable[pa.Field]) -> Iterator[Name]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from ((field.name, *name) for name in _names(field.type))
        else:
            yield (field.name,)
