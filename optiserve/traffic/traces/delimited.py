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
from optiserve.traffic.traces.nested import examples
from optiserve.traffic.traces.skipped import BAD_CELLS, Skipped
from optiserve.traffic.traces.table import Batch, Table, batch_of_table, cells_inside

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
        self._top = [name[0] for name in self.names]
        if best < len(REQUIRED):
            # The counts may be inside a cell of JSON, such as CloudWatch's `@message`.
            rows = csv.DictReader(head[self._header :], self._top, "", delimiter=self._separator)
            self.names += [name for name in examples(rows) if len(name) > 1]

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        with open_text(self._path) as text:
            lines = Lines(self._path, text)
            list(itertools.islice(lines, self._header))
            for first, chunk in lines.chunks():
                # Headers may repeat, so a column goes by its position.
                numbered = {
                    role: (str(self._top.index(name[0])), *name[1:])
                    for role, name in columns.items()
                }
                batch = self._at_once(chunk, first, lines.number, numbered)
                yield batch or self._row_by_row(chunk, first, lines, numbered, skipped)

    def _at_once(self, chunk: str, first: int, last: int, columns: Columns) -> Batch | None:
        """Parse a chunk in which each line is one whole row, or else return None."""
        if chunk.count('"') % 2 or f'{self._separator} "' in chunk or self._separator == " ":
            return None
        wanted = {name[0]: pa.string() for name in columns.values()}
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(chunk.encode()),
                arrow_csv.ReadOptions(
                    column_names=[str(index) for index in range(len(self._top))], use_threads=False
                ),
                arrow_csv.ParseOptions(delimiter=self._separator),
                arrow_csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
            )
        except pa.ArrowInvalid:
            return None
        times = table.column(columns[Role.TIME][0])
        if table.num_rows != last - first + 1 or pc.any(pc.equal(times, "")).as_py():
            return None
        return batch_of_table(table, columns, first)

    def _row_by_row(
        self, chunk: str, first: int, lines: Lines, columns: Columns, skipped: Skipped
    ) -> Batch:
        """Parse the chunk, and as many further lines as its last row needs."""
        count, width = lines.number - first + 1, len(self._top)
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
            role: cells_inside(pa.array([row[int(name[0])] for row in rows], pa.string()), name[1:])
            for role, name in columns.items()
        }
        return Batch(texts, np.array(places))
