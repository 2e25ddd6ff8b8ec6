"""Opens a trace's file, which may be compressed and far larger than the memory."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

import pyarrow as pa
from pyarrow import parquet

from optiserve.records.errors import InputError

MAX_BYTES = 8_000_000_000
"""Of a file or a folder, and of a compressed file once it is unpacked."""
MAX_ROWS = 20_000_000
MAX_FILES = 100_000
MAX_LINE = 16_000_000
"""The characters in one line of a CSV or JSON Lines log."""
CHUNK = 4_000_000
"""The characters that are parsed at a time."""
_BUFFER_BYTES = 1_000_000
_GZIP = b"\x1f\x8b"


def over_limit(place: Path | str, limit: int, unit: str) -> InputError:
    """Return the error for a trace, or a line of one, that holds more than `limit` of `unit`."""
    return InputError(
        f"{place}: it is over the limit of {limit:,} {unit}.\n"
        "Use a part of it, such as the busiest day, with only the columns that are needed."
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever stops the path from being read into an `InputError`."""
    try:
        yield
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{path}: it cannot be read: {cause}.\nCheck the path, and that the file is whole."
        ) from error


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open the file, unpacked, or refuse one that is too large."""
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise over_limit(path, MAX_BYTES, "bytes")
        if not path.is_file():
            raise InputError(f"{path}: it is not a regular file.\nSave it in a file first.")
        with path.open("rb") as file:
            is_packed = file.peek().startswith(_GZIP)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open the file as Unicode text, with every kind of line end as a newline."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            yield text


def parquet_batches(
    path: Path, rows_at_once: int, most_rows: int, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a Parquet file in little memory, or refuse one that has too many."""
    with open_bytes(path) as file:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        if table.metadata.num_rows > most_rows:
            raise over_limit(path, most_rows, "rows")
        for group in range(table.num_row_groups):
            yield from table.iter_batches(rows_at_once, [group], columns, use_threads=False)


class Lines:
    """The lines of a text, singly or in chunks. `number` is that of the last one read."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        return iter(lambda: self._read(0), "")

    def chunks(self) -> Iterator[tuple[int, str]]:
        """Yield many whole lines at a time, after the number of the first of them."""
        self._count()
        while (first := self.number + 1) and (chunk := self._read(CHUNK)):
            yield first, chunk

    def _count(self) -> None:
        """Refuse too large a file before it is parsed, which would take far longer."""
        size = lines = 0
        with open_bytes(self._path) as file:
            while chunk := file.read(CHUNK):
                if (size := size + len(chunk)) > MAX_BYTES:
                    raise over_limit(self._path, MAX_BYTES, "bytes")
                if (lines := lines + chunk.count(b"\n")) > MAX_ROWS:
                    raise over_limit(self._path, MAX_ROWS, "rows")

    def _read(self, least: int) -> str:
        text = self._text.read(least) + self._text.readline(MAX_LINE + 1)
        self.number += text.count("\n") + (text[-1:] not in "\n")
        if len(text) - text.rfind("\n", 0, -1) - 1 > MAX_LINE:
            raise over_limit(f"{self._path}:{self.number}", MAX_LINE, "characters in a line")
        if self.number > MAX_ROWS:
            raise over_limit(self._path, MAX_ROWS, "rows")
        return text
