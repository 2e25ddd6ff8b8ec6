"""One row of a dataset as a conversation, of which a lone prompt is the shortest."""

import re
from typing import Any, NamedTuple

from optiserve.records.traffic import Message
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.messages import has_media, joined, listed, messages_in, text_of
from optiserve.traffic.datasets.names import filled, first

NO_PROMPT = "have no prompt"
BAD_LENGTH = "have an answer length that is not a whole number"
_NO_LENGTH = re.compile(r"0|-\d*|n/?a|#n/a|nan|null|none|inf|\\n", re.IGNORECASE)
_LENGTH = re.compile(r"'?\+?(\d{1,9}|\d{1,3}(?:[,.'\u2019_\s]\d{3}){1,2})(?:[.,]0{1,2}|\.0{4,})?")
"""A whole number as a spreadsheet may write it, such as `1,024` or `64.0`."""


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


def conversation_of(row: Any) -> Conversation:
    """Read a row, which is an object, a list of messages or a prompt. Raises `Unusable`."""
    if not isinstance(row, dict):
        is_chat = isinstance(row, list) and all(isinstance(each, dict) for each in row)
        if not is_chat and not isinstance(row, str):
            raise Unusable(NO_PROMPT)
        row = {"messages" if is_chat else "prompt": row}
    fields, is_request = filled(row), False
    for name in filter(fields.__contains__, names.NESTING):
        if isinstance(fields[name], dict):
            fields = filled(fields.pop(name)) | fields
            is_request |= name in names.REQUEST
    said, columns = _chat(fields) or _prompt(fields)
    media = any(has_media(fields[name]) for name in columns)
    for group in (names.TOOLS, names.SYSTEM):
        for name in [name for name in group if name in fields and name not in columns][:1]:
            if (system := Message("system", text_of(fields[name]))) not in said[:1]:
                said, columns = [system, *said], [name, *columns]
    if said and said[-1].role != "assistant":
        said.append(Message("assistant", text_of(first(fields, names.ANSWER))))
    messages = joined(said)
    asked = next((index for index, each in enumerate(messages) if each.role == "user"), None)
    if asked is None:
        raise Unusable(NO_PROMPT)
    answers = [i for i in range(asked, len(messages)) if messages[i].role == "assistant"]
    return Conversation(
        tuple(messages),
        tuple(answers[-1:] if is_request else answers),
        _length(first(fields, names.LENGTH)),
        tuple(columns),
        media,
    )


def _chat(fields: dict[str, Any]) -> tuple[list[Message], list[str]] | None:
    """Return the row's conversation and its column, if it has one in which a user speaks."""
    for name in filter(fields.__contains__, (*names.CHAT, "prompt", "input", "data", "chosen")):
        value = fields[name]
        if name in ("prompt", "input") and isinstance(value, str) and "role" not in value[:20]:
            continue
        items = listed(value)
        if name in ("prompt", "input") and not all(isinstance(each, dict) for each in items):
            continue
        said = messages_in(items, only_questions=name == "turns")
        if any(each.role == "user" for each in said):
            return said, [name]
    return None


def _prompt(fields: dict[str, Any]) -> tuple[list[Message], list[str]]:
    """Return the prompt that the row's columns make together, after any `history`."""
    asking = [name for name in names.ASKING if name in fields][:1]
    asked = text_of(first(fields, names.ASKING))
    texts = {
        name: text
        for name in filter(fields.__contains__, (*names.BEFORE, *asking, *names.AFTER))
        # A finished prompt often stands beside the parts that it was made from.
        if (text := text_of(fields[name])) not in asked or name in asking
    }
    if texts.keys() <= {"choices", "options"}:
        vague = [name for name in (*names.VAGUE, *names.PLURAL) if name in fields][:1]
        texts = {name: text_of(fields[name]) for name in vague} | (texts if vague else {})
    elif "text" in fields and len(texts) == 1 and "prompt" not in texts:
        # This is the text to work on, unless it is the whole example with its answer.
        task, text = next(iter(texts.values())), text_of(fields["text"])
        texts |= {} if task in text else {"text": text}
    if any(_is_token_ids(fields[name]) for name in texts.keys() - {"choices", "options"}):
        raise Unusable(NO_PROMPT)
    past = messages_in(listed(fields["history"])) if "history" in fields else []
    prompt = Message("user", "\n\n".join(texts.values()))
    return [*past, prompt], ["history", *texts] if past else list(texts)


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], int)


def _length(value: Any) -> int | None:
    if value is None or _NO_LENGTH.fullmatch(written := str(value).strip()):
        return None
    match = _LENGTH.fullmatch(written)
    # `2.000` is two in one country and two thousand in another.
    if not match or re.fullmatch(r"\d+\.000", written) or (type(value) is float and value % 1):
        raise Unusable(BAD_LENGTH)
    return int(re.sub(r"\D", "", match[1])) or None
