"""When sessions start, for sources that have no clock of their own."""

import itertools
import math
import random
from collections.abc import Iterator
from operator import attrgetter

from optiserve.records.traffic import Session
from optiserve.traffic.older import older_sessions
from optiserve.traffic.sharing import SeenTexts
from optiserve.traffic.source import SPARE, Ask

_MOST_PAST_TURNS = 50_000
"""The past of a load is made up in full no further back than this. Older sessions are sampled."""
_LIFETIMES_SAMPLED = 20
"""The past holds at least so many conversations, so that a long one among them is noticed."""


def gaps(seed: str, burstiness: float) -> Iterator[float]:
    """Yield gamma-distributed gaps with a mean of 1. A burstiness of 1 makes them Poisson's."""
    generator = random.Random(seed)
    while True:
        yield 1.0 if math.isinf(burstiness) else generator.gammavariate(burstiness, 1 / burstiness)


def lifetime(session: Session, pace: float) -> float:
    """Return the seconds from a session's first turn to its last, if replies keep that pace."""
    pauses = sum(turn.pause for turn in session.turns[1:])
    return pauses + pace * sum(turn.output_tokens for turn in session.turns[:-1])


def schedule(
    endless: Iterator[Session], ask: Ask, turns: float, burstiness: float = 1.0, warm: bool = False
) -> list[Session]:
    """Give starts to sessions that have `turns` turns on average, as `Source.sessions` asks.

    With `warm`, sessions may share text with each other, so the past must fill the cache.
    """
    is_paced_talk = turns > 1 and ask.rate is not None
    sessions, count = [], 0
    while count < ask.requests * (SPARE if is_paced_talk else 1):
        sessions.append(next(endless))
        count += len(sessions[-1].turns)
    times = list(
        itertools.accumulate(
            itertools.islice(gaps(f"arrivals {ask.seed}", burstiness), len(sessions))
        )
    )
    # Conditioned on their count, so that the realised rate is exact.
    stretch = count / ask.rate / (times[-1] or 1.0) if ask.rate else 0.0
    timed = [Session(time * stretch, *each[1:]) for time, each in zip(times, sessions, strict=True)]
    if not is_paced_talk and not (warm and ask.cache_tokens):
        return timed
    longest = max(lifetime(each, ask.pace) for each in sessions) if is_paced_talk else None
    past = list(_past(endless, ask, turns, burstiness, longest, ask.cache_tokens if warm else 0))
    if is_paced_talk and sum(len(each.turns) for each in past) >= _MOST_PAST_TURNS:
        older = older_sessions(endless, past, ask, turns)
        return sorted([*past, *older, *timed], key=attrgetter("start"))
    return [*reversed(past), *timed]


def _past(
    endless: Iterator[Session],
    ask: Ask,
    turns: float,
    burstiness: float,
    longest: float | None,
    cache_tokens: int,
) -> Iterator[Session]:
    """Yield sessions ever further back, until none is still under way and the cache is full."""
    seen, time, count, tokens = SeenTexts(), 0.0, 0, 0
    for index, gap in enumerate(gaps(f"past {ask.seed}", burstiness)):
        is_over = longest is None or (-time > SPARE * longest and index >= _LIFETIMES_SAMPLED)
        if count >= _MOST_PAST_TURNS or (is_over and tokens >= cache_tokens):
            return
        session = next(endless)
        if ask.rate is None:
            # Streams begin with whole sessions, so nothing of the past may still be under way.
            time -= gap + lifetime(session, ask.pace)
        else:
            time -= gap * turns / ask.rate
        yield Session(min(time, -math.ulp(1.0)), *session[1:])
        longest = None if longest is None else max(longest, lifetime(session, ask.pace))
        count += len(session.turns)
        for turn in session.turns:
            tokens += turn.prompt_tokens + turn.output_tokens - seen.shared(turn.spans)
            seen.add(turn)
