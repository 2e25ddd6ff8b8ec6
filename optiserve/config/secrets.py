"""Keeping API keys, tokens and passwords out of everything that is stored or shown."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from optiserve.config.study import StudyConfig

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|(^|-)secret)(-|$)"
    r"|(^|-)(token|apikey|credentials?|authorization|cookie|pat)$"
    r"|(^|-)(api|access|private|account|license|subscription|auth|app|master)-keys?(-id)?$"
)
# To a language model, a token is usually a piece of text.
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


def is_secret(name: str) -> bool:
    """Whether a flag, variable or field of this name holds a credential."""
    words = re.sub(r"[\W_]+", "-", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name)).strip("-").lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def is_distinctive(secret: str) -> bool:
    """Whether text that holds it must have it from the secret, as is not so for `postgres`."""
    return len(secret) >= 8 and not (secret.isalpha() and secret.islower() and len(secret) < 16)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where `text` shows a secret by its form: in a URL, a header, NAME=value or JSON."""
    for found in _IN_TEXT.finditer(text):
        yield found.span(found.lastgroup or 0)
    for pair in _PAIR.finditer(text):
        if is_secret(pair[1]) and (value := _VALUE.match(text, pair.end())):
            # After a colon, as in JSON, only quoted text can be a secret.
            bare = value[3]
            if bare is None or (pair[2] == "=" and bare not in ("None", "True", "False")):
                yield value.span(value.lastindex or 0)


def secrets_in(value: object, secret: bool = False) -> Iterator[str]:
    """Every credential in nested data. `secret` says that its name already marks it as one."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(str(key))
            yield from secrets_in(item, secret or is_secret(str(key)))
    elif isinstance(value, list | tuple):
        after_flag = False
        for item in value:
            is_flag = isinstance(item, str) and item.startswith("--")
            yield from secrets_in(item, secret or (after_flag and not is_flag))
            if is_flag:
                after_flag = "=" not in item and is_secret(item)
            elif after_flag:
                after_flag = False
    elif secret and type(value) in (str, int, float) and value not in ("", REDACTED):
        yield str(value)
    elif isinstance(value, str):
        yield from (found for a, b in _spans(value) if (found := value[a:b]) != REDACTED)


class Redactor:
    """Replaces known secrets, and whatever has the form of one, in text."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        spellings = {
            spelling
            for secret in secrets
            for spelling in (secret, unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
            if len(spelling) >= 3
        }
        # A plain secret such as `test` must not eat into words such as `latest`.
        patterns = [
            re.escape(each) if is_distinctive(each) else rf"(?<![\w/-]){re.escape(each)}(?![\w/-])"
            for each in sorted(spellings, key=len, reverse=True)
        ]
        self._known = re.compile("|".join(patterns)) if patterns else None

    @classmethod
    def of(cls, config: StudyConfig, environ: Mapping[str, str]) -> "Redactor":
        inherited = filter(is_distinctive, secrets_in(dict(environ)))
        return cls({*secrets_in(config.model_dump()), *config.origin.secrets, *inherited})

    def text(self, text: str) -> str:
        if self._known:
            text = self._known.sub(REDACTED, text)
        limit = len(text)
        for start, end in sorted(_spans(text), reverse=True):
            if end <= limit:
                text, limit = text[:start] + REDACTED + text[end:], start
        return text

    def argv(self, words: Sequence[str]) -> list[str]:
        shown, hiding = [], False
        for word in words:
            if word.startswith("-"):
                flag, equals, _ = word.partition("=")
                hiding = is_secret(flag) and not equals
                shown.append(
                    f"{flag}={REDACTED}" if equals and is_secret(flag) else self.text(word)
                )
            else:
                shown.append(REDACTED if hiding else self.text(word))
        return shown

    def data(self, value: Any, secret: bool = False) -> Any:
        """A copy of nested data. `secret` says that its name already marks it as one."""
        if isinstance(value, Mapping):
            return {
                self.text(key): self.data(item, secret or is_secret(key))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.data(item, secret) for item in value]
        if secret and type(value) in (str, int, float) and value != "":
            return REDACTED
        return self.text(value) if isinstance(value, str) else value


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flags or variables, with their secrets replaced at any depth."""
    redacted: dict[str, Any] = Redactor().data(settings)
    return redacted
