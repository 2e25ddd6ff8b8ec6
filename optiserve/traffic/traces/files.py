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

from optiserve.config.text import LEGACY_ENCODING, decode
from optiserve.records.errors import InputError
from optiserve.traffic.traces.limits import MAX_BYTES, MAX_LINE, MAX_ROWS, over_limit

_GZIP = b"\x1f\x8b"
_HEAD_BYTES = 65_536
"""So much of a file's start decides its encoding."""
CHUNK = 4_000_000
"""The characters that are parsed at a time."""


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open the file, unpacked. Whatever stops it from being read becomes an `InputError`."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: it is not a regular file.\nSave the log in a file first.")
        if path.stat().st_size > MAX_BYTES:
            raise over_limit(path, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            is_packed = file.peek().startswith(_GZIP)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{path}: it cannot be read: {cause}.\nCheck the path, and that the file is whole."
        ) from error


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open the file as text, with every kind of line end as a newline."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        encoding = json.detect_encoding(head)
        if encoding == "utf-8" and not decode(head.rpartition(b"\n")[0])[1]:
            encoding = LEGACY_ENCODING
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            yield text


class Lines:
    """The lines of a text, singly or in chunks. `number` is that of the last one read."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self._characters = 0
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        return iter(lambda: self._read(0), "")

    def chunks(self) -> Iterator[tuple[int, str]]:
        """Yield many whole lines at a time, after the number of the first of them."""
        while (first := self.number + 1) and (chunk := self._read(CHUNK)):
            yield first, chunk

    def _read(self, least: int) -> str:
        text = self._text.read(least) + self._text.readline(MAX_LINE + 1)
        self._characters += len(text)
        self.number += text.count("\n") + (text[-1:] not in "\n")
        if len(text) > MAX_LINE and len(text) - text.rfind("\n", 0, -1) - 1 > MAX_LINE:
            raise over_limit(f"{self._path}:{self.number}", MAX_LINE, "characters in a line")
        if self._characters > MAX_BYTES:
            raise over_limit(self._path, MAX_BYTES, "bytes")
        if self.number > MAX_ROWS:
            raise over_limit(self._path, MAX_ROWS, "rows")
        return text


def check_lines(path: Path) -> None:
    """Refuse a file of too many lines before any is parsed, which would take far longer."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
        lines = head.count(b"\n")
        if lines * path.stat().st_size <= MAX_ROWS * len(head):
            return
        while chunk := file.read(CHUNK):
            if (lines := lines + chunk.count(b"\n")) > MAX_ROWS:
                raise over_limit(path, MAX_ROWS, "rows")
