"""Finding credentials in text by their form, and passing quickly over text that has none.

No pattern here runs across a newline, and each costs time in proportion to the text.
"""

import functools
import re
from collections.abc import Iterable, Iterator

from pydantic_core import SchemaValidator, core_schema

from optiserve.config.secret_names import CERTAIN_CUE, LIKELY_CUE, Hint, hint_of

_FORMS = (
    # The password in a URL, also one with a slash that should have been escaped.
    r"://[^\s/:@]*:([^\s/]+)@",
    r"://[^\s/:@]*:(\d*[^\s\d/][^\s/]*(?:/[^\s/:@]+)+)@",
    # A token in the place of the user, as in a Sentry DSN or a Git remote.
    r"\b(?:https?|wss?|nats|rediss?)://([^\s/:@?#\"',]+)@",
    r"://([\w-]{20,}):(?:x-oauth-basic)?@",
    # A DSN or a proxy with no scheme.
    r":([^\s/:@]+)@(?:tcp\(|unix\(|[\w.-]+:\d{2,5}\b)",
    r"\bjdbc:oracle:\w+:\w+/([^\s@:]+)@",
    # A signed URL, and a connection string, whose password may hold spaces.
    r"[?&](?i:sig|signature|key|code|auth|pass|pwd)=([^\s&\"'#]+)",
    r"; *(?i:password|pwd) *= *(\{[^{}\n]*\}|[^\s;\"'][^;\r\n\"']*)",
    # The address of a webhook.
    r"://(?:[\w-]+\.)?(?:web)?hooks?\.[\w.-]+/([^\s\"']+)",
    r"://[\w.:-]+(?:/[\w.-]+){0,3}/(?:web)?hook(?:s|b2)?/([^\s\"']+)",
    r"/bot(\d+:[\w-]{20,})",
    r"\bBearer[ \t]+([\w.~+/=-]+)",
    # Tokens that their issuers mark with a prefix, and JSON Web Tokens.
    r"\b((?:hf|gh[pousr]|gsk|npm|r8)_[A-Za-z0-9]{30,})",
    r"\b((?:github_pat_|glpat-|xox[abeprs]-|nvapi-|[sr]k_live_|[sr]k_test_|pypi-AgE)[\w-]{16,})",
    r"(?:^|[\s=:,\"'])(sk-[\w-]{20,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|dapi[0-9a-f]{32})",
    r"\b(eyJ\w{8,}\.[\w-]{8,}\.[\w-]*)",
)
"""The one group of each is the credential. Python's engine and Rust's both read them."""
_AFTER_SCHEME = r"\b(?:Basic|Token|Negotiate|NTLM|Api-?Key|bearer)[ \t]+([\w.~+/=-]{8,})"
"""These schemes are also English words, so what follows them must not read as one."""

_COMPILED = [re.compile(form, re.ASCII | re.MULTILINE) for form in _FORMS]
_SCHEME = re.compile(_AFTER_SCHEME, re.ASCII)
_UNLIKE_A_WORD = re.compile(r"[\d=]|[a-z][A-Z]")

_SEPARATOR = r"""=|\\?["'][ \t]*:[ \t]*|:[ \t]*"""
_PAIR = re.compile(rf"(?<![\w-])(?:([\w-]{{1,80}}+)({_SEPARATOR})|(--[\w-]{{1,80}}+) +)", re.ASCII)
_VALUE = re.compile(
    r"""\[?(?:"((?:\\.|[^"\\\n])+)"|'([^'\n]+)'|\\"([^"\\\n]+)\\")"""
    r"""|([^\s"'&,;)\[][^\s"'&,;)]*)"""
)
_HEADER_VALUES = {
    # The scheme stays readable. Digest and AWS signatures go on with a list of parameters.
    "authorization": re.compile(
        r"""(?:[A-Za-z][\w-]{0,30} +)?(\w+=[^\s=,"'][^\r\n"']*|\w+="[^\r\n]*"|[^\s"'&,;]+)"""
    ),
    "cookie": re.compile(r"""([^\s"';]+(?:; *[^\s"';]+)*)"""),
}
_LONG_VALUE = r"[^\s<,)\[\]][^\s,)\]]{6}"
"""In text, a shorter value after a `LIKELY` name is a setting: `None`, or the id of a token."""
_SET_VALUE = r"""(?:[^<N\n"'\[ ]|<[^r]|N[^o]|No[^n]|Non[^e]|None[^\s,)])"""
"""The start of a value that is neither `None` nor redacted already."""
_LONGEST_HARMLESS = 200
"""A longer value after a secret's name is hidden unread, so no text is scanned over and over."""
_PLAIN = re.compile(
    r"(?i)[-+]?\d{1,7}(\.\d+)?[kmg]?|true|false|yes|no|on|off|none|null|auto|default"
    r"|(~|\.{1,2})?(/(?![a-z0-9]{20})[\w.@-]*)+"
)

_PAIR_CUES = (
    rf"""(?:{CERTAIN_CUE})(?:{_SEPARATOR})["'\[ ]*{_SET_VALUE}""",
    rf"""(?:{LIKELY_CUE})(?:{_SEPARATOR})\[?\\?["']?{_LONG_VALUE}""",
    rf"--[\w-]*(?:{CERTAIN_CUE}|{LIKELY_CUE}) +[^\s<-]",
)
"""Each pair of a name and a secret that `spans` finds matches one of these."""
_PREFIX_LENGTH = 16
"""The prefilter looks for only so much of a known secret, which keeps its automaton small."""
_DISTINCTIVE, _DISTINCTIVE_WORD = 8, 16
"""The least length of a distinctive secret, and of one that is all lower-case letters."""
_ASCII_IN_RUST = {
    r"\w": "[[:word:]]",
    r"\d": "[[:digit:]]",
    r"\s": "[[:space:]]",
    r"\b": r"(?-u:\b)",
}


def is_distinctive(secret: str) -> bool:
    """Return whether a secret is too unusual to occur in text by chance, unlike `postgres`."""
    is_word = secret.isalpha() and secret.islower()
    return len(secret) >= (_DISTINCTIVE_WORD if is_word else _DISTINCTIVE)


def is_plain(value: str) -> bool:
    """Return whether it is a small number, a switch or a path, which is no `LIKELY` secret."""
    return bool(_PLAIN.fullmatch(value))


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where `text` shows a credential. The spans may overlap, and come in no order."""
    if _form_prefilter().matches(text):
        for form in _COMPILED:
            yield from (found.span(1) for found in form.finditer(text))
        schemes = _SCHEME.finditer(text)
        yield from (found.span(1) for found in schemes if _UNLIKE_A_WORD.search(found[1]))
    position = 0
    while pair := _PAIR.search(text, position):
        position = pair.end()
        if value := _secret_after(pair):
            yield value.span(value.lastindex or 0)
            position = value.end()


def _secret_after(pair: re.Match[str]) -> re.Match[str] | None:
    """Match the value of `NAME=v`, `"name": "v"`, `Name: v` or `--name v`, if it is a secret."""
    name, separator = pair[1] or pair[3], pair[2] or " "
    hint = hint_of(name)
    # A lone word before a colon is prose, as in "Missing key: lm_head.weight".
    if hint < Hint.LIKELY or (hint is Hint.LIKELY and separator[0] == ":" and name.isalpha()):
        return None
    header = _HEADER_VALUES.get(name.lower().rpartition("-")[2])
    in_json = separator[0] in "\\\"'"
    if header and not in_json and (value := header.match(pair.string, pair.end())):
        return None if value[1].rstrip(")") == "None" else value
    if not (value := _VALUE.match(pair.string, pair.end())):
        return None
    bare, secret = value[4], value[value.lastindex or 0]
    if len(secret) > _LONGEST_HARMLESS:
        return value
    if hint is Hint.LIKELY and (not re.match(_LONG_VALUE, secret) or is_plain(secret)):
        return None
    if bare is None or separator == "=":
        return None if bare in ("None", "True", "False") else value
    # After a colon or a space, a sentence may go on; in JSON, only quoted text can be a secret.
    is_sentence = re.fullmatch(r"[A-Za-z][a-z]{0,14}[.:]?|[-/].*", bare)
    return value if is_distinctive(bare) and not is_sentence and not in_json else None


class Prefilter:
    """Tells in one pass whether text may hold a credential, by its form or as one of `literals`.

    Python's `re` tries each alternative at each position, which takes minutes for a large log.
    Pydantic's core has Rust's engine, which runs them all as one automaton.
    """

    def __init__(self, literals: Iterable[str], pair_cues: Iterable[str] = _PAIR_CUES) -> None:
        forms = "|".join((*_FORMS, _AFTER_SCHEME, *pair_cues))
        for ours, theirs in _ASCII_IN_RUST.items():
            forms = forms.replace(ours, theirs)
        starts = (each.encode(errors="replace").decode()[:_PREFIX_LENGTH] for each in literals)
        escaped = ("".join(rf"\x{{{ord(letter):x}}}" for letter in each) for each in starts)
        pattern = "(?m)" + "|".join((forms, *escaped))
        self._matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))

    def matches(self, text: str) -> bool:
        # A lone surrogate would fail the validation, and so pass for text with no match.
        return self._matcher.isinstance_python(text.encode(errors="replace"))


@functools.cache
def _form_prefilter() -> Prefilter:
    return Prefilter(literals=(), pair_cues=())
