"""Logs as CSV, with any of the usual separators, and perhaps a title above the header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from optiserve.records.errors import InputError
from optiserve.traffic.traces.columns import REQUIRED, Columns, Name, Role, required_found
from optiserve.traffic.traces.files import MAX_LINE, Lines, open_text
from optiserve.traffic.traces.skipped import BAD_CELLS, Skipped
from optiserve.traffic.traces.table import Batch, Table, batch_of_table

_SEPARATORS = ",;\t| "
_HEADER_LINES = 50
"""The header is looked for among so many lines."""
_LONGEST_HEADER = 20_000
_NOT_DATA = re.compile(r"[\s\x00\x1a,;|\"]*|```\w*\s*")
"""An empty row, or the fence of a table that was copied from Markdown."""


class Delimited(Table):
    """The `Table` of a CSV file. Its header is the first line that names most of what is needed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
        with open_text(path) as text:
            head = list(itertools.islice(Lines(path, text), _HEADER_LINES))
        self.names: list[Name] = []
        self._separator, self._header, best = ",", 0, -1
        for (number, line), separator in itertools.product(enumerate(head, 1), _SEPARATORS):
            if best == len(REQUIRED) or _NOT_DATA.fullmatch(line):
                continue
            cells = csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)
            names: list[Name] = [(cell.strip(),) for cell in next(cells)]
            found = required_found(names)
            # Words of a title or of a prompt are no header, unless they name everything.
            if found > best and (separator != " " or found == len(REQUIRED)):
                self.names, self._separator, self._header, best = names, separator, number, found
        self.may_have_decimal_commas = self._separator == ";"

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        with open_text(self._path) as text:
            lines = Lines(self._path, text)
            list(itertools.islice(lines, self._header))
            for first, chunk in lines.chunks():
                indices = {role: self.names.index(name) for role, name in columns.items()}
                batch = self._at_once(chunk, first, lines.number, indices)
                yield batch or self._row_by_row(chunk, first, lines, indices, skipped)

    def _at_once(self, chunk: str, first: int, last: int, indices: dict[Role, int]) -> Batch | None:
        """Parse a chunk in which each line is one whole row, or else return None."""
        if chunk.count('"') % 2 or f'{self._separator} "' in chunk or self._separator == " ":
            return None
        wanted = {str(index): pa.string() for index in indices.values()}
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(chunk.encode()),
                arrow_csv.ReadOptions(
                    column_names=[str(index) for index in range(len(self.names))], use_threads=False
                ),
                arrow_csv.ParseOptions(delimiter=self._separator),
                arrow_csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
            )
        except pa.ArrowInvalid:
            return None
        times = table.column(str(indices[Role.TIME]))
        if table.num_rows != last - first + 1 or pc.any(pc.equal(times, "")).as_py():
            return None
        return batch_of_table(table, {role: (str(i),) for role, i in indices.items()}, first)

    def _row_by_row(
        self, chunk: str, first: int, lines: Lines, indices: dict[Role, int], skipped: Skipped
    ) -> Batch:
        """Parse the chunk, and as many further lines as its last row needs."""
        count, width = lines.number - first + 1, len(self.names)
        reader = csv.reader(
            itertools.chain(io.StringIO(chunk), lines),
            delimiter=self._separator,
            skipinitialspace=True,
            strict=True,
        )
        rows, places = [], []
        while reader.line_num < count:
            line = first + reader.line_num
            try:
                cells = next(reader)
            except csv.Error:
                if first + reader.line_num > line + 1:
                    raise InputError(
                        f"{self._path}:{line}: a quote opens here and is not closed.\n"
                        "Remove it, or close it at the end of its cell."
                    ) from None
                skipped.add(BAD_CELLS, f"line {line}")
                continue
            if len(cells) > width and "".join(cells[width:]).strip():
                skipped.add(BAD_CELLS, f"line {line}")
            elif not _NOT_DATA.fullmatch("".join(cells)):
                cells += [""] * (width - len(cells))
                rows.append(cells)
                places.append(line)
        texts = {
            role: pa.array([row[i] for row in rows], pa.string()) for role, i in indices.items()
        }
        return Batch(texts, np.array(places))
