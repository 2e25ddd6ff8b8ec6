"""The rows of a table with any of the usual separators, or of a text with a prompt on each line."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from optiserve.records.errors import InputError
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.limits import MAX_ROW
from optiserve.traffic.traces.files import over_limit

_SEPARATORS = "\t,;|"
_HEADER_LINES = 50
"""The header is looked for among so many lines."""
_LONGEST_HEADER = 20_000
_NOT_DATA = re.compile(r"[\s\x00\x1a,;|\"]*|```\w*\s*|[\s|:]*---[\s|:-]*")
"""An empty row, or the fence or the rule of a table that was copied from Markdown."""
_NUMBER = re.compile(r"-?\d[\d.,]*")
_QUOTE_REMEDY = "Put quotes around the whole cell, and double each quote inside it."


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def delimited_rows(
    path: Path, file: TextIO, is_text: bool, notes: list[str]
) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place. A file that `is_text` needs no header."""
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    lines = _lines(path, file)
    head = list(itertools.islice(lines, _HEADER_LINES))
    header = _header(head, names.PROMPT, is_text) or _header(head, set(names.PLURAL), is_text)
    if header:
        if any(not _NOT_DATA.fullmatch(line) for line in head[: header.line - 1]):
            notes.append(f"The header is line {header.line}. What stands above it is not read.")
        yield from _table(path, header, itertools.chain(head[header.line :], lines))
    elif is_text:
        for number, line in enumerate(itertools.chain(head, lines), 1):
            if line.strip().strip("\0\x1a"):
                yield f"line {number}", line.rstrip("\n")
    elif found := [line for line in head if line.strip()]:
        raise InputError(
            f"{path}: no column is named as a prompt. Its first line is {names.shown(found[:1])}.\n"
            "Name the column `prompt`, or save one prompt on each line of a .txt file. "
            + names.OR_A_TRACE
        )


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise over_limit(f"{path}:{number}", MAX_ROW, "characters in a row")
        yield line


def _header(head: list[str], wanted: frozenset[str] | set[str], is_text: bool) -> _Header | None:
    """Return the first line that names one of the `wanted` columns."""
    for number, line in enumerate(head, 1):
        found = []
        for separator in _SEPARATORS:
            cells = _split(line, separator)
            known = [name for name in map(names.plain, cells) if name in names.KNOWN]
            is_first = not "".join(head[: number - 1]).strip()
            is_alone = len(cells) == 1 and is_first
            # A prompt such as `Question, please` is no header.
            is_clear = len(known) > 1 or is_alone or (separator == "\t" and len(cells) > 1)
            is_named = wanted.intersection(known) and (is_clear or not is_text)
            if is_named and (is_first or not _is_data(cells, separator, head)):
                found.append((len(known), len(cells), _Header(number, separator, cells)))
        if found:
            return max(found, key=lambda each: each[:2])[2]
    return None


def _split(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _is_data(cells: list[str], separator: str, head: list[str]) -> bool:
    """Tell a row that has a value such as `text` or `user` from a header under a title."""
    others = [row for line in head if (row := _split(line, separator)) != cells]
    pairs = (pair for row in others for pair in zip(cells, row, strict=False))
    recurs = any(cell == other and names.plain(cell) in names.PROMPT for cell, other in pairs)
    return recurs or any(map(_NUMBER.fullmatch, cells))


def _table(path: Path, header: _Header, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    columns = list(header.names)
    while not columns[-1]:
        columns.pop()
    plain = list(map(names.plain, columns))
    if twice := [name for name in plain if name in names.PROMPT and plain.count(name) > 1]:
        raise InputError(f"{path}:{header.line}: two columns are `{twice[0]}`.\nRename one.")
    number = header.line
    for line in lines:
        start = number + 1
        cells, count = _cells(f"{path}:{start}", header, line, lines)
        number += count
        if "".join(cells[len(columns) :]).strip():
            raise InputError(
                f"{path}:{start}: this row has {len(cells)} cells, and the header {len(columns)}.\n"
                f"Put quotes around each cell that holds {header.separator!r}."
            )
        is_header = cells[0].strip("\ufeff ") == columns[0] and cells[1:] == header.names[1:]
        if not is_header and not (count == 1 and _NOT_DATA.fullmatch(line)):
            yield f"line {start}", dict(zip(columns, map(str.strip, cells), strict=False))


def _cells(place: str, header: _Header, line: str, more: Iterator[str]) -> tuple[list[str], int]:
    """Return the cells of the row that begins with `line`, and how many lines it takes up."""
    is_one_column = len(header.names) == 1
    if is_one_column and not line.lstrip().startswith('"'):
        return [line], 1
    if '"' not in line:
        return line.rstrip("\n").split(header.separator), 1
    reader = csv.reader(
        # Spaces after a row's last quote would be an error.
        itertools.chain([line if line.count('"') % 2 else line.rstrip(" \n")], more),
        delimiter=header.separator,
        skipinitialspace=True,
        strict=True,
    )
    try:
        return next(reader), reader.line_num
    except csv.Error:
        if reader.line_num > 1 or line.count('"') % 2:
            cause = "a quote opens in this row and is not closed at the end of a cell"
            raise InputError(f"{place}: {cause}.\n{_QUOTE_REMEDY}") from None
    if is_one_column:
        return [line], 1
    # Text follows a closing quote, so the quotes are a part of the cell.
    return next(csv.reader([line], delimiter=header.separator, skipinitialspace=True)), 1
