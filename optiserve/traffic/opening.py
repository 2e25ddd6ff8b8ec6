"""Opens a load in its steady state, so that no GPU time goes on waiting for one to form.

Conversations that began before the load are joined at their next turn. What they and other
earlier requests would have left in the prefix cache is put there by a warm-up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import numpy as np

from optiserve.records.traffic import Session, Turn
from optiserve.traffic.sharing import SeenTexts, spans_with_reply
from optiserve.traffic.source import SPARE, Ask

_STRETCHES_TRIED = 81


def at_exact_rate(sessions: list[Session], ask: Ask) -> list[Session]:
    """Stretch the starts of conversations, and not their pauses, until the turns have the rate."""
    if ask.rate is None or all(len(each.turns) == 1 for each in sessions):
        return sessions
    starts = np.repeat([each.start for each in sessions], [len(each.turns) for each in sessions])
    offsets = np.array([offset for each in sessions for offset in _offsets(each, ask.pace)])
    seconds = ask.requests / ask.rate

    def error(stretch: float) -> tuple[int, float]:
        due = starts * stretch + offsets
        return abs(int(((due >= 0) & (due <= seconds)).sum()) - ask.requests), abs(stretch - 1)

    stretch = min(np.geomspace(1 / SPARE, SPARE, _STRETCHES_TRIED).tolist(), key=error)
    return [Session(each.start * stretch, *each[1:]) for each in sessions]


def open_at_zero(sessions: Sequence[Session], ask: Ask) -> tuple[list[Session], list[Session]]:
    """Return what is left of the sessions from time 0 on, and the warm-up that goes before."""
    coming = [each for each in sessions if each.start >= 0]
    past: list[tuple[float, Session, int]] = []
    for session in (each for each in sessions if each.start < 0):
        for index, offset in enumerate(_offsets(session, ask.pace)):
            if (due := session.start + offset) >= 0:
                if ask.rate is not None:
                    coming.append(Session(due, session.turns[index:], *session[2:]))
                break
            past.append((due, session, index))
    coming.sort(key=attrgetter("start"))
    past.sort(key=itemgetter(0))
    return coming, _warmup(past, coming, ask.cache_tokens) if past else []


def _offsets(session: Session, pace: float) -> Iterator[float]:
    """Yield when each turn is due, counted from the first, if replies keep that pace."""
    offset = 0.0
    for index, turn in enumerate(session.turns):
        offset += turn.pause if index else 0.0
        yield offset
        offset += pace * turn.output_tokens


@dataclass(frozen=True)
class _Texts:
    """What the load will ask of one class's texts, and what the warm-up already provides."""

    wanted: SeenTexts
    provided: SeenTexts


def _warmup(
    past: Sequence[tuple[float, Session, int]], coming: Sequence[Session], cache_tokens: int
) -> list[Session]:
    """Return the latest requests that fit the cache, back to the oldest that the load can hit.

    Those in between are sent even if nothing hits them, since they decide what is evicted when.
    """
    texts: dict[tuple[str | None, str | None], _Texts] = {}

    def texts_of(session: Session) -> _Texts:
        if (scope := (session.group, session.adapter)) not in texts:
            texts[scope] = _Texts(SeenTexts(), SeenTexts())
        return texts[scope]

    for session in coming:
        for turn in session.turns:
            texts_of(session).wanted.add(turn)
    newest_first: list[Session] = []
    useful = tokens = 0
    for _, session, index in reversed(past):
        if tokens >= cache_tokens:
            break
        turn, known = _answered(session.turns, index), texts_of(session)
        provided = known.provided.shared(turn.spans)
        if provided < turn.prompt_tokens:
            newest_first.append(Session(0.0, (turn,), *session[2:]))
            useful = len(newest_first) if known.wanted.shared(turn.spans) > provided else useful
            tokens += turn.prompt_tokens - provided
            known.provided.add(turn)
    return newest_first[:useful][::-1]


def _answered(turns: Sequence[Turn], index: int) -> Turn:
    """Return a prompt that leaves in the cache what this turn did, at the cost of one token."""
    turn = turns[index]
    # The last token of a reply is never read back, so this fits wherever the turn did.
    length = turn.prompt_tokens + turn.output_tokens - 1
    if turn.reply is None or index + 1 == len(turns):
        length = turn.prompt_tokens if turn.messages else length
        return Turn(length, 1, turn.spans, messages=turn.messages)
    *spans, reply = spans_with_reply(turn)
    if length > turn.prompt_tokens:
        spans.append(reply._replace(end=length))
    messages = turns[index + 1].messages[: len(turn.messages) + 1]
    return Turn(length, 1, tuple(spans), messages=messages)
