"""Conversations that began too long before a load to make them all up, yet still take part in it.

Without them, a fast load of long conversations would fall short of its rate and hold only early
turns. Most of them are silent throughout the load, so only the others are kept.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from optiserve.records.traffic import Session
from optiserve.traffic.sharing import hits
from optiserve.traffic.source import SPARE, Ask

MOST_TURNS_DRAWN = 150_000
_SESSIONS_SAMPLED = 100
"""So many sessions tell how fast the cache fills."""


def older_sessions(
    endless: Iterator[Session], past: Sequence[Session], ask: Ask, turns: float
) -> Iterator[Session]:
    """Yield sessions that began before all of `past`, each from its first turn that matters.

    A turn matters if it is due during the load, or so shortly before that it is still cached.
    """
    assert ask.rate is not None
    sample = [turn for each in past[:_SESSIONS_SAMPLED] for turn in each.turns]
    fresh = sum(turn.prompt_tokens + turn.output_tokens for turn in sample) - sum(hits(sample))
    opening = -ask.cache_tokens * len(sample) / fresh / ask.rate
    end, oldest = SPARE * ask.requests / ask.rate, min(each.start for each in past)

    def chances(session: Session) -> list[float]:
        """Return, for each turn, the seconds of starts that make it the first one to matter."""
        pairs = itertools.pairwise(session.turns)
        steps = [ask.pace * before.output_tokens + turn.pause for before, turn in pairs]
        return [0.0] + [
            max(min(step, end - opening, oldest + offset - opening), 0.0)
            for step, offset in zip(steps, itertools.accumulate(steps), strict=True)
        ]

    # A kind of session is wanted as often as it starts within its chances. So many are drawn that
    # the most wanted kind is kept every time, and the others are thinned.
    per_second = ask.rate / turns
    wanted = per_second * max(sum(chances(each)) for each in past)
    drawn = math.ceil(min(wanted, MOST_TURNS_DRAWN / turns))
    generator = random.Random(f"older {ask.seed}")
    for session in itertools.islice(endless, drawn):
        seconds = chances(session)
        if generator.random() * drawn < per_second * sum(seconds):
            (index,) = generator.choices(range(len(seconds)), seconds)
            start = opening + generator.random() * seconds[index]
            yield Session(start, session.turns[index:], *session[2:])
