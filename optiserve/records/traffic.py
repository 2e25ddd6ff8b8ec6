"""Traffic in the one form that the load generators, the simulator and the planner all take."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """A part of a prompt, from the end of the span before it up to the token `end`.

    Within one load and class, a `text` always begins at the same position, after the same tokens.
    So two prompts share exactly as many tokens as their spans agree on.
    """

    text: int
    end: int


class Message(NamedTuple):
    """Real text from a dataset. Its role is `system`, `user`, `assistant` or `tool`."""

    role: str
    content: str


class Turn(NamedTuple):
    """One request. Whatever follows its last span is shared with no other prompt."""

    prompt_tokens: int
    output_tokens: int
    spans: tuple[Span, ...] = ()
    pause: float = 0.0
    """The seconds from the end of the session's previous reply until this is sent."""
    reply: int | None = None
    """The text that the server's reply becomes, if the next turn carries the conversation on.

    The spans then cover this whole prompt. The next turn's are these, the reply and what is new.
    """
    messages: tuple[Message, ...] = ()
    """The whole prompt, where it is real text. Recorded answers stand in for the server's own."""


class Session(NamedTuple):
    """Requests that are sent one after another. Most traffic has one request a session."""

    start: float
    """When its first turn is due, in seconds from the start of the load."""
    turns: tuple[Turn, ...]
    group: str | None = None
    """The name of its class in a mix."""
    adapter: str | None = None
    lap: int = 0
    """How often its dataset had been gone through. Each lap is tagged, to miss the cache."""


@dataclass(frozen=True)
class Load:
    """The requests of one measurement, either paced by `rate` or sent by `streams` users.

    A stream takes the next session whenever it has finished one, and ignores `Session.start`.
    """

    sessions: tuple[Session, ...]
    """In order of `start`."""
    requests: int
    """The load ends once so many turns have been sent, which may leave sessions unfinished."""
    seed: int
    """It fixes what each made-up text says."""
    rate: float | None = None
    streams: int | None = None
    warmup: tuple[Session, ...] = ()
    """Earlier requests, oldest first, that fill the prefix cache beforehand and are not judged."""


@dataclass(frozen=True)
class Spread:
    """The lengths of prompts or of answers, in tokens."""

    mean: float
    p50: float
    p95: float
    p99: float
    max: float | None
    histogram: list[tuple[float, float, float]] = field(default_factory=list)
    """Bins of growing width, each as its lower edge, its upper edge and its share of requests."""


@dataclass(frozen=True)
class Profile:
    """A description of a source of traffic. A figure is None where the source cannot say."""

    kind: str
    """What the source is, for a reader: `Mooncake trace`, `dataset`, `made-up traffic`."""
    prompt_tokens: Spread | None
    output_tokens: Spread | None
    requests: int | None = None
    """The requests that it holds and that are used."""
    skipped: dict[str, int] = field(default_factory=dict)
    """The rows that are left out, by a reason that follows their count: `have no prompt`."""
    rate: float | None = None
    arrival_cv: float | None = None
    """The standard deviation of the gaps between arrivals, over their mean. Poisson's is 1."""
    prefix_reuse: float | None = None
    """The share of the prompt tokens that a cache of endless size would hit."""
    sessions: int | None = None
    turns: float | None = None
    """The mean number of requests in a session."""
    longest: int | None = None
    """The most tokens, of prompt and answer together, in any request that is used."""
    seconds: float | None = None
    timeline: list[float] = field(default_factory=list)
    """The requests a second in each of some equal parts of `seconds`."""
    notes: list[str] = field(default_factory=list)
    """Whole sentences on how the source was read, such as what had to be assumed."""
    classes: dict[str, "Profile"] = field(default_factory=dict)
