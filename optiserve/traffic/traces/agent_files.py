"""Reads agent sessions: JSON objects that each hold one session's `requests`."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from optiserve.config.limits import MAX_TOKENS
from optiserve.records.errors import InputError
from optiserve.traffic.source import TYPICAL_PACE
from optiserve.traffic.traces import skipped as reasons
from optiserve.traffic.traces.blocks import Integers
from optiserve.traffic.traces.cells import id_lists
from optiserve.traffic.traces.limits import MAX_BYTES, MAX_FILES, over_limit
from optiserve.traffic.traces.skipped import Skipped

_ENDINGS = tuple(f".{kind}{packed}" for kind in ("json", "jsonl") for packed in ("", ".gz"))
_DEEPEST_SUBAGENT = 20


class Request(NamedTuple):
    time: float
    prompt_tokens: int
    output_tokens: int
    blocks: Integers
    duration: float
    think_time: float | None
    previous: int | None
    """The number of the request that its `think_time` counts from."""
    number: int
    is_subagents: bool


def is_session(value: Any) -> bool:
    """Tell an agent session from a log that merely keeps its rows under `requests`."""
    if not isinstance(value, dict) or not isinstance(value.get("requests"), list):
        return False
    entries = (each for each in value["requests"] if isinstance(each, dict))
    return "hash_id_scope" in value or any({"t", "in"} <= each.keys() for each in entries)


def session_files(folder: Path) -> list[Path]:
    """Return the JSON files in a folder, in order of name."""
    try:
        entries = list(itertools.islice(folder.iterdir(), MAX_FILES + 1))
        named = (each for each in entries if each.name.lower().endswith(_ENDINGS))
        files = sorted(each for each in named if each.is_file() and not each.name.startswith("."))
        size = sum(each.stat().st_size for each in files)
    except OSError as error:
        raise InputError(
            f"{folder}: it cannot be read: {error.strerror}.\nCheck its permissions."
        ) from error
    if len(entries) > MAX_FILES:
        raise over_limit(folder, MAX_FILES, "files")
    if size > MAX_BYTES:
        raise over_limit(folder, MAX_BYTES, "bytes")
    return files


def requests_of(session: Any, name: str, context: int | None, skipped: Skipped) -> list[Request]:
    """Return the usable requests of a session and of its subagents, in order of time."""
    requests: list[Request] = []
    latest: dict[tuple[int, ...], int] = {}
    for index, (entry, time, agent) in enumerate(_entries(session["requests"], 0.0, ()), 1):
        previous, latest[agent] = latest.get(agent), index
        if reason := _fault(entry, time, context or MAX_TOKENS):
            skipped.add(reason, f"request {index} of {name}")
            continue
        assert time is not None
        prompt, output = int(number(entry["in"]) or 0), int(number(entry["out"]) or 0)
        duration = number(entry.get("api_time"))
        requests.append(
            Request(
                time=time,
                prompt_tokens=prompt,
                output_tokens=output,
                blocks=_blocks(entry.get("hash_ids")),
                duration=TYPICAL_PACE * output if duration is None else duration,
                think_time=number(entry.get("think_time")),
                previous=previous,
                number=index,
                is_subagents=bool(agent),
            )
        )
    return sorted(requests, key=lambda each: each.time)


def number(value: Any) -> float | None:
    """Return a finite number that is not negative, also from its spelling, or else None."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    return None


def _entries(
    entries: list[Any], start: float, agent: tuple[int, ...]
) -> Iterator[tuple[Any, float | None, tuple[int, ...]]]:
    """Yield each request, its time in the session, and the path to the subagent that sent it."""
    times = [number(each.get("t")) if isinstance(each, dict) else None for each in entries]
    # Some recorders count a subagent's times from its own start, and some from the session's.
    offset = start if any(time is not None and time < start for time in times) else 0.0
    for index, (entry, time) in enumerate(zip(entries, times, strict=True)):
        inner = entry.get("requests") if isinstance(entry, dict) else None
        if isinstance(inner, list) and len(agent) < _DEEPEST_SUBAGENT:
            yield from _entries(inner, start if time is None else time + offset, (*agent, index))
        else:
            yield entry, None if time is None else time + offset, agent


def _fault(entry: Any, time: float | None, context: int) -> str | None:
    if not isinstance(entry, dict):
        return reasons.NOT_JSON
    prompt, output = number(entry.get("in")), number(entry.get("out"))
    if time is None:
        return reasons.NO_TIME
    if prompt is None or not prompt.is_integer():
        return reasons.NO_PROMPT
    if output is None or not output.is_integer():
        return reasons.NO_OUTPUT
    faults = {
        reasons.HUGE: prompt + output > MAX_TOKENS,
        reasons.FAILED: not output,
        reasons.EMPTY_PROMPT: not prompt,
        reasons.too_long(context): prompt + output > context,
    }
    return next((reason for reason, is_faulty in faults.items() if is_faulty), None)


def _blocks(ids: Any) -> Integers:
    if isinstance(ids, list):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return np.fromiter(ids, dtype=np.int64, count=len(ids))
    return id_lists(pa.array([ascii(ids) if ids else ""]))[0].view(np.int64)
