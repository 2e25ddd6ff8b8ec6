"""Reads a log of any format into arrays, with one entry for each usable request."""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from optiserve.config.limits import MAX_TOKENS
from optiserve.records.errors import InputError, Problem
from optiserve.traffic.traces import skipped as reasons
from optiserve.traffic.traces.blocks import Blocks, Spans, block_size
from optiserve.traffic.traces.cells import Counts, Floats, Integers, Numbers, are_blank, keys
from optiserve.traffic.traces.clock import spread, tick_of
from optiserve.traffic.traces.columns import (
    AGENTS,
    BAILIAN,
    MOONCAKE,
    OTHER,
    REQUIRED,
    UNITS,
    Columns,
    Role,
    find_columns,
    is_total,
    layout_of,
    shown,
    unit_in,
)
from optiserve.traffic.traces.conversations import session_of_each
from optiserve.traffic.traces.skipped import Skipped
from optiserve.traffic.traces.table import Batch, Table
from optiserve.traffic.traces.times import Times

_PARTS = {Role.PROMPT: (Role.CACHE_READ, Role.CACHE_WRITTEN), Role.OUTPUT: (Role.THOUGHTS,)}
"""The counts that some providers keep apart from the prompt's and the answer's."""
_COUNTS = (*_PARTS, *itertools.chain(*_PARTS.values()), Role.BLOCK_SIZE, Role.REQUESTS)
_IDS = (Role.SESSION, Role.CHAT, Role.PARENT)
_EXAMPLES = {
    Role.TIME: ("the time of each request", "timestamp"),
    Role.PROMPT: ("the prompt's length", "prompt_tokens"),
    Role.OUTPUT: ("the answer's length", "output_tokens"),
}
_USUAL_BLOCK_SIZES = {MOONCAKE: 512, BAILIAN: 16, AGENTS: 64}
_NAMES_SHOWN = 12
_UNREADABLE, _BLANK = -1, -2


@dataclass
class Log:
    """The usable requests of a log, in order of time."""

    kind: str
    times: Floats
    """In seconds from the first."""
    has_clock: bool
    """Whether the times say anything of when sessions start."""
    prompts: Counts
    outputs: Counts
    durations: NDArray[np.float32] | None
    sessions: Counts | None
    """The index of the first request of each one's session."""
    spans: Spans | None
    skipped: Skipped
    notes: list[str]


def read_log(path: Path, table: Table, context: int | None) -> Log:
    """Read every row. Raises `InputError` if too few of them can be used."""
    columns, skipped = _columns(path, table), Skipped(path)
    collector = _Collector(dict(columns), table)
    try:
        for batch in table.batches(collector.columns, skipped):
            collector.add(batch)
        times = collector.times.seconds()
    except Problem as problem:
        raise InputError(f"{path}: the column {shown(columns[Role.TIME])} {problem}") from None
    if not len(times):
        skipped.check(0)
    if Role.REQUESTS in columns and collector.take(Role.REQUESTS).max() > 1:
        raise InputError(
            f"{path}: its rows sum up several requests, as {shown(columns[Role.REQUESTS])} says.\n"
            "Export one row for each request, or remove that column if it means something else."
        )
    places, prompts, outputs = map(collector.take, (None, Role.PROMPT, Role.OUTPUT))
    for counts, parts in zip((prompts, outputs), _PARTS.values(), strict=True):
        for role in columns.keys() & parts:
            counts += np.where(counts < 0, 0, np.maximum(collector.take(role), 0))
    if is_total(columns[Role.OUTPUT]):
        outputs = np.where(outputs < 0, outputs, np.maximum(outputs - prompts, _UNREADABLE))
    rows = _usable(times, prompts, outputs, context or MAX_TOKENS, skipped, table.place, places)
    rows = rows[np.argsort(times[rows], kind="stable")]
    times = times[rows] - times[rows[0]]
    kind, notes = layout_of(columns), [*_column_notes(columns), *collector.times.notes]
    if not (has_clock := kind != AGENTS and bool(times[-1])):
        cause = "Its sessions have no common clock" if kind == AGENTS else "Its times are all equal"
        notes.append(f"{cause}, so they start at random moments.")
    elif tick := tick_of(times):
        times = spread(times, tick)
        notes.append(
            f"Its clock ticks every {tick:.3g} s, so the requests of each tick are spread "
            "over it at random, in their order."
        )
    spans = collector.spans(prompts, rows, _USUAL_BLOCK_SIZES.get(kind), notes)
    ids = {role: collector.take(role) for role in _IDS if role in columns}
    return Log(
        kind=kind,
        times=times,
        has_clock=has_clock,
        prompts=prompts[rows],
        outputs=outputs[rows],
        durations=collector.take(Role.DURATION)[rows] if Role.DURATION in columns else None,
        sessions=session_of_each(ids, rows),
        spans=spans,
        skipped=skipped,
        notes=notes,
    )


def _usable(
    times: Floats,
    prompts: Counts,
    outputs: Counts,
    context: int,
    skipped: Skipped,
    place: str,
    places: Counts,
) -> Integers:
    """Return the rows that can be sent, and count each of the others under its first fault."""
    faults = {
        reasons.NO_TIME: np.isnan(times),
        reasons.NO_COUNTS: (prompts == _BLANK) & (outputs == _BLANK),
        reasons.NO_PROMPT: prompts < 0,
        reasons.NO_OUTPUT: outputs == _UNREADABLE,
        reasons.HUGE: prompts + outputs > MAX_TOKENS,
        reasons.FAILED: outputs <= 0,
        reasons.EMPTY_PROMPT: prompts == 0,
        reasons.too_long(context): prompts + outputs > context,
    }
    is_used = np.ones(len(times), dtype=bool)
    for reason, is_faulty in faults.items():
        if count := int((is_faulty := is_faulty & is_used).sum()):
            skipped.add(reason, f"{place} {places[is_faulty.argmax()]}", count)
            is_used &= ~is_faulty
    skipped.check(int(is_used.sum()))
    return np.flatnonzero(is_used)


class _Collector:
    """Turns batches of cells into compact arrays. `columns` are those that it still wants."""

    def __init__(self, columns: Columns, table: Table) -> None:
        commas = table.may_have_decimal_commas
        self.columns = columns
        self.times = Times(columns, commas)
        self._blocks = Blocks()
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
                self._parts[role].append(_whole(self._counts[role].read(cells), cells))
            elif role in _IDS:
                self._parts[role].append(keys(cells))
            elif role is Role.DURATION:
                seconds = np.full(len(cells), np.nan)
                # A pause can do without the duration, so doubt about it refuses nothing.
                with contextlib.suppress(Problem):
                    seconds = self._durations.read(cells) * self._duration_scale
                self._parts[role].append(np.clip(seconds, 0, MAX_TOKENS).astype(np.float32))
            elif role is Role.BLOCKS:
                scopes = batch.cells.get(Role.SCOPE)
                self._blocks.add(cells, None if scopes is None else keys(scopes))
                if self._blocks.is_full:
                    del self.columns[role]

    def spans(
        self, prompts: Counts, rows: Integers, usual: int | None, notes: list[str]
    ) -> Spans | None:
        """Hand over the spans of these rows, if they have ids, and note what had to be assumed."""
        blocks, self._blocks = self._blocks, Blocks()
        known = rows[rows < len(blocks.counts)]
        if not blocks.counts[known].any():
            return None
        stated = Role.BLOCK_SIZE in self.columns
        sizes = self.take(Role.BLOCK_SIZE) if stated else np.zeros_like(prompts)
        if (sizes[known] <= 0).any():
            size = block_size(blocks.counts[known], prompts[known], usual)
            sizes[sizes <= 0] = size
            notes.append(f"Each block id is taken to stand for {size:,} tokens.")
        if len(known) < len(rows):
            notes.append(
                f"Prefix reuse and the loads come from its first {len(known):,} requests, "
                "since the block ids of more are not read."
            )
        return blocks.spans(prompts, sizes).in_order(rows)

    def take(self, role: Role | None) -> NDArray[Any]:
        """Hand over a whole column, or with None the place of each row."""
        return np.concatenate(self._parts.pop(role))


def _whole(values: Floats, cells: pa.Array) -> Counts:
    is_count = np.isfinite(values) & (values >= 0) & (values == np.round(values))
    counts = np.where(is_count, np.minimum(values, MAX_TOKENS + 1), _UNREADABLE).astype(np.int32)
    counts[np.flatnonzero(~is_count)[are_blank(cells.filter(~is_count))]] = _BLANK
    return counts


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
            + " A file of prompts is a `dataset`."
            * (len(missing) == len(REQUIRED))
        )
    return columns


def _column_notes(columns: Columns) -> list[str]:
    if layout_of(columns) != OTHER:
        return []
    time = shown(columns[Role.TIME])
    prompt, output = (
        " plus ".join(shown(columns[role]) for role in (whole, *parts) if role in columns)
        for whole, parts in _PARTS.items()
    )
    output += " less the prompt" * is_total(columns[Role.OUTPUT])
    session = f", sessions from {shown(columns[Role.SESSION])}" if Role.SESSION in columns else ""
    return [f"Times come from {time}{session}, prompts from {prompt} and answers from {output}."]
