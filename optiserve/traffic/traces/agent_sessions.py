"""Agent sessions: JSON objects that each hold one session's `requests`, on a clock of its own."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optiserve.records.errors import InputError
from optiserve.traffic.traces.columns import AGENT_COLUMNS, Columns
from optiserve.traffic.traces.files import MAX_BYTES, MAX_FILES, over_limit, reading
from optiserve.traffic.traces.json_log import batch_of_records
from optiserve.traffic.traces.json_values import json_values
from optiserve.traffic.traces.skipped import NO_SESSION, Skipped
from optiserve.traffic.traces.table import Batch, Table

_DEEPEST_SUBAGENT = 20
_BATCH_IDS = 500_000


class AgentSessions(Table):
    """A folder of sessions, or a file that holds one or many, with a row for each request."""

    place = "request"

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self.names = list(AGENT_COLUMNS.values())

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        values = ((file, value) for file in self._files for value in json_values(file))
        records: list[tuple[int, Any]] = []
        numbers, ids = itertools.count(1), 0
        for index, (file, value) in enumerate(values):
            if not is_session(value):
                skipped.add(NO_SESSION, f"in {file.name}")
                continue
            size = value.get("block_size")
            is_global = str(value.get("hash_id_scope")).lower() == "global"
            scope = f"{is_global or index} {size}"
            common = {"session": index, "block_size": size, "hash_id_scope": scope}
            for request in _requests(value["requests"], 0.0, 0):
                records.append((next(numbers), request and {**request, **common}))
                blocks = request and request.get("hash_ids")
                ids += 1 + (len(blocks) if isinstance(blocks, list) else 0)
            if ids >= _BATCH_IDS:
                yield batch_of_records(records, columns, skipped, self.place)
                records, ids = [], 0
        yield batch_of_records(records, columns, skipped, self.place)


def is_session(value: Any) -> bool:
    """Tell an agent session from a log that merely keeps its rows under `requests`."""
    if not isinstance(value, dict) or not isinstance(value.get("requests"), list):
        return False
    entries = (each for each in value["requests"] if isinstance(each, dict))
    return "hash_id_scope" in value or any({"t", "in"} <= each.keys() for each in entries)


def session_files(folder: Path) -> list[Path]:
    """Return the JSON files in a folder, in order of name."""
    with reading(folder):
        entries = list(itertools.islice(folder.iterdir(), MAX_FILES + 1))
        if len(entries) > MAX_FILES:
            raise over_limit(folder, MAX_FILES, "files")
        named = (each for each in entries if ".json" in each.name.lower())
        files = sorted(each for each in named if each.is_file() and not each.name.startswith("."))
        if sum(each.stat().st_size for each in files) > MAX_BYTES:
            raise over_limit(folder, MAX_BYTES, "bytes")
    if not files:
        raise InputError(
            f"{folder}: it holds no JSON file of an agent session.\n"
            "Give a folder of such files, or the file of one log."
        )
    return files


def _requests(entries: list[Any], start: float, depth: int) -> Iterator[dict[str, Any] | None]:
    """Yield the requests of an agent and its subagents, with times from the session's start."""
    entries = [each if isinstance(each, dict) else None for each in entries]
    times = [_number(each, "t") for each in entries]
    # Some recorders count a subagent's times from its own start, and some from the session's.
    offset = start if any(time is not None and time < start for time in times) else 0.0
    for entry, time, following in itertools.zip_longest(entries, times, entries[1:]):
        if entry and isinstance(entry.get("requests"), list) and depth < _DEEPEST_SUBAGENT:
            yield from _requests(
                entry["requests"], start if time is None else time + offset, depth + 1
            )
        elif time is None:
            yield entry
        else:
            request = {**entry, "t": time + offset}
            later, pause = _number(following, "t"), _number(following, "think_time")
            # A `think_time` that is longer than the gap counts from some earlier reply.
            if later is not None and pause is not None and 0 <= pause <= later - time:
                request["api_time"] = later - time - pause
            yield request


def _number(entry: Any, key: str) -> float | None:
    try:
        return float(entry[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
