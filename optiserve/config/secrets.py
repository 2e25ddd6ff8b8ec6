"""Keeping API keys, tokens and passwords out of everything that is stored or shown."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from optiserve.config.secret_forms import Prefilter, is_distinctive, is_plain, spans
from optiserve.config.secret_names import Hint, hint_of
from optiserve.config.study import StudyConfig

REDACTED = "<redacted>"

_MEDIA_TYPE = re.compile(r"(application|text)/[\w.+-]+")
_SHORTEST_SECRET = 3
"""A shorter secret is not looked for in text, where it would match by chance."""


def is_secret(name: str) -> bool:
    """Return whether a flag, variable or field of this name is taken to hold a credential."""
    return hint_of(name) >= Hint.LIKELY


def secrets_in(value: object, hint: Hint = Hint.NONE) -> Iterator[str]:
    """Yield every credential in nested data. `hint` is what the data's own key says of it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(str(key))
            yield from secrets_in(item, _hint_under(hint, str(key)))
    elif isinstance(value, list | tuple):
        of_flag = Hint.NONE
        for item in value:
            is_flag = isinstance(item, str) and item.startswith("--")
            yield from secrets_in(item, hint if is_flag else max(hint, of_flag))
            of_flag = hint_of(item) if is_flag and "=" not in item else Hint.NONE
    else:
        found = [value[a:b] for a, b in spans(value)] if isinstance(value, str) else []
        if _is_hidden_whole(value, hint):
            found += [str(value), *(_header_secrets(str(value)) if hint is Hint.HEADERS else ())]
        yield from (each for each in found if each != REDACTED)


def _hint_under(outer: Hint, key: str) -> Hint:
    return max(Hint.LIKELY if outer is Hint.HEADERS else outer, hint_of(key))


def _is_hidden_whole(value: object, hint: Hint) -> bool:
    if type(value) not in (str, int, float) or value == "":
        return False
    text = str(value)
    if hint is Hint.CERTAIN or "PRIVATE KEY-----" in text:
        return True
    if hint is Hint.HEADERS:
        return any(_header_secrets(text))
    return hint is Hint.LIKELY and not is_plain(text) and not _MEDIA_TYPE.fullmatch(text)


def _header_secrets(headers: str) -> Iterator[str]:
    """Yield the values in `a=1,b=2` or `A: 1` that are long enough to be credentials."""
    for header in re.split(r"[,;\n]", headers):
        value = re.split(r"[=:]", header, maxsplit=1)[-1].strip(" \"'{}")
        if value != header.strip() and is_distinctive(value) and not _MEDIA_TYPE.fullmatch(value):
            yield value


class Redactor:
    """Replaces known secrets, and whatever has the form of one, in text and in data."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        spellings = {
            line
            for secret in secrets
            for spelling in (secret, unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
            for line in spelling.split("\n")
            if is_distinctive(line) or (line == spelling and len(line) >= _SHORTEST_SECRET)
        }
        # The longest go first, since a short secret may be part of a long one.
        self._known = sorted(spellings, key=lambda each: (-len(each), each))

    @classmethod
    def of(cls, config: StudyConfig, environ: Mapping[str, str]) -> "Redactor":
        """Return a redactor that knows the secrets of a study and of the environment."""
        inherited = filter(is_distinctive, secrets_in(dict(environ)))
        # A tuned setting holds no secret, whatever its name says of the `reason` beside it.
        fixed = config.model_dump(exclude={"tune", "tune_env"})
        return cls({*secrets_in([fixed, config.origin.variables]), *inherited})

    @cached_property
    def _prefilter(self) -> Prefilter:
        return Prefilter(self._known)

    def text(self, text: str) -> str:
        """Redact one line or many. A block comes out as its lines would, only faster."""
        matches = self._prefilter.matches
        if not matches(text):
            return text
        text = self._without_known(text)
        if not matches(text):
            return text
        return "\n".join(_without_forms(row) if matches(row) else row for row in text.split("\n"))

    def argv(self, words: Sequence[str]) -> list[str]:
        """Redact a command, in which a flag's name can mark the words after it as secret."""
        shown, hint = [], Hint.NONE
        for word in words:
            if word.startswith("-"):
                flag, equals, value = word.partition("=")
                hint = Hint.NONE if equals else hint_of(flag)
                hidden = _is_hidden_whole(value, hint_of(flag))
                shown.append(f"{flag}={REDACTED}" if hidden else self._value(word))
            else:
                shown.append(self.data(word, hint))
        return shown

    def data(self, value: Any, hint: Hint = Hint.NONE) -> Any:
        """Return a redacted copy of nested data. `hint` is what its own key says of it."""
        if isinstance(value, Mapping):
            return {
                self._value(key): self.data(item, _hint_under(hint, key))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.data(item, hint) for item in value]
        if _is_hidden_whole(value, hint):
            return REDACTED
        return self._value(value) if isinstance(value, str) else value

    def _value(self, text: str) -> str:
        """Redact a short value, for which building the prefilter would not pay."""
        return _without_forms(self._without_known(text))

    def _without_known(self, text: str) -> str:
        for secret in self._known:
            if is_distinctive(secret):
                text = text.replace(secret, REDACTED)
            elif secret in text:
                # A plain secret such as `test` must not eat into words such as `latest`.
                word = re.escape(secret)
                text = re.sub(rf"{word}(?<![\w/<-]{word})(?![\w/-])", REDACTED, text)
        return text


def _without_forms(text: str) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans(text)):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return flags or variables with their secrets replaced, at any depth."""
    redacted: dict[str, Any] = Redactor().data(settings)
    return redacted
