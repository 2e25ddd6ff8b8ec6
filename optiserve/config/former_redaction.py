"""The redaction of the first release, kept only to compute the digests that its runs stored.

It hides fewer values than `secrets.py`, so nothing that it returns may be written or shown.
Any change here stops those runs from resuming, so it shares no code with today's redaction.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|(^|-)secret)(-|$)"
    r"|(^|-)(token|apikey|credentials?|authorization|cookie|pat)$"
    r"|(^|-)(api|access|private|account|license|subscription|auth|app|master)-keys?(-id)?$"
)
_HARMLESS_NAME = re.compile(
    r"(^|-)(per|first|last|next|output|input|eos|bos|pad|unk|sep|stop|start|end|mask|image|max)"
    r"-token$|(^|-)(allow|enable|disable|use)-|-(file|path|dir)$"
)
_IN_TEXT = re.compile(
    r"\b[a-z][\w+.-]{0,30}://[^\s/:@]*:(?P<password>[^\s/]+)@"
    r"|\bBearer\s+(?P<bearer>[\w.~+/=-]+)"
    r"|(?P<hub>\bhf_[A-Za-z0-9]{30,})"
)
_PAIR = re.compile(r"""(?<![\w-])([\w-]{1,80})(=|["']\s*:\s*)""")
_VALUE = re.compile(r"""\[?(?:"((?:\\.|[^"\\\n])+)"|'([^'\n]+)')|([^\s"'&,;)\[][^\s"'&,;)]*)""")


def formerly_redacted(data: dict[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    """Return a study's data as that release hid it. `variables` are what `${VAR}` brought in."""
    imported = (value for name, value in variables.items() if _is_secret(name))
    known = _pattern(filter(_is_distinctive, {*_secrets_in(data), *imported}))
    redacted: dict[str, Any] = _data(data, known)
    return redacted


def _is_secret(name: str) -> bool:
    words = re.sub(r"[\W_]+", "-", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name)).strip("-").lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _is_distinctive(secret: str) -> bool:
    return len(secret) >= 8 and not (secret.isalpha() and secret.islower() and len(secret) < 16)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _IN_TEXT.finditer(text):
        yield found.span(found.lastgroup or 0)
    for pair in _PAIR.finditer(text):
        if _is_secret(pair[1]) and (value := _VALUE.match(text, pair.end())):
            bare = value[3]
            if bare is None or (pair[2] == "=" and bare not in ("None", "True", "False")):
                yield value.span(value.lastindex or 0)


def _secrets_in(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(str(key))
            yield from _secrets_in(item, secret or _is_secret(str(key)))
    elif isinstance(value, list | tuple):
        after_flag = False
        for item in value:
            is_flag = isinstance(item, str) and item.startswith("--")
            yield from _secrets_in(item, secret or (after_flag and not is_flag))
            after_flag = is_flag and "=" not in item and _is_secret(item)
    elif secret and type(value) in (str, int, float) and value not in ("", _REDACTED):
        yield str(value)
    elif isinstance(value, str):
        yield from (found for a, b in _spans(value) if (found := value[a:b]) != _REDACTED)


def _pattern(secrets: Iterable[str]) -> re.Pattern[str] | None:
    spellings = {
        spelling
        for secret in secrets
        for spelling in (secret, unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
        if len(spelling) >= 3
    }
    patterns = [
        re.escape(each) if _is_distinctive(each) else rf"(?<![\w/-]){re.escape(each)}(?![\w/-])"
        for each in sorted(spellings, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns)) if patterns else None


def _text(text: str, known: re.Pattern[str] | None) -> str:
    text = known.sub(_REDACTED, text) if known else text
    limit = len(text)
    for start, end in sorted(_spans(text), reverse=True):
        if end <= limit:
            text, limit = text[:start] + _REDACTED + text[end:], start
    return text


def _data(value: Any, known: re.Pattern[str] | None, secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {
            _text(key, known): _data(item, known, secret or _is_secret(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_data(item, known, secret) for item in value]
    if secret and type(value) in (str, int, float) and value != "":
        return _REDACTED
    return _text(value, known) if isinstance(value, str) else value
