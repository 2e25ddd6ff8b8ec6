"""The rows of a dataset's file, whose first bytes say more about its format than its name."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyarrow import parquet

from optiserve.config.text import LEGACY_ENCODING, decode
from optiserve.records.errors import InputError
from optiserve.traffic.datasets.delimited import delimited_rows
from optiserve.traffic.datasets.json_rows import JsonRows
from optiserve.traffic.datasets.limits import MAX_BYTES, MAX_LINES, over_limit
from optiserve.traffic.traces.files import CHUNK, open_bytes, open_text

_PARQUET = b"PAR1"
_BATCH_ROWS = 64
_BUFFER_BYTES = 1_000_000
_HEAD = 4_096
"""So many characters tell JSON from a table, and text from other data."""
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text")
_NOT_ASCII = bytes(range(128, 256))
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_MOST_BINARY = 0.02
"""A file is not text if more than this share of its start is control characters."""


def rows_of(path: Path, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place, such as `line 7`, and add to `notes` what was assumed."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise over_limit(path, MAX_BYTES, "bytes")
    with open_bytes(path) as file:
        is_parquet = file.read(len(_PARQUET)) == _PARQUET
    return _parquet_rows(path) if is_parquet else _text_rows(path, notes)


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with open_bytes(path) as file:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        if table.metadata.num_rows > MAX_LINES:
            raise over_limit(path, MAX_LINES, "rows")
        rows = (
            row
            for group in range(table.num_row_groups)
            for batch in table.iter_batches(_BATCH_ROWS, [group], use_threads=False)
            for row in batch.to_pylist()
        )
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _text_rows(path: Path, notes: list[str]) -> Iterator[tuple[str, Any]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open_text(path) as file:
        head = file.read(_HEAD)
        if len(_BINARY.findall(head.rstrip("\0"))) > max(1, _MOST_BINARY * len(head)):
            raise InputError(
                f"{path}: it is not text, but perhaps a workbook or an archive.\n"
                "Save it as CSV, JSON, JSON Lines, text or Parquet, plain or with gzip."
            )
        file.seek(0)
        if not decode(_scan(path))[1] and file.encoding in ("utf-8", LEGACY_ENCODING):
            file.reconfigure(encoding=LEGACY_ENCODING, errors="replace")  # type: ignore[attr-defined]
            notes.append("The file is not Unicode, and is read as Windows-1252.")
        is_json = suffix not in (".csv", ".tsv", *_TEXT_SUFFIXES) and head.lstrip()[:1] in '["'
        if suffix in _JSON_SUFFIXES or is_json or _JSON_START.match(head):
            yield from JsonRows(path, file)
        else:
            yield from delimited_rows(path, file, suffix in _TEXT_SUFFIXES, notes)


def _scan(path: Path) -> bytes:
    """Refuse too large a file before it is parsed, and return its first part that is not ASCII."""
    size, lines, telling = 0, 0, b""
    with open_bytes(path) as file:
        while chunk := file.read(CHUNK):
            if (size := size + len(chunk)) > MAX_BYTES:
                raise over_limit(path, MAX_BYTES, "bytes")
            if (lines := lines + chunk.count(b"\n")) > MAX_LINES:
                raise over_limit(path, MAX_LINES, "lines")
            if not telling and not chunk.isascii():
                # The chunk may end in the middle of a character.
                telling = chunk.rstrip(_NOT_ASCII) if len(chunk) == CHUNK else chunk
    return telling
