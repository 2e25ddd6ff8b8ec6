"""The rows of JSON Lines, of a JSON array, or of an object that wraps them, in little memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from optiserve.records.errors import InputError
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.conversation import Unusable, conversation_of
from optiserve.traffic.datasets.limits import MAX_ROW, over_limit
from optiserve.traffic.datasets.messages import is_message

_BETWEEN = re.compile(r"(?:[\s,:\x00\x1a\ufeff]+|(?://|#|```)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
"""What may stand around the rows: punctuation, comments and a Markdown fence."""
_CHUNK = 2_000_000
_LONGEST_WORD = 16
"""An error so near the end of what has been read may only mean that a value was cut there."""
_ITEMS_SEEN = 20
"""A list is one of rows if there is a prompt among so many of its first items."""
_TOO_LARGE = object()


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
            line, value = self._line, self._value()
            if value is _TOO_LARGE:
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
            if value is _TOO_LARGE and opening == "[":
                raise over_limit(f"{self._path}:{self._line}", MAX_ROW, "characters in a row")
            if value is _TOO_LARGE:
                yield from self._inside()
            elif opening == "[" or (isinstance(value, dict) and _is_row(value)):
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
            while not self._is_whole and len(self._text) - self._at < MAX_ROW:
                more = self._file.read(_CHUNK)
                self._text, self._at, self._is_whole = self._text[self._at :] + more, 0, not more
            between = _BETWEEN.match(self._text, self._at)
            if not between or between.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._go_to(between.end())

    def _go_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.pos + _LONGEST_WORD > len(self._text) or "Unterminated" in error.msg
            if is_cut and not self._is_whole:
                return _TOO_LARGE
            raise self._broken(error.pos, error.msg.removesuffix(" at")) from None
        except (RecursionError, ValueError):
            raise self._broken(self._at, "Too deep a nesting or too long a number") from None
        if end - self._at > MAX_ROW:
            return _TOO_LARGE
        self._go_to(end)
        return value

    def _broken(self, at: int, cause: str) -> InputError:
        line = self._line + self._text[self._at : at].rstrip().count("\n")
        return InputError(
            f"{self._path}: line {line} is not JSON ({cause}).\nMend it, or export the file again."
        )


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and all(map(is_message, items)) and not _thread_is_named(items[0])


def _thread_is_named(message: dict[str, Any]) -> bool:
    return names.first(names.filled(message), names.THREAD) is not None


def _is_row(value: Any) -> bool:
    try:
        conversation_of(value)
    except Unusable:
        return False
    return True


def _has_rows(items: list[Any]) -> bool:
    return any(isinstance(each, dict | list) and _is_row(each) for each in items[:_ITEMS_SEEN])


def _unwrapped(value: Any) -> list[Any] | None:
    """Return the rows that a file's only object holds, or None if it is a row itself."""
    if not isinstance(value, dict):
        return None
    parts = {
        name: list(part.values()) if isinstance(part, dict) else part
        for name, part in value.items()
        if part and isinstance(part, dict | list)
    }
    is_row = _is_row(value)
    if is_row and any(names.plain(k) in names.CHAT and _is_talk(v) for k, v in parts.items()):
        return None
    texts = {name: part for name, part in parts.items() if isinstance(part[0], str | None)}
    has_prompts = any(names.plain(name) in (*names.PROMPT, *names.PLURAL) for name in texts)
    is_even = len(parts) == len(value) and len(set(map(len, parts.values()))) == 1
    is_nested = any(isinstance(value[name], dict) and _is_row(value[name]) for name in texts)
    if has_prompts and is_even and not is_nested:
        # A list or an index for each column, as pandas and `datasets` write them.
        return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
    lists = [part for name, part in parts.items() if _has_rows(part) and not _is_chat(part)]
    plural = [part for name, part in texts.items() if names.plain(name) in (*names.PLURAL, "data")]
    if rows := [row for part in lists or plural for row in part]:
        shared = (*names.SYSTEM, *names.LENGTH, "instruction")
        outer = {name: each for name, each in value.items() if names.plain(name) in shared}
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        return [outer | row if isinstance(row, dict) else row for row in rows]
    if is_row:
        return None
    if len(value) == 1 and parts and not _is_row(inner := next(iter(value.values()))):
        return _unwrapped(inner) if isinstance(inner, dict) else inner
    return list(value.values()) if _has_rows(list(value.values())) else None


def _is_talk(items: list[Any]) -> bool:
    """Return whether a list under a conversation's name is one, and not a list of them."""
    return not any(
        isinstance(each, list)
        or (isinstance(each, dict) and names.filled(each).keys() & names.CHAT)
        for each in items[:_ITEMS_SEEN]
    )
