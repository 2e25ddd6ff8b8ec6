"""Logs as Parquet files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from optiserve.traffic.traces.columns import Columns, Name
from optiserve.traffic.traces.files import MAX_ROWS, open_bytes, over_limit
from optiserve.traffic.traces.skipped import Skipped
from optiserve.traffic.traces.table import Batch, Table, batch_of_table

_BATCH_ROWS = 16_384
_BUFFER_BYTES = 1_000_000


class Parquet(Table):
    """The `Table` of a Parquet file."""

    place = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        with open_bytes(path) as file:
            self.names = list(_names(parquet.read_schema(file)))

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        with open_bytes(self._path) as file:
            table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            if table.metadata.num_rows > MAX_ROWS:
                raise over_limit(self._path, MAX_ROWS, "rows")
            first = 1
            for group in range(table.num_row_groups):
                wanted = list({".".join(name) for name in columns.values()})
                for rows in table.iter_batches(_BATCH_ROWS, [group], wanted, use_threads=False):
                    yield batch_of_table(pa.Table.from_batches([rows]), columns, first)
                    first += rows.num_rows


def _names(fields: Iterable[pa.Field]) -> Iterator[Name]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from ((field.name, *name) for name in _names(field.type))
        else:
            yield (field.name,)
