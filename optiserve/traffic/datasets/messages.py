"""A recorded conversation as messages, from the forms of OpenAI, ShareGPT and others."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from optiserve.records.traffic import Message
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.names import ROLES, filled, first, plain

_MEDIA = ("image", "audio", "video", "file", "inlinedata")
"""The words by which a part of a message is known not to be text."""
_NESTED = re.compile(r"\s*[\[{]\s*[\[{\"']")


def text_of(value: Any) -> str:
    """Return the text in a cell or in the parts of a message. A tool call is kept as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(text_of, value)))
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    fields = filled(value)
    if (inner := first(fields, (*names.SPEECH, "choices"))) is not None:
        return text_of(inner)
    return "" if _is_media(fields) else json.dumps(value, ensure_ascii=False, default=str)


def has_media(value: Any) -> bool:
    """Return whether a list of messages has a part that is an image, a sound or a file."""
    if isinstance(value, dict):
        fields = filled(value)
        return _is_media(fields) or has_media(first(fields, names.SPEECH))
    return isinstance(value, list) and any(map(has_media, value))


def has_reasoning(value: Any) -> bool:
    """Return whether a list of messages has one with reasoning beside its text."""
    items = value if isinstance(value, list) else ()
    return any(each.get(key) for each in items if isinstance(each, dict) for key in names.REASONING)


def _is_media(fields: dict[str, Any]) -> bool:
    kind = str(fields.get("type") or next(iter(fields), ""))
    return any(word in kind for word in _MEDIA)


def role_of(value: Any) -> str | None:
    """Return the role of a message, or None if this is not what one known speaker said."""
    if not isinstance(value, dict) or set(map(plain, value)).isdisjoint(names.SPEAKER):
        return None
    is_said = any(plain(name) in names.SPEECH for name in value)
    return ROLES.get(plain(str(first(filled(value), names.SPEAKER)))) if is_said else None


def parsed(value: Any) -> Any:
    """Return the list or object in a table's cell, written as JSON or by Python, or the cell."""
    if isinstance(value, str) and _NESTED.match(value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return parse(value.strip())
    return value


def listed(value: Any) -> list[Any]:
    """Return a conversation's items, also from a cell's text or from a list for each key."""
    value = parsed(value)
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        return [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=False)]
    return value if isinstance(value, list) else []


def messages_in(items: list[Any], only_questions: bool = False) -> list[Message]:
    """Return what was said. An answer that was not recorded has no content.

    Bare texts are questions and answers in turn, unless they are `only_questions`. Of speakers
    whose names say nothing, the first is the user and the others answer.
    """
    said = list(_said(items, only_questions))
    strangers = [speaker for speaker, _ in said if speaker not in ROLES]
    has_user = any(ROLES.get(speaker) == "user" for speaker, _ in said)
    roles = ROLES if has_user or not strangers else ROLES | {strangers[0]: "user"}
    return [Message(roles.get(speaker, "assistant"), text) for speaker, text in said]


def _said(items: list[Any], only_questions: bool) -> Iterator[tuple[str, str]]:
    for index, item in enumerate(items):
        fields = filled(item) if isinstance(item, dict) else {}
        if isinstance(item, list) and not any(isinstance(each, dict) for each in item):
            yield from _said(item, False)
        elif (speaker := first(fields, names.SPEAKER)) is not None:
            name = speaker.get("role") if isinstance(speaker, dict) else speaker
            parts = [first(fields, names.SPEECH), first(fields, ("toolcalls", "functioncall"))]
            yield plain(str(name)), text_of(parts)
        elif question := first(fields, (*names.ASKING, "instruction", "input", "human", "user")):
            yield "system", text_of(first(fields, names.SYSTEM))
            yield "user", text_of(question)
            yield "assistant", text_of(first(fields, names.ANSWER))
        elif text := item if isinstance(item, str) else text_of(first(fields, names.SPEECH)):
            yield "user" if only_questions or index % 2 == 0 else "assistant", text
            if only_questions:
                yield "assistant", ""


def joined(messages: list[Message]) -> list[Message]:
    """Return at most one system message, and then the user and the assistant in turn.

    Many chat templates take nothing else, so an opening greeting joins the system message.
    """
    kept: list[Message] = []
    for role, content in messages:
        if role != "user" and (not kept or kept[-1].role == "system"):
            role = "system"
        elif role == "system":
            role = "user"
        content = content if content.strip() else ""
        if not content and role != "assistant":
            continue
        if kept and kept[-1].role == role:
            content = "\n".join(filter(None, (kept.pop().content, content)))
        # Half of a surrogate pair, which JSON allows, can be neither counted nor sent.
        kept.append(Message(role, content.encode(errors="replace").decode()))
    return kept
