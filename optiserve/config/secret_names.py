"""Which names of flags, variables, fields and headers mark their value as a credential."""

import enum
import functools
import re


class Hint(enum.IntEnum):
    """What a name says about its value."""

    NONE = 0
    HEADERS = 1
    """It lists HTTP headers, and any of them may carry a credential under any name."""
    LIKELY = 2
    """It is a credential unless it is plainly a setting, such as a small number or a path."""
    CERTAIN = 3


_CERTAIN = re.compile(
    r"(password|passwd|passphrase|(^|-)secret)(-|$)"
    r"|(^|-)(token|apikey|credentials?|authorization|cookie|pat)$"
    r"|(^|-)(api|access|private|account|license|subscription|auth|app|master)-keys?(-id)?$"
)
_NEVER = re.compile(r"(^|-)(allow|allowed|enable|disable|use)-|-(file|path|dir)$")
# To a language model, a token is usually a piece of text.
_TEXT_TOKEN = re.compile(
    r"(^|-)(per|first|last|next|output|input|eos|bos|pad|unk|sep|stop|start|end|mask|image|max)"
    r"-token(-|$)"
)
_NOUN = re.compile(
    r"(^|-)([a-z]*(token|secrets?|passwords?)|[a-z]*(?<!mon)(?<!don)(?<!hot)(?<!tur)keys?"
    r"|(api|access|auth|bearer|hf)-tokens|credentials?|creds|authorization|o?auth|bearer|cookies?"
    r"|pat|jwt|sas|sig|signature|dsn|webhooks?|conn(ection)?-?str(ing)?)(?=-|$)"
    r"|(?<!-(pre|one|two))(?<!forward)(?<!compile)(?<!fusion)-(pass|pwd|pw)$"
)
_HARMLESS_BEFORE = re.compile(
    r"(^|-)(cache|sort|routing|partition|shard|hash|index|primary|foreign|group|lookup|dedup"
    r"|idempotency|public|pub|object|column|text|prompt|label|ignore|num|special|draft|new|prefill"
    r"|decode|video|audio|think|reasoning|sink|bonus|cls|eot|placeholder)$"
)
"""Words that make the `key` or `token` after them something other than a credential."""
_HARMLESS_AFTER = re.compile(
    r"-(ids?|index|count|len|length|size|bytes|bits|dim|heads|budget|limit|threshold|max|min|ratio"
    r"|rate|timeout|ttl|expiry|seconds|ms|interval|type|mode|method|format|algo|algorithm|backend"
    r"|strategy|policy|provider|prefix|name|names|field|column|version|region|host|port|sock|user"
    r"|username|enabled|required|callback|latency|throughput|usage|stats|details"
    r"|budgets|sizes|num|prob|sum|iterations|error|exception|warning)$"
)
"""Last words that describe a token or a key, and do not hold it."""
_ADDRESS = re.compile(r"-(url|uri|endpoint)$")
_SIGNED = re.compile(r"webhook|dsn")
_LONGEST_NAME = 200
"""Only this many of a name's last characters are read, which bounds the patterns' cost."""

CERTAIN_CUE = (
    r"(?i:pass(?:word|wd|phrase)|secret|credential|authorization|cookie)[\w-]*"
    r"|(?i:token|keys?(?:[-_]*id)?|pat)[-_]*"
)
"""The end of every name that is `CERTAIN` matches this."""
LIKELY_CUE = (
    r"(?i:token|(?:api|access|auth|bearer|hf)[-_]*tokens|keys?|creds|auth|bearer|pat|jwt|sas|sig"
    r"|signature|dsn|webhooks?|conn(?:ection)?[-_]*str(?:ing)?|pass|pwd?)(?:[-_\dA-Z][\w-]*)?"
)
"""The end of every other name that is `LIKELY` matches this."""


@functools.lru_cache(maxsize=4096)
def hint_of(name: str) -> Hint:
    """Return how strongly a name, in any case or spelling, marks its value as a credential."""
    words = re.sub(r"[\W_]+", "-", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name)).strip("-").lower()
    if _NEVER.search(words):
        return Hint.NONE
    if _CERTAIN.search(words) and not (words.endswith("token") and _TEXT_TOKEN.search(words)):
        return Hint.CERTAIN
    # A number only tells one credential from the next, as in HF_TOKEN_2.
    words = "-".join(re.findall(r"[a-z]+", _TEXT_TOKEN.sub("-", words)[-_LONGEST_NAME:]))
    if words.endswith(("header", "headers")) and not _NOUN.search(words):
        return Hint.HEADERS
    # The address of a webhook is its credential; that of a token service is not.
    if _HARMLESS_AFTER.search(words) or (_ADDRESS.search(words) and not _SIGNED.search(words)):
        return Hint.NONE
    nouns = _NOUN.finditer(words)
    harmless = all(_HARMLESS_BEFORE.search(words[: noun.start()]) for noun in nouns)
    return Hint.NONE if harmless else Hint.LIKELY
