"""Tells a trace's format from its first bytes, whatever the file is called."""

import re
from pathlib import Path

from optiserve.records.errors import InputError
from optiserve.traffic.traces.agent_sessions import AgentSessions, is_session, session_files
from optiserve.traffic.traces.columns import Role, find_columns
from optiserve.traffic.traces.delimited import Delimited
from optiserve.traffic.traces.files import CHUNK, open_bytes, open_text
from optiserve.traffic.traces.json_log import (
    STAMPED,
    JsonDocument,
    JsonLines,
    parse_line,
    wrapping_keys,
)
from optiserve.traffic.traces.json_values import BETWEEN, json_values
from optiserve.traffic.traces.parquet import Parquet
from optiserve.traffic.traces.table import Table

_LINES_SEEN = 20
_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zX", b"BZh9", b"\x28\xb5\x2f\xfd")
"""How zip, old Excel, xz, bzip2 and zstd files begin."""
_KEY = re.compile(r'[{,]\s*"([^"\\]{1,100})"\s*:')


def is_other_json(path: Path) -> bool:
    """Return whether this is a large JSON object whose first keys name no time or prompt length.

    It spares parsing a dataset whose rows all stand in one object, which takes gigabytes.
    """
    with open_text(path) as text:
        head = text.read(CHUNK)
    if len(head) < CHUNK or not head.lstrip().startswith("{") or "\n{" in head:
        return False
    names = [(key,) for key in dict.fromkeys(_KEY.findall(head))]
    return find_columns(names).keys().isdisjoint((Role.TIME, Role.PROMPT))


def table_in(path: Path) -> Table:
    """Return the table in a file or a folder."""
    if path.is_dir():
        return AgentSessions(session_files(path))
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return Parquet(path)
    if magic in _PACKED:
        raise InputError(
            f"{path}: it is a workbook or an archive.\n"
            "Save the log as CSV, JSON Lines or Parquet, plain or with gzip."
        )
    with open_text(path) as text:
        head = text.read(CHUNK)
    start = between.end() if (between := BETWEEN.match(head)) else 0
    lines = head.split("\n", _LINES_SEEN)[:_LINES_SEEN]
    lines = [line for line in lines if line[:1] == "{" or STAMPED.match(line)]
    first = next((value for value in map(parse_line, lines) if isinstance(value, dict)), None)
    is_array = "[" in head[:start].replace("#", "//").partition("//")[0]
    has_lines = first is not None and not is_array
    if not has_lines and head[start : start + 1] != "{":
        return Delimited(path)
    if is_session(first if has_lines else next(json_values(path))):
        return AgentSessions([path])
    return JsonLines(path) if has_lines and wrapping_keys(first) is None else JsonDocument(path)
