"""What every format of log offers: the names of its columns, and their cells in batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from optiserve.traffic.traces.columns import Columns, Name, Role
from optiserve.traffic.traces.skipped import Skipped


class Batch(NamedTuple):
    """Some rows of a log, none of them empty."""

    cells: dict[Role, pa.Array]
    places: NDArray[np.int64]
    """The number of each row's line, or of the row itself in a format without lines."""


class Table(Protocol):
    """A CSV, JSON or Parquet file, of which only the start has been read."""

    names: list[Name]
    place: str
    """What `Batch.places` counts: `line`, `row` or `record`."""
    may_have_decimal_commas: bool

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        """Yield the cells of these columns. One that is removed meanwhile is no longer read."""


def batch_of_texts(
    roles: Sequence[Role], rows: Sequence[Sequence[str | None]], places: Sequence[int]
) -> Batch:
    """Return the batch of rows that were parsed one by one."""
    cells = {
        role: pa.array([row[index] for row in rows], pa.string())
        for index, role in enumerate(roles)
    }
    return Batch(cells, np.array(places, dtype=np.int64))


def batch_of_table(table: pa.Table, columns: Columns, first: int) -> Batch:
    """Return the batch of consecutive rows, of which the first is numbered `first`."""
    cells = {}
    for role, (top, *keys) in columns.items():
        column = table.column(top).combine_chunks()
        cells[role] = pc.struct_field(column, keys) if keys else column
    return Batch(cells, np.arange(first, first + table.num_rows))
