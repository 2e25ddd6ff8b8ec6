"""The rows of a dataset's file, whose first bytes say more about its format than its name."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from optiserve.config.text import LEGACY_ENCODING, decode
from optiserve.records.errors import InputError
from optiserve.traffic.datasets.delimited import delimited_rows
from optiserve.traffic.datasets.json_rows import JsonRows
from optiserve.traffic.datasets.limits import MAX_BYTES, MAX_LINES, over_limit
from optiserve.traffic.traces.files import head_of, reading

_PARQUET = b"PAR1"
_BATCH_ROWS = 64
_CHUNK = 1_000_000
"""The bytes that are read at a time."""
_HEAD = 4_096
"""So many characters tell JSON from a table, and text from other data."""
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_PACKED = re.compile(r"\.(gz|bz2|zst|lz4)$")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text")
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_MOST_BINARY = 0.02
"""A file is not text if more than this share of its start is control characters."""


def rows_of(path: Path, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place, such as `line 7`, and add to `notes` what was assumed."""
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise over_limit(path, MAX_BYTES, "bytes")
        head = head_of(path)
        if head.startswith(_PARQUET):
            yield from _parquet_rows(path)
            return
        start = decode(head)[0][:_HEAD]
        if len(_BINARY.findall(start)) > max(1, _MOST_BINARY * len(start)):
            raise InputError(
                f"{path}: it is not text, but perhaps a workbook or an archive.\n"
                "Save it as CSV, JSON, JSON Lines, text or Parquet. A packed file's name must "
                "end in .gz, .bz2 or .zst."
            )
        encoding = json.detect_encoding(head)
        if not decode(_scan(path))[1] and encoding == "utf-8":
            encoding = LEGACY_ENCODING
            notes.append("The file is not Unicode, and is read as Windows-1252.")
        suffix = Path(_PACKED.sub("", path.name.lower())).suffix
        is_json = suffix not in (".csv", ".tsv", *_TEXT_SUFFIXES) and start.lstrip()[:1] in '["'
        with io.TextIOWrapper(pa.input_stream(path), encoding, "replace") as file:
            if suffix in _JSON_SUFFIXES or is_json or _JSON_START.match(start):
                yield from JsonRows(path, file)
            else:
                yield from delimited_rows(path, file, suffix in _TEXT_SUFFIXES, notes)


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with parquet.ParquetFile(path, buffer_size=_CHUNK, pre_buffer=False) as table:
        if table.metadata.num_rows > MAX_LINES:
            raise over_limit(path, MAX_LINES, "rows")
        rows = (
            row
            for group in range(table.num_row_groups)
            for batch in table.iter_batches(_BATCH_ROWS, [group], use_threads=False)
            for row in batch.to_pylist()
        )
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _scan(path: Path) -> bytes:
    """Refuse too large a file before it is parsed, and return its first part that is not ASCII."""
    size, lines, telling = 0, 0, b""
    with io.BufferedReader(pa.input_stream(path)) as file:
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            if (size := size + len(chunk)) > MAX_BYTES:
                raise over_limit(path, MAX_BYTES, "bytes")
            if (lines := lines + chunk.count(b"\n")) > MAX_LINES:
                raise over_limit(path, MAX_LINES, "lines")
            if not telling and not chunk.isascii():
                telling = chunk.rstrip(bytes(range(128, 256))) if file.peek(1) else chunk
    return telling
