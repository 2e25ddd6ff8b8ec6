"""CSV as spreadsheets save it: any common encoding, separator and way of writing numbers."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path

from optiserve.config.bounded import MAX_DATA_BYTES, read_bytes
from optiserve.config.text import decode, separator_of
from optiserve.records.errors import InputError

_HEADER_WITHIN = 50
"""The header is looked for in this many rows."""


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    lines: list[Line]
    """The data rows, each as wide as the header."""
    separator: str

    def find(self, name: str) -> int | None:
        """Return the column of this name in any case, with dashes, underscores or `tune.`."""
        found = [i for i, title in enumerate(self.header) if title == name]
        found = found or [i for i, title in enumerate(self.header) if plain(title) == plain(name)]
        if len(found) > 1:
            raise InputError(f"{self.path}: {len(found)} columns are named {name}.\nRename one.")
        return found[0] if found else None

    def column(self, name: str) -> int:
        column = self.find(name)
        if column is None:
            titles = [title for title in self.header if title]
            near = difflib.get_close_matches(name, titles, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"It has {', '.join(titles)[:400]}."
            raise InputError(f"{self.path} has no column {name}.\n{hint}")
        return column

    def numbers(self, column: int, lines: Sequence[Line]) -> list[int | float | None]:
        """Return a column's numbers, with None for other cells. All have one decimal mark."""
        cells = [line.cells[column] for line in lines]
        dots, commas = ([_number(cell, mark) for cell in cells] for mark in ".,")
        if dots == commas:
            return dots
        if dots.count(None) != commas.count(None):
            return min(dots, commas, key=lambda numbers: numbers.count(None))
        if self._decimal_mark is not None:
            return dots if self._decimal_mark == "." else commas
        line = next(line for line, a, b in zip(lines, dots, commas, strict=True) if a != b)
        raise InputError(
            f"{self.path}:{line.number}: {line.cells[column]} in {self.header[column]} could have "
            "a decimal mark or a thousands separator.\nSave the numbers without separators, and "
            "with a decimal point."
        )

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark that the file's unambiguous numbers have, or None if they do not settle it."""
        cells = {cell for line in self.lines for cell in line.cells}
        marks = [
            mark
            for mark, other in (".,", ",.")
            if any(_number(c, mark) is not None and _number(c, other) is None for c in cells)
        ]
        if len(marks) == 1:
            return marks[0]
        return "." if self.separator == "," or not any("," in cell for cell in cells) else None


def plain(name: str) -> str:
    """Return a column's name as a dashed flag."""
    name = re.sub(r"^(tune\.|tune_env\.|--)", "", name.strip().casefold())
    return re.sub(r"[\s_-]+", "-", name)


def read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    """Read a CSV whose header, perhaps under a title, is the row with the most `wanted` names."""
    text = _read_text(path)
    names = {plain(name) for name in wanted}
    head = text.splitlines()[:_HEADER_WITHIN]
    # Titles are left out of the sample, as their commas would mislead in a short table.
    start = max(range(len(head)), key=lambda i: sum(n in plain(head[i]) for n in names), default=0)
    separator = separator_of("\n".join(head[start:]))
    lines = _split(text, separator)
    if not lines:
        raise InputError(f"{path} is empty, or is not CSV.\nGive a header and a row for each test.")
    known = [len(names & set(map(plain, line.cells))) for line in lines[:_HEADER_WITHIN]]
    at = max(range(len(known)), key=lambda i: (known[i], known[i] or len(lines[i].cells)))
    header = lines[at].cells
    data = []
    for line in lines[at + 1 :]:
        if any(line.cells[len(header) :]):
            raise InputError(
                f"{path}:{line.number} has {len(line.cells)} cells, but the header has "
                f"{len(header)}.\nPut quotes around a cell that holds {separator!r}."
            )
        cells = (line.cells + [""] * len(header))[: len(header)]
        if cells != header:
            data.append(Line(line.number, cells))
    return Sheet(path, header, data, separator)


def _read_text(path: Path) -> str:
    try:
        raw = read_bytes(path, MAX_DATA_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.\nGive a CSV file.") from None
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook.\nSave the sheet as CSV.")
    return decode(raw)[0].replace("\ufeff", "")


def _split(text: str, separator: str) -> list[Line]:
    """Return the rows that hold anything."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        lines = [Line(reader.line_num, [_cell(cell) for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [line for line in lines if any(line.cells)]


def _cell(text: str) -> str:
    """Remove padding, colour codes, and the quoting that keeps a spreadsheet from computing."""
    text = re.sub(r"\0|\x1b\[[\d;]*m", "", unicodedata.normalize("NFKC", text)).strip()
    return re.sub(r"""^'(?=[-=+@\d])|^="(.*)"$""", lambda match: match[1] or "", text)


def _number(text: str, mark: str) -> int | float | None:
    text = text.replace("\u2212", "-")
    group = rf"[{'.' if mark == ',' else ','}\s'\u2019]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d*"
    match = re.fullmatch(rf"([-+]?)({whole})(?:[{mark}](\d*))?([eE][-+]?\d{{1,2}})?\s*(%?)", text)
    if match is None or not (match[2] or match[3]):
        return None
    digits = re.sub(r"\D", "", match[2])
    value = Decimal(f"{match[1]}{digits or 0}.{match[3] or 0}{match[4] or ''}")
    value = value / 100 if match[5] else value
    return int(value) if value == value.to_integral_value() else float(value)
