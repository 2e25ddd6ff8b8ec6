"""The usual names of a dataset's columns and speakers, without case or punctuation."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


CHAT = _names("messages conversations conversation chat dialog dialogue turns contents")
ASKING = _names(
    "prompt prompttext userprompt usermessage userinput userquery question questiontext query "
    "problem problemstatement inputtext"
)
"""Each of these holds what is asked, so only the first that a row has is read."""
BEFORE = _names("instruction context contexts passage passages article document documents")
AFTER = _names("input inputs")
"""These stand before and after what is asked, in one prompt."""
CHOICES = _names("choices options")
"""These follow a `question`. Beside a `prompt`, they are an API's answers or settings."""
VAGUE = _names("text content message request body sentence utterance instructions human user")
PLURAL = _names("prompts questions queries texts")
"""These two are the prompt only where no other column is."""
SYSTEM = _names("systemprompt system systemmessage systeminstruction instructions prefix")
TOOLS = _names("tools functions")
ANSWER = _names("output response completion solution answer assistant gpt bot reply target summary")
LENGTH = _names(
    "outputtokens outputtokenscount completiontokens outputlength outputlen expectedoutputlen "
    "maxtokens maxcompletiontokens maxoutputtokens maxnewtokens"
)
REQUEST = _names("body request params payload modelinput")
"""These hold one request to an API, with whatever was said before it."""
NESTING = (
    *REQUEST,
    *_names("row data input inputs parameters generationconfig inferenceconfig usage"),
)
SPEAKER = _names("role from speaker author sender")
SPEECH = _names("content value text parts message utterance")
MEDIA = _names("image images audio audios video videos")
THREAD = _names("conversationid sessionid chatid threadid dialogueid dialogid messagetreeid")
MESSAGE_ID = _names("messageid id")
PARENT_ID = _names("parentid parentmessageid")
REASONING = _names("reasoning_content reasoning thinking")
"""These keys of a message are spelled as the APIs spell them."""

PROMPT = frozenset((*CHAT, *ASKING, *BEFORE, *AFTER, *VAGUE))
KNOWN = PROMPT | {*PLURAL, *SYSTEM, *ANSWER, *LENGTH, *SPEAKER, *THREAD, "id"}
ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        # Chat templates refuse a tool's result whose call is not in their own form.
        "user": "user human prompter customer tool function observation ipython functionresponse",
        "assistant": "assistant gpt chatgpt model bot ai bing bard agent functioncall toolcall",
    }.items()
    for name in names.split()
}
OR_A_TRACE = (
    "A request log is a `trace`, and needs `timestamp`, `prompt_tokens` and `output_tokens`."
)
"""Follows the remedy for a file in which no prompt is found."""
_LONGEST_NAME = 100


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Return a name as it is spelled in this module."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name[:_LONGEST_NAME]).casefold())


def filled(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are not empty, by their plain names."""
    return {
        plain(name): value
        for name, value in row.items()
        if (value and value == value and not (isinstance(value, str) and value.isspace()))
        or value == 0
    }


def first(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    """Return the value under the first of `names` that `fields` has, or None."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def shown(names: list[str]) -> str:
    """Return some names as they are quoted in a message."""
    quoted = (f"`{''.join(filter(str.isprintable, name))[:40].strip()}`" for name in names[:12])
    return ", ".join(quoted)
