"""Reads a log of any format into arrays, with one entry for each usable request."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optiserve.config.limits import MAX_TOKENS
from optiserve.records.errors import InputError, Problem
from optiserve.traffic.traces import skipped as reasons
from optiserve.traffic.traces.blocks import Blocks, Integers
from optiserve.traffic.traces.cells import Floats, Numbers, keys
from optiserve.traffic.traces.columns import (
    REQUIRED,
    UNITS,
    Columns,
    Role,
    find_columns,
    layout_of,
    shown,
    unit_in,
)
from optiserve.traffic.traces.conversations import session_of_each
from optiserve.traffic.traces.skipped import Skipped
from optiserve.traffic.traces.table import Batch, Table
from optiserve.traffic.traces.times import Times

_CACHED = (Role.CACHE_READ, Role.CACHE_WRITTEN)
_COUNTS = (Role.PROMPT, Role.OUTPUT, *_CACHED, Role.BLOCK_SIZE)
_IDS = (Role.SESSION, Role.CHAT, Role.PARENT)
_EXAMPLES = {
    Role.TIME: ("the time of each request", "timestamp"),
    Role.PROMPT: ("the prompt's length", "prompt_tokens"),
    Role.OUTPUT: ("the answer's length", "output_tokens"),
}
_NAMES_SHOWN = 12
_UNREADABLE = -1


@dataclass
class Log:
    """The usable requests of a log, in order of time."""

    kind: str
    times: Floats
    """In seconds from the first."""
    prompts: NDArray[np.int32]
    outputs: NDArray[np.int32]
    rows: Integers
    """The position of each among the rows that were read, by which `blocks` knows it."""
    durations: NDArray[np.float32] | None
    sessions: NDArray[np.int32] | None
    """The index of the first request of each one's session."""
    blocks: Blocks | None
    block_size: int | None
    """The size that the log itself states."""
    skipped: Skipped
    notes: list[str]


def read_log(path: Path, table: Table, context: int | None) -> Log:
    """Read every row. Raises `InputError` if too few of them can be used."""
    columns, skipped = _columns(path, table), Skipped(path)
    collector = _Collector(dict(columns), table)
    try:
        with contextlib.closing(table.batches(collector.columns, skipped)) as batches:  # type: ignore[type-var]
            for batch in batches:
                collector.add(batch)
        times = collector.times.seconds()
    except Problem as problem:
        raise InputError(f"{path}: the column {shown(columns[Role.TIME])} {problem}") from None
    if not len(times):
        skipped.check(0)
    places, prompts, outputs = map(collector.take, (None, Role.PROMPT, Role.OUTPUT))
    for role in columns.keys() & _CACHED:
        prompts += np.where(prompts < 0, 0, np.maximum(collector.take(role), 0))
    faults = {
        reasons.NO_TIME: np.isnan(times),
        reasons.NO_PROMPT: prompts < 0,
        reasons.NO_OUTPUT: outputs < 0,
        reasons.HUGE: prompts + outputs > MAX_TOKENS,
        reasons.FAILED: outputs == 0,
        reasons.EMPTY_PROMPT: prompts == 0,
        reasons.too_long(context or MAX_TOKENS): prompts + outputs > (context or MAX_TOKENS),
    }
    is_used = np.ones(len(times), dtype=bool)
    for reason, is_faulty in faults.items():
        if count := int((is_faulty := is_faulty & is_used).sum()):
            skipped.add(reason, f"{table.place} {places[is_faulty.argmax()]}", count)
            is_used &= ~is_faulty
    skipped.check(int(is_used.sum()))
    rows = np.flatnonzero(is_used)
    rows = rows[np.argsort(times[rows], kind="stable")]
    times = times[rows] - times[rows[0]]
    ids = {role: collector.take(role) for role in _IDS if role in columns}
    stated = collector.take(Role.BLOCK_SIZE).max() if Role.BLOCK_SIZE in columns else 0
    return Log(
        kind=layout_of(columns),
        times=times,
        prompts=prompts[rows],
        outputs=outputs[rows],
        rows=rows,
        durations=collector.take(Role.DURATION)[rows] if Role.DURATION in columns else None,
        sessions=session_of_each(ids, rows),
        blocks=collector.blocks,
        block_size=int(stated) if stated > 0 else None,
        skipped=skipped,
        notes=[*_column_notes(columns), *collector.times.notes],
    )


class _Collector:
    """Turns batches of cells into compact arrays. `columns` are those that it still wants."""

    def __init__(self, columns: Columns, table: Table) -> None:
        commas = table.may_have_decimal_commas
        self.columns = columns
        self.times = Times(columns, commas)
        self.blocks = Blocks() if Role.BLOCKS in columns else None
        self._counts = {role: Numbers("tokens?", True, commas) for role in _COUNTS}
        unit = unit_in(columns[Role.DURATION], Role.DURATION) if Role.DURATION in columns else None
        self._duration_scale, spellings = UNITS[unit or "seconds"]
        self._durations = Numbers(spellings, False, commas)
        self._parts: dict[Role | None, list[NDArray[Any]]] = defaultdict(list)

    def add(self, batch: Batch) -> None:
        if not len(batch.places):
            return
        self._parts[None].append(batch.places.astype(np.int32))
        self.times.add(batch.cells[Role.TIME], batch.cells.get(Role.DATE))
        for role, cells in batch.cells.items():
            if role in _COUNTS:
                self._parts[role].append(_whole(self._counts[role].read(cells)))
            elif role in _IDS:
                self._parts[role].append(keys(cells))
            elif role is Role.DURATION:
                seconds = np.full(len(cells), np.nan)
                # A pause can do without the duration, so doubt about it refuses nothing.
                with contextlib.suppress(Problem):
                    seconds = self._durations.read(cells) * self._duration_scale
                self._parts[role].append(np.clip(seconds, 0, MAX_TOKENS).astype(np.float32))
            elif role is Role.BLOCKS and self.blocks:
                self.blocks.add(cells)
                if self.blocks.is_full:
                    del self.columns[role]

    def take(self, role: Role | None) -> NDArray[Any]:
        """Hand over a whole column, or with None the place of each row."""
        return np.concatenate(self._parts.pop(role))


def _whole(values: Floats) -> NDArray[np.int32]:
    is_count = np.isfinite(values) & (values >= 0) & (values == np.round(values))
    return np.where(is_count, np.minimum(values, MAX_TOKENS + 1), _UNREADABLE).astype(np.int32)


def _columns(path: Path, table: Table) -> Columns:
    if not table.names:
        raise InputError(f"{path}: it holds no requests.\nExport the log again.")
    columns = find_columns(table.names)
    if missing := [_EXAMPLES[role] for role in REQUIRED if role not in columns]:
        names = ", ".join(map(shown, table.names[:_NAMES_SHOWN]))
        raise InputError(
            f"{path}: no column holds {' or '.join(what for what, _ in missing)}. "
            f"It has {names}{' and more' * (len(table.names) > _NAMES_SHOWN)}.\n"
            f"Add or rename a column: {', '.join(name for _, name in missing)}."
        )
    return columns


def _column_notes(columns: Columns) -> list[str]:
    if layout_of(columns) != "request log":
        return []
    time, prompt, output = (shown(columns[role]) for role in REQUIRED)
    prompt = " plus ".join([prompt, *(shown(columns[role]) for role in _CACHED if role in columns)])
    session = f", sessions from {shown(columns[Role.SESSION])}" if Role.SESSION in columns else ""
    return [f"Times come from {time}{session}, prompts from {prompt} and answers from {output}."]
