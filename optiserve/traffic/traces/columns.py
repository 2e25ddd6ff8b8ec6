"""Which of a log's columns hold the time, the token counts, the session and the block ids."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from enum import Enum, auto

Name = tuple[str, ...]
"""A column's name, or the keys that lead to a value in nested objects."""


class Role(Enum):
    TIME = auto()
    DATE = auto()
    """The day, where `TIME` holds only the time of day."""
    PROMPT = auto()
    OUTPUT = auto()
    CACHE_READ = auto()
    CACHE_WRITTEN = auto()
    """Anthropic's `input_tokens` leaves out these two parts of the prompt."""
    THOUGHTS = auto()
    """Gemini's `candidatesTokenCount` leaves out this part of the answer."""
    DURATION = auto()
    SESSION = auto()
    CHAT = auto()
    PARENT = auto()
    """The `CHAT` of the session's previous request."""
    BLOCKS = auto()
    BLOCK_SIZE = auto()
    SCOPE = auto()
    """Rows share blocks only within one scope."""
    REQUESTS = auto()
    """How many requests a row of a usage report sums up."""


Columns = dict[Role, Name]
REQUIRED = (Role.TIME, Role.PROMPT, Role.OUTPUT)
AGENT_COLUMNS: Columns = {
    Role.TIME: ("t",),
    Role.PROMPT: ("in",),
    Role.OUTPUT: ("out",),
    Role.DURATION: ("api_time",),
    Role.SESSION: ("session",),
    Role.BLOCKS: ("hash_ids",),
    Role.BLOCK_SIZE: ("block_size",),
    Role.SCOPE: ("hash_id_scope",),
}

UNITS = {
    "nanoseconds": (1e-9, "ns|nanos?|nanoseconds?"),
    "microseconds": (1e-6, "us|usecs?|micros?|microseconds?"),
    "milliseconds": (1e-3, "ms|msecs?|millis?|milliseconds?"),
    "seconds": (1.0, "s|secs?|seconds?"),
    "minutes": (60.0, "mins?|minutes?"),
    "hours": (3600.0, "h|hours?"),
}
"""Each unit of time, with its length in seconds and its spellings."""

_UNIT = "|".join(f"(?P<{unit}>{spellings})" for unit, (_, spellings) in UNITS.items())
_CLOCK = "(?:utc|gmt|iso|iso8601|local|unix|epoch|rel|relative|offset)*"
_FILLER = "(?:n|num|number|of|count|total|usage|genai|llm)*"
_LENGTH = "(?:tokens?|toks?|length|len)"


def _times(*stems: str) -> list[str]:
    return [f"{_CLOCK}(?:{stem}){_CLOCK}(?:(?:in)??(?:{_UNIT}))??{_CLOCK}" for stem in stems]


def _counts(sides: str, others: str) -> list[str]:
    return [
        *(
            f"{_FILLER}(?:{side}{_FILLER}{length}|{length}{_FILLER}{side}){_FILLER}"
            for length in ("tokens?", _LENGTH)
            for side in sides.split()
        ),
        others,
    ]


_NAMES = {
    Role.TIME: _times(
        "(?:request|req)?(?:arrival|arrived?|received?|start|started|sent|send|submit|submitted"
        "|enqueued?|queued|requested)(?:at|time|timestamp|ts|date|datetime)",
        "(?:request|req|event|log)?(?:timestamp|datetime|ts)",
        "(?:request)?(?:created?|creation)(?:at|on|time|date|timestamp)?",
        "arrival|arrived|start|started|received|(?:event|log)?time|timegenerated|loggedat",
        "date|t|epoch|unix|offset|when|timesincestart|(?:request|req)(?:time|date|at)",
        "(?:end|ended|finish|finished|completed)(?:at|time|timestamp)",
        "(?:logging|logged|recorded|inserted|ingested)(?:at|time)|asctime|[a-z]+timestamp",
    ),
    Role.DATE: [f"(?:date|day){_CLOCK}"],
    Role.PROMPT: _counts(
        "prompt input in prefill request context",
        "isl|in|promptsize|promptevalcount|usage(?:details)?(?:input|prompt)|inputusage"
        "|inputsequencelength",
    ),
    Role.OUTPUT: _counts(
        "completion output out generated generation gen decode response answer candidates",
        "osl|out|tokensize|evalcount|usage(?:details)?(?:output|completion)|outputusage|outputsequencelength",
    ),
    Role.CACHE_READ: ["(?:usage)?cachereadinputtokens?(?:count)?"],
    Role.CACHE_WRITTEN: ["(?:usage)?cache(?:creation|write)inputtokens?(?:count)?"],
    Role.THOUGHTS: ["thoughtstokencount"],
    Role.DURATION: [
        "(?:e2e|total|request)?(?:latency|duration|elapsed|elapsedtime|responsetime|e2e)"
        f"(?:in)??(?:{_UNIT})",
        "elapsedtime|apitime",
    ],
    Role.SESSION: [
        "(?:genai)?(?:session|conversation|conv|thread|chat|dialog|dialogue)(?:id|uuid|key)",
        "session",
    ],
    Role.CHAT: ["chatid"],
    Role.PARENT: ["parentchatid"],
    Role.BLOCKS: ["(?:block)?hashids|blockhashes|blockids"],
    Role.BLOCK_SIZE: ["blocksize"],
    Role.SCOPE: ["hashidscope"],
    Role.REQUESTS: ["(?:n|num|numberof|api|total)(?:model)?requests|requests"],
}
"""The patterns of each role's names, without case or punctuation, the most telling first."""
_PATTERNS = {role: [re.compile(each) for each in names] for role, names in _NAMES.items()}
_TEXT = re.compile("prompts?|text|messages|conversations?|question|instruction|input|turns|body")
_TOTAL = re.compile("(?:usage)?(?:totaltokens?(?:count)?|tokenstotal)")
_LONGEST_NAME = 200

MOONCAKE, BAILIAN, BURSTGPT = "Mooncake trace", "Bailian trace", "BurstGPT trace"
AGENTS, OTHER = "agent sessions", "request log"
_LAYOUTS = {
    ("timestamp", "contexttokens", "generatedtokens"): "Azure trace",
    ("timestamp", "requesttokens", "responsetokens"): BURSTGPT,
    ("timestamp", "inputlength", "outputlength"): MOONCAKE,
}


def find_columns(names: Iterable[Name]) -> Columns:
    """Return the column that best fits each role, for the roles that have one."""
    spelled = {name: _spellings(name) for name in names}
    found: Columns = {}
    for role, patterns in _PATTERNS.items():
        fits = [
            # What users send may hold times too, so an outer time beats a better named inner one.
            (len(name) if role is Role.TIME else 0, rank, len(spelled[name]), name)
            for rank, pattern in enumerate(patterns)
            for name in spelled
            if any(map(pattern.fullmatch, spelled[name]))
        ]
        if fits:
            found[role] = min(fits, key=lambda fit: fit[:-1])[-1]
    if found == AGENT_COLUMNS:
        return found
    lacks_output = Role.PROMPT in found and Role.OUTPUT not in found
    if lacks_output and (total := next(filter(is_total, spelled), None)):
        found[Role.OUTPUT] = total
    unused = [Role.SESSION] if {Role.CHAT, Role.PARENT} <= set(found) else [Role.CHAT, Role.PARENT]
    unused.append(Role.SCOPE)
    if len(found.get(Role.REQUESTS, ())) > len(found.get(Role.PROMPT, ())):
        unused.append(Role.REQUESTS)
    if not re.fullmatch(f"time{_CLOCK}", _last(found.get(Role.TIME))):
        unused.append(Role.DATE)
    if not re.fullmatch("(?:usage)?inputtokens?(?:count)?", _last(found.get(Role.PROMPT))):
        unused += [Role.CACHE_READ, Role.CACHE_WRITTEN]
    if not _last(found.get(Role.OUTPUT)).endswith("candidatestokencount"):
        unused.append(Role.THOUGHTS)
    return {role: name for role, name in found.items() if role not in unused}


def is_total(name: Name) -> bool:
    """Tell whether a column counts the prompt and the answer together."""
    return any(map(_TOTAL.fullmatch, _spellings(name)))


def required_found(names: Iterable[Name]) -> int:
    """Return how many of the time and the two token counts are among the names."""
    return len(find_columns(names).keys() & set(REQUIRED))


def are_of_a_trace(names: Sequence[Name]) -> bool:
    """Tell a trace's columns, even with one missing, from those of a dataset of prompts."""
    has_text = any(_TEXT.fullmatch(_plain(name[0])) for name in names)
    return required_found(names) >= len(REQUIRED) - (not has_text)


def layout_of(columns: Columns) -> str:
    """Return the name of the published layout that has these columns, or else `request log`."""
    if columns == AGENT_COLUMNS:
        return AGENTS
    if Role.PARENT in columns:
        return BAILIAN
    time, prompt, output = (_plain("".join(columns[role])) for role in REQUIRED)
    return _LAYOUTS.get((time, prompt, output), OTHER)


def unit_in(name: Name, role: Role) -> str | None:
    """Return the unit of time that a column's name states, as a key of `UNITS`."""
    for pattern in _PATTERNS[role]:
        for spelling in _spellings(name):
            if match := pattern.fullmatch(spelling):
                # `timestamps` is a plural, and no unit.
                is_plural = re.search(r"(?:[a-z]s|[A-Z]S)$", name[-1]) and match.lastgroup
                if is_plural and match[match.lastgroup or 0] == "s":
                    return None
                return match.lastgroup
    return None


def shown(name: Name) -> str:
    """Return a column's name as it is quoted in a message."""
    return f"`{''.join(filter(str.isprintable, '.'.join(name)))[:60].strip()}`"


def _spellings(name: Name) -> list[str]:
    """Return the name with ever fewer of the keys that lead to it."""
    parts = ".".join(name)[-_LONGEST_NAME:].split(".")
    return [_plain("".join(parts[start:])) for start in range(len(parts))]


def _last(name: Name | None) -> str:
    return _plain(name[-1]) if name else ""


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    # A letter that could not be read stays, since it may have been the µ of a unit.
    return re.sub(r"[^\w\ufffd]|_", "", folded.replace("\N{GREEK SMALL LETTER MU}", "u"))
