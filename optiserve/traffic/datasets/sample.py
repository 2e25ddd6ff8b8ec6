"""Reads a dataset once from end to end, and keeps a sample that fits in memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optiserve.config.limits import MAX_TURNS
from optiserve.records.errors import InputError
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.conversation import (
    NO_PROMPT,
    Conversation,
    Unusable,
    conversation_of,
)
from optiserve.traffic.datasets.hub import hub_rows, is_on_hub
from optiserve.traffic.datasets.limits import SAMPLE_CHARACTERS, SAMPLE_ROWS
from optiserve.traffic.datasets.messages import role_of

_MOST_BROKEN = 0.5
"""A dataset is refused if more than this share of its rows cannot be read."""
_LONG_TEXT = 40
"""A column that is not read is pointed out if a cell of it has so many characters."""
_ROWS_SEEN = 200
"""Such columns are looked for in so many of the first rows."""


@dataclass
class Row:
    """A conversation, where it first stands in the dataset, and how often it does."""

    conversation: Conversation
    place: str
    copies: int = 1

    @property
    def characters(self) -> int:
        """Its size. A text that is not all ASCII counts twice, as it takes more memory."""
        texts = (each.content for each in self.conversation.messages)
        return sum(len(text) * (1 if text.isascii() else 2) for text in texts)

    @property
    def has_lost_characters(self) -> bool:
        return any("\ufffd" in each.content for each in self.conversation.messages)


class Sample:
    """The rows whose prompts have the lowest hashes, which their order and length do not sway.

    Only the first `turns` turns of each conversation are kept. Raises `InputError` if the dataset
    cannot be read.
    """

    def __init__(self, dataset: str, turns: int, env: Mapping[str, str]) -> None:
        from optiserve.traffic.datasets.files import rows_of

        self.notes: list[str] = []
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}
        self.readable = 0
        """How many rows of the whole dataset have a prompt."""
        self.shortened = 0
        """How many of them have more than `turns` turns."""
        self._kept: dict[int, Row] = {}
        self._highest_first: list[int] = []
        self._characters, self._ceiling = 0, float("inf")
        self._unread: dict[str, None] = {}

        is_hub = is_on_hub(dataset)
        rows = hub_rows(dataset, env, self.notes) if is_hub else rows_of(Path(dataset), self.notes)
        try:
            for place, row in _gathered(_first_branches(rows, self.notes)):
                self._read(place, row, turns)
        except RecursionError:
            raise InputError(f"{dataset}: a row is nested too deeply.\nRemove it.") from None
        self._check(dataset)
        self.rows = [self._kept[key] for key in sorted(self._kept)]
        self.notes += self._notes_on_columns()

    def _read(self, place: str, row: Any, turns: int) -> None:
        is_early = self.readable + self.skipped.total() < _ROWS_SEEN
        if is_early and isinstance(row, dict):
            long = (k for k, v in row.items() if isinstance(v, str) and len(v) >= _LONG_TEXT)
            self._unread |= dict.fromkeys(long)
        try:
            conversation = conversation_of(row)
        except Unusable as unusable:
            if (reason := str(unusable)) not in self.skipped:
                is_named = reason == NO_PROMPT and isinstance(row, dict)
                given = [name for name in row if row[name]] if is_named else []
                found = f", which has only {names.shown(given)}" if given else ""
                self.first_skipped[reason] = place + found
            self.skipped[reason] += 1
            return
        self.readable += 1
        if len(conversation.answers) > turns:
            self.shortened += 1
            answers = conversation.answers[:turns]
            messages = conversation.messages[: answers[-1] + 1]
            conversation = conversation._replace(messages=messages, answers=answers)
        self._offer(Row(conversation, place))

    def _offer(self, row: Row) -> None:
        prompt = "\0".join(each.content for each in row.conversation.messages[:-1])
        key = int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:8])
        if key in self._kept:
            self._kept[key].copies += 1
        elif key < self._ceiling:
            self._kept[key] = row
            self._characters += row.characters
            heapq.heappush(self._highest_first, -key)
        while len(self._kept) > SAMPLE_ROWS or (
            self._characters > SAMPLE_CHARACTERS and len(self._kept) > 1
        ):
            self._ceiling = highest = -heapq.heappop(self._highest_first)
            self._characters -= self._kept.pop(highest).characters

    def _check(self, dataset: str) -> None:
        rows = self.readable + self.skipped.total()
        if not rows:
            raise InputError(f"{dataset}: it holds no prompts.\nExport the dataset again.")
        if self.skipped.total() > _MOST_BROKEN * rows:
            reason, count = self.skipped.most_common(1)[0]
            remedy = (
                "Put the text under `prompt`, or a conversation under `messages`. "
                + names.OR_A_TRACE
                if reason == NO_PROMPT
                else "Write the number of tokens in digits alone, such as 2000."
            )
            raise InputError(
                f"{dataset}: {count:,} of its {rows:,} rows {reason}. "
                f"The first is {self.first_skipped[reason]}.\n{remedy}"
            )

    def _notes_on_columns(self) -> Iterator[str]:
        read = {name: None for row in self.rows for name in row.conversation.columns}
        if len(read) > 1:
            yield f"The prompts are made of the columns {names.shown(list(read))}."
        used = {*read, *names.ANSWER}
        if unread := [name for name in self._unread if names.plain(name) not in used]:
            yield f"The text under {names.shown(unread)} is no part of the prompts."


def _first_branches(rows: Iterable[tuple[str, Any]], notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Leave out the messages of a tree that reply to any but the last one that was kept."""
    seen: set[str] = set()
    last, others = None, 0
    for place, row in rows:
        if role_of(row):
            fields = names.filled(row)
            own = str(names.first(fields, names.MESSAGE_ID))
            parent = names.first(fields, names.PARENT_ID)
            if parent is None or str(parent) not in seen:
                seen.clear()
            is_other = bool(seen) and str(parent) != last
            seen.add(own)
            if is_other:
                others += 1
                continue
            last = own
        yield place, row
    if others:
        notes.append(f"Messages outside their conversation's first branch, not sent: {others:,}.")


def _gathered(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Join rows that each hold one message into conversations, and pass the others on.

    A conversation ends where its id changes. Without ids, it ends before a system message, and
    between two messages of a user.
    """
    talk: list[Any] = []
    start, last_thread, last_role = "", None, None
    for place, row in rows:
        role = role_of(row)
        thread = names.first(names.filled(row), names.THREAD) if role else None
        is_new = thread is None and (role == "system" or role == last_role == "user")
        if talk and (not role or is_new or thread != last_thread or len(talk) > 2 * MAX_TURNS):
            yield start, _as_row(talk)
            talk = []
        if role:
            start = start if talk else place
            talk.append(row)
        else:
            yield place, row
        last_thread, last_role = thread, role
    if talk:
        yield start, _as_row(talk)


def _as_row(talk: list[Any]) -> Any:
    """Return a user's lone message as it is, so that its other columns are read too."""
    return talk[0] if len(talk) == 1 and role_of(talk[0]) == "user" else talk
