"""What every format of log offers: the names of its columns, and their cells in batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optiserve.traffic.traces.cells import Integers
from optiserve.traffic.traces.columns import Columns, Name, Role
from optiserve.traffic.traces.nested import cells_under, plain_values
from optiserve.traffic.traces.skipped import Skipped


class Batch(NamedTuple):
    """Some rows of a log, none of them empty."""

    cells: dict[Role, pa.Array]
    places: Integers
    """The number of each row's line, or of the row itself in a format without lines."""


class Table(ABC):
    """A CSV, JSON or Parquet file, of which only the start has been read."""

    names: list[Name]
    place = "line"
    """What `Batch.places` counts."""
    may_have_decimal_commas = False

    @abstractmethod
    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        """Yield the cells of these columns. One that is removed meanwhile is no longer read."""


def batch_of_table(table: pa.Table, columns: Columns, first: int) -> Batch:
    """Return the batch of consecutive rows, of which the first is numbered `first`."""
    cells = {
        role: cells_inside(table.column(name[0]).combine_chunks(), name[1:])
        for role, name in columns.items()
    }
    return Batch(cells, np.arange(first, first + table.num_rows))


def cells_inside(column: pa.Array, keys: Name) -> pa.Array:
    """Return what a column's cells hold under these keys, or with no keys the cells themselves."""
    while keys and pa.types.is_struct(column.type):
        column, keys = pc.struct_field(column, [keys[0]]), keys[1:]
    return cells_under(plain_values(column), keys) if keys else column
