"""What every kind of traffic offers: a description, and seeded sessions."""

from dataclasses import dataclass
from typing import Protocol

from optiserve.records.traffic import Profile, Session

TYPICAL_PACE = 0.02
"""The seconds that a reply is taken to last for each of its tokens, until one has been measured."""
SPARE = 2
"""A source of conversations supplies sessions for this many times the length of the load."""


@dataclass(frozen=True)
class Ask:
    """The load that is wanted of a source."""

    seed: int
    requests: int
    rate: float | None = None
    """The requests a second, later turns included. With None, streams set the pace."""
    cache_tokens: int = 0
    """The size of the server's prefix cache, which is 0 if it has none."""
    pace: float = TYPICAL_PACE


class Source(Protocol):
    """Made-up lengths, a dataset or a trace."""

    @property
    def profile(self) -> Profile:
        """The description of all that it can send."""

    def sessions(self, ask: Ask) -> list[Session]:
        """Return sessions in order of `start`, the same ones whenever it is asked the same.

        Where each has one turn, exactly `ask.requests` start from time 0 on, over `requests / rate`
        seconds. Conversations start at about `ask.rate`, for `SPARE` times as long.

        Sessions that start before 0 are the load's past: those that are still under way, and
        enough others to fill the prefix cache if later prompts may hit it.
        """
