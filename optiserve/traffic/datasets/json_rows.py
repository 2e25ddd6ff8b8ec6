"""The rows of JSON Lines, of a JSON array, or of an object that wraps them, in little memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from optiserve.records.errors import InputError
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.conversation import Unusable, conversation_of
from optiserve.traffic.datasets.limits import MAX_ROW
from optiserve.traffic.datasets.messages import role_of
from optiserve.traffic.traces.files import over_limit

_BETWEEN = re.compile(r"(?:[\s,:\x00\x1a\ufeff]+|(?://|#|```)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
"""What may stand around the rows: punctuation, comments and a Markdown fence."""
_CHUNK = 250_000
"""So many characters are held ahead, or those of the longest row if a value needs more."""
_LONGEST_WORD = 16
"""An error so near the end of what has been read may only mean that a value was cut there."""
_ITEMS_SEEN = 20
"""A list is one of rows if there is a prompt among so many of its first items."""
_IN_PIECES = object()
"""Stands for a value that cannot be decoded at once."""
_WRAPPER_KEYS = {"data", "instruction", *names.PLURAL, *names.SYSTEM}
"""An object with no other prompt than these may be a wrapper, and no row."""


class JsonRows:
    """Yields each row after its place. A value too large to be a row is read piece by piece."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._decoder = json.JSONDecoder(strict=False)
        self._text, self._at, self._line, self._is_whole = "", 0, 1, False
        self._rows = 0

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        is_first = True
        while self._peek():
            line = self._line
            try:
                value = self._value()
            except InputError:
                if self._peek() != "[":
                    raise
                # Piece by piece, an array may have a last comma and comments.
                value = _IN_PIECES
            if value is _IN_PIECES:
                rows = self._inside()
            elif isinstance(value, list) and not _is_chat(value):
                rows = iter(value)
            elif is_first and not self._peek() and (inner := _unwrapped(value)) is not None:
                rows = iter(inner)
            else:
                rows = iter(())
                yield f"line {line}", value
            for row in rows:
                self._rows += 1
                yield f"row {self._rows}", row
            is_first = False

    def _inside(self) -> Iterator[Any]:
        """Yield the items of the array that begins here, or those of an object's large arrays."""
        place, opening = f"{self._path}:{self._line}", self._peek()
        if opening not in "[{":
            raise over_limit(place, MAX_ROW, "characters in a row")
        self._at += 1
        has_rows = False
        while (mark := self._peek()) not in ("]", "}"):
            if not mark:
                raise self._broken(self._at, "The file ends too early")
            value = self._value()
            if value is _IN_PIECES and opening == "[":
                raise over_limit(f"{self._path}:{self._line}", MAX_ROW, "characters in a row")
            if value is _IN_PIECES:
                yield from self._inside()
            elif opening == "[" or (isinstance(value, dict) and _columns(value)):
                yield value
            elif isinstance(value, list) and _has_rows(value):
                yield from value
            else:
                continue
            has_rows = True
        self._at += 1
        if not has_rows:
            raise over_limit(place, MAX_ROW, "characters in a row")

    def _peek(self) -> str:
        """Go to the next value or bracket, and return its first character, or none at the end."""
        while True:
            self._read_ahead(_CHUNK)
            between = _BETWEEN.match(self._text, self._at)
            if not between or between.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._go_to(between.end())

    def _read_ahead(self, least: int) -> bool:
        """Hold so many characters from here on, and return whether any had to be read."""
        if self._is_whole or len(self._text) - self._at >= least:
            return False
        more = self._file.read(least)
        self._text, self._at = self._text[self._at :] + more, 0
        self._is_whole = len(more) < least
        return True

    def _go_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.pos + _LONGEST_WORD > len(self._text) or "Unterminated" in error.msg
            if is_cut and not self._is_whole:
                return self._value() if self._read_ahead(MAX_ROW) else _IN_PIECES
            raise self._broken(error.pos, error.msg.removesuffix(" at")) from None
        except (RecursionError, ValueError):
            raise self._broken(self._at, "Too deep a nesting or too long a number") from None
        if end - self._at > MAX_ROW:
            return _IN_PIECES
        self._go_to(end)
        return value

    def _broken(self, at: int, cause: str) -> InputError:
        line = self._line + self._text[self._at : at].rstrip().count("\n")
        return InputError(
            f"{self._path}: line {line} is not JSON ({cause}).\nMend it, or export the file again."
        )


def _is_chat(items: list[Any]) -> bool:
    """Return whether these are the messages of one conversation."""
    is_said = bool(items) and all(map(role_of, items))
    return is_said and names.first(names.filled(items[0]), names.THREAD) is None


def _columns(value: Any) -> set[str]:
    """Return the columns that a row's prompt comes from, or none if it is no row."""
    try:
        return set(conversation_of(value).columns)
    except Unusable:
        return set()


def _has_rows(items: list[Any]) -> bool:
    return any(isinstance(each, dict | list) and _columns(each) for each in items[:_ITEMS_SEEN])


def _unwrapped(value: Any) -> list[Any] | None:
    """Return the rows that a file's only object holds, or None if it is a row itself."""
    if not isinstance(value, dict):
        return None
    if rows := _from_columns(value):
        return rows
    columns = _columns(value)
    if columns - _WRAPPER_KEYS:
        return None
    lists = {name: part for name, part in value.items() if isinstance(part, list)}
    of_rows = [part for part in lists.values() if _has_rows(part)]
    of_texts = [
        part for name, part in lists.items() if names.plain(name) in ("data", *names.PLURAL)
    ]
    if rows := [row for part in of_rows or of_texts for row in part]:
        shared = (*names.SYSTEM, *names.LENGTH, "instruction")
        outer = {name: each for name, each in value.items() if names.plain(name) in shared}
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        return [outer | row if isinstance(row, dict) else row for row in rows]
    inner = list(value.values())
    if columns:
        return None
    return next(filter(None, map(_unwrapped, inner)), inner if _has_rows(inner) else None)


def _from_columns(value: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a list or an index for each column, as `datasets` and pandas write."""
    parts = {
        name: list(part.values()) if isinstance(part, dict) else part
        for name, part in value.items()
        if part and (isinstance(part, list) or (isinstance(part, dict) and min(part).isdigit()))
    }
    if len(parts) < len(value) or len(set(map(len, parts.values()))) != 1:
        return None
    prompts = [
        part
        for name, part in parts.items()
        if names.plain(name) in names.PROMPT - set(names.CHAT) and isinstance(part[0], str)
    ]
    rows = zip(*parts.values(), strict=True)
    return [dict(zip(parts, row, strict=True)) for row in rows] if prompts else None
