"""Tells a trace's format from its first bytes, whatever the file is called."""

from pathlib import Path

from optiserve.records.errors import InputError
from optiserve.traffic.traces.agent_files import is_session
from optiserve.traffic.traces.delimited import Delimited
from optiserve.traffic.traces.files import CHUNK, open_bytes, open_text
from optiserve.traffic.traces.json_log import JsonDocument, JsonLines, parse_line, wrapping_key
from optiserve.traffic.traces.json_values import BETWEEN, json_values
from optiserve.traffic.traces.parquet import MAGIC, Parquet
from optiserve.traffic.traces.table import Table

_LINES_SEEN = 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


def table_in(path: Path) -> Table | None:
    """Return the table in a file, or None if it holds agent sessions."""
    with open_bytes(path) as file:
        magic = file.read(len(MAGIC))
    if magic == MAGIC:
        return Parquet(path)
    if magic in _OTHER_FORMATS:
        raise InputError(
            f"{path}: it is {_OTHER_FORMATS[magic]}.\n"
            "Save the log as CSV, JSON Lines or Parquet, plain or with gzip."
        )
    with open_text(path) as text:
        head = text.read(CHUNK)
    start = between.end() if (between := BETWEEN.match(head)) else 0
    lines = (line for line in head.split("\n", _LINES_SEEN)[:_LINES_SEEN] if line[:1] == "{")
    first = next((value for value in map(parse_line, lines) if isinstance(value, dict)), None)
    if first is None or "[" in head[:start].replace("#", "//").partition("//")[0]:
        if head[start : start + 1] != "{":
            return Delimited(path)
        return None if is_session(next(json_values(path))) else JsonDocument(path)
    if is_session(first):
        return None
    return JsonDocument(path) if wrapping_key(first) else JsonLines(path)
