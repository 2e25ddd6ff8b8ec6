"""The rows of a dataset's file, whose first bytes say more about its format than its name."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet

from optiserve.config.text import LEGACY_ENCODING
from optiserve.records.errors import InputError
from optiserve.traffic.datasets.delimited import delimited_rows
from optiserve.traffic.datasets.json_rows import JsonRows
from optiserve.traffic.datasets.limits import MAX_LINES
from optiserve.traffic.traces.files import (
    CHUNK,
    MAX_BYTES,
    open_bytes,
    over_limit,
    parquet_batches,
)

_PARQUET = b"PAR1"
_BATCH_ROWS = 64
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = ("ascii", *_UNICODE, LEGACY_ENCODING)
_HEAD = 4_096
"""So many characters tell JSON from a table, and text from other data."""
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text")
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_MOST_BINARY = 0.02
"""A file is not text if more than this share of its start is control characters."""


def rows_of(path: Path, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place, such as `line 7`, and add to `notes` what was assumed."""
    with open_bytes(path) as file:
        start = file.read(CHUNK)
        file.seek(0)
        if start.startswith(_PARQUET):
            batches = parquet_batches(path, _BATCH_ROWS, MAX_LINES)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
            return
        _check_size(path, file)
        with io.TextIOWrapper(file, _encoding(start), errors="replace") as text:
            if text.encoding.lower() == LEGACY_ENCODING:
                notes.append(f"The file is not Unicode, and is read as {text.encoding}.")
            yield from _text_rows(path, text, notes)


def _encoding(start: bytes) -> str:
    """Return the encoding of a file that starts so. What follows plain ASCII is read as UTF-8."""
    found = chardet.detect(start, max_bytes=CHUNK, include_encodings=_ENCODINGS)["encoding"]
    return found if found and found != "ascii" else "utf-8"


def _text_rows(path: Path, file: io.TextIOWrapper, notes: list[str]) -> Iterator[tuple[str, Any]]:
    head = file.read(_HEAD)
    file.seek(0)
    if len(_BINARY.findall(head.rstrip("\0"))) > max(1, _MOST_BINARY * len(head)):
        raise InputError(
            f"{path}: it is not text, but perhaps a workbook or an archive.\n"
            "Save it as CSV, JSON, JSON Lines, text or Parquet, plain or with gzip."
        )
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_json = suffix not in (".csv", ".tsv", *_TEXT_SUFFIXES) and head.lstrip()[:1] in '["'
    if suffix in _JSON_SUFFIXES or is_json or _JSON_START.match(head):
        return iter(JsonRows(path, file))
    return delimited_rows(path, file, suffix in _TEXT_SUFFIXES, notes)


def _check_size(path: Path, file: IO[bytes]) -> None:
    """Refuse too large a file before it is parsed, which would take far longer."""
    lines = 0
    while chunk := file.read(CHUNK):
        if file.tell() > MAX_BYTES:
            raise over_limit(path, MAX_BYTES, "bytes")
        if (lines := lines + chunk.count(b"\n")) > MAX_LINES:
            raise over_limit(path, MAX_LINES, "lines")
    file.seek(0)
