"""What a server's streamed reply says of its tokens, whether or not they carry text.

A special token or half a character has no text. With a reasoning or tool-call parser, as gpt-oss
always has, vLLM sends no chunk at all for a token that the parser keeps. But it opens a chat reply
only once the first token is made, and closes it with the last.
"""

import contextlib
import json
from typing import Any

_LONGEST_MESSAGE = 2000
"""The characters of a server's error that are kept, since it may quote the whole prompt."""
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "function_call")
_BEFORE_GENERATION = ("response.created", "response.queued", "response.in_progress")
"""The events that `/v1/responses` sends as it accepts a request."""


def event_of(line: str) -> dict[str, Any]:
    """Return the object in a line of a stream, which is empty for a comment or the last line."""
    data = line.removeprefix("data:").strip()
    return json.loads(data) if line.startswith("data:") and data.startswith("{") else {}


def has_output(choice: dict[str, Any]) -> bool:
    """Return whether a chunk's choice holds text, reasoning or part of a tool call."""
    return bool(choice.get("text")) or any(map((choice.get("delta") or {}).get, _OUTPUT_FIELDS))


def refusal(status: int, reason: str, body: str) -> str:
    """Return an HTTP error as one line, with the server's own message: `400 Bad Request: ...`."""
    message: Any = body
    with contextlib.suppress(ValueError):
        message = json.loads(body)
        for name in ("error", "detail", "message"):
            if isinstance(message, dict):
                message = message.get(name) or message
    said = " ".join(str(message).split())[:_LONGEST_MESSAGE]
    return f"{status} {reason}".strip() + (f": {said}" if said else "")


class Reply:
    """Follows the events of one reply, to tell when its first and last tokens were made."""

    def __init__(self) -> None:
        self.last: float | None = None
        self.tokens: int | None = None
        """The server's latest count."""
        self.chunks = 0
        """How many events have stood for a new token."""
        self.finish_reason: str | None = None
        self._opened: float | None = None
        self._first: float | None = None
        self._first_count: int | None = None
        self._longest_gap = 0.0

    def add(self, event: dict[str, Any], now: float) -> bool:
        """Take in an event that arrived at `now`, and say whether it stands for a new token."""
        count = (event.get("usage") or {}).get("completion_tokens")
        is_token = self._is_token(event, count, now)
        if is_token:
            if self.last is None:
                self._first, self._first_count = now, count
            else:
                self._longest_gap = max(self._longest_gap, now - self.last)
            self.last = now
            self.chunks += 1
        self.tokens = self.tokens if count is None else count
        return is_token

    @property
    def first(self) -> float | None:
        """The opening chunk's time if tokens were withheld after it, or else the first chunk's."""
        if self._opened is None or self._first is None:
            return self._first
        if self._first_count is not None:
            withheld = self._first_count > 1
        else:
            # With no running count, the missing tokens are taken to lie in the longest silence.
            is_longest = self._first - self._opened > self._longest_gap
            withheld = is_longest and self.chunks < (self.tokens or 0)
        return self._opened if withheld else self._first

    def stopped_before(self, tokens: int) -> bool:
        """Return whether the server ended the reply of its own accord, short of `tokens`."""
        return self.finish_reason in ("stop", "tool_calls") and (self.tokens or tokens) < tokens

    def _is_token(self, event: dict[str, Any], count: int | None, now: float) -> bool:
        if str(event.get("type")).startswith("response."):
            return event["type"] not in _BEFORE_GENERATION
        if not event.get("choices"):
            # The closing count. It marks the end only where no chunk did.
            counted = self.chunks if self.tokens is None else self.tokens
            return self.finish_reason is None and (count or 0) > counted
        choice = event["choices"][0]
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if has_output(choice) or choice.get("token_ids") or (count or 0) > (self.tokens or 0):
            return True
        if self._opened is None and self.last is None and "role" in (choice.get("delta") or {}):
            self._opened = now
            return False
        return count is None
