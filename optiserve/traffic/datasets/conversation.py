"""One row of a dataset as a conversation, of which a lone prompt is the shortest."""

import re
from typing import Any, NamedTuple

from optiserve.records.traffic import Message
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.messages import (
    has_media,
    has_reasoning,
    joined,
    listed,
    messages_in,
    parsed,
    role_of,
    text_of,
)
from optiserve.traffic.datasets.names import filled, first

_PARTS = names.PROMPT.difference(names.CHAT).union(names.CHOICES, names.PLURAL)
NO_PROMPT = "have no prompt"
BAD_LENGTH = "have an answer length that is not a whole number"
_NO_LENGTH = re.compile(r"0|-\d*|n/?a|#n/a|nan|null|none|inf|\\n", re.IGNORECASE)
_LENGTH = re.compile(r"'?\+?(\d{1,9}|\d{1,3}(?:[,.'\u2019_\s]\d{3}){1,2})(?:[.,]0{1,2}|\.0{4,})?")
"""A whole number as a spreadsheet may write it, such as `1,024` or `64.0`."""
_EXPONENT = re.compile(r"\d+([.,]\d+)?[eE]\+?\d{1,2}")


class Unusable(Exception):
    """A row cannot be used, for a reason that can follow a count of rows."""


class Conversation(NamedTuple):
    """Messages that end with an answer. An answer that was not recorded has no content."""

    messages: tuple[Message, ...]
    answers: tuple[int, ...]
    """The index of each message that a request asks for. All before it are that one's prompt."""
    output_tokens: int | None
    """The length of each answer, if the row states it."""
    columns: tuple[str, ...]
    """The plain names of the columns that its prompts come from."""
    has_media: bool
    has_reasoning: bool
    """Whether a message keeps its reasoning apart from its text."""


def conversation_of(row: Any) -> Conversation:
    """Read a row, which is an object, a list of messages or a prompt. Raises `Unusable`."""
    if not isinstance(row, dict):
        is_chat = isinstance(row, list) and all(isinstance(each, dict) for each in row)
        if not is_chat and not isinstance(row, str):
            raise Unusable(NO_PROMPT)
        row = {"messages" if is_chat else "prompt": row}
    fields, is_request = _flattened(row)
    said, columns = _chat(fields) or _prompt(fields)
    media = first(fields, names.MEDIA) or any(has_media(fields[name]) for name in columns)
    for group in (names.TOOLS, names.SYSTEM):
        for name in [name for name in group if name in fields and name not in columns][:1]:
            if (system := Message("system", text_of(fields[name]))) not in said[:1]:
                said, columns = [system, *said], [name, *columns]
    if said[-1].role != "assistant":
        said.append(Message("assistant", text_of(first(fields, names.ANSWER))))
    messages = joined(said)
    answers = [index for index, each in enumerate(messages) if each.role == "assistant"]
    if not answers:
        raise Unusable(NO_PROMPT)
    return Conversation(
        tuple(messages[: answers[-1] + 1]),
        tuple(answers[-1:] if is_request else answers),
        _length(first(fields, names.LENGTH)),
        tuple(columns),
        bool(media),
        any(has_reasoning(fields[name]) for name in columns),
    )


def _flattened(row: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the row with its nested objects' fields, and whether it is one request to an API."""
    fields, is_request = filled(row), False
    if isinstance(response := fields.get("response"), dict):
        fields = filled({"usage": response.get("usage")}) | fields
    while nested := [name for name in names.NESTING if name in fields and _nests(name, fields)]:
        fields = filled(parsed(fields.pop(nested[0]))) | fields
        is_request |= nested[0] in names.REQUEST
    return fields, is_request


def _nests(name: str, fields: dict[str, Any]) -> bool:
    return isinstance(parsed(fields[name]) if name in names.REQUEST else fields[name], dict)


def _chat(fields: dict[str, Any]) -> tuple[list[Message], list[str]] | None:
    """Return the row's conversation and its column, if it has one in which a user speaks."""
    for name in filter(fields.__contains__, (*names.CHAT, "prompt", "input", "data", "chosen")):
        items = listed(fields[name])
        if not items or (name in ("prompt", "input") and not role_of(items[0])):
            continue
        said = messages_in(items, only_questions=name == "turns")
        if any(each.role == "user" for each in said):
            return said, [name]
    return None


def _prompt(fields: dict[str, Any]) -> tuple[list[Message], list[str]]:
    """Return the prompt that the row's columns make together, after any `history`."""
    found = {
        name: text_of(value)
        for name, value in fields.items()
        if name in _PARTS and not _is_token_ids(value)
    }
    asking = [name for name in names.ASKING if name in found][:1]
    order = [*names.BEFORE, *asking, *names.AFTER, *(names.CHOICES if "question" in asking else ())]
    # A finished prompt often stands beside the parts that it was made from.
    used = [
        name
        for name in filter(found.__contains__, order)
        if not any(found[name] in found[other] for other in asking if other != name)
    ]
    if not used:
        used = [name for name in (*names.VAGUE, *names.PLURAL) if name in found][:1]
    elif "text" in found and used != ["prompt"] and len(used) == 1:
        # This is the text to work on, unless it is the whole example with its answer.
        used += [] if found[used[0]] in found["text"] else ["text"]
    past = messages_in(listed(fields["history"])) if used and "history" in fields else []
    prompt = Message("user", "\n\n".join(found[name] for name in used))
    return [*past, prompt], ["history", *used] if past else used


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], int)


def _length(value: Any) -> int | None:
    if value is None or _NO_LENGTH.fullmatch(written := str(value).strip()):
        return None
    if _EXPONENT.fullmatch(written):
        written = str(value := float(written.replace(",", ".")))
    match = _LENGTH.fullmatch(written)
    # `2.000` is two in one country and two thousand in another.
    if not match or re.fullmatch(r"\d+\.000", written) or (type(value) is float and value % 1):
        raise Unusable(BAD_LENGTH)
    return int(re.sub(r"\D", "", match[1])) or None
