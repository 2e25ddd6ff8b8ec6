"""Draws a load from a recording: a typical stretch at the rate that is asked, and its past."""

import itertools
import math
from operator import attrgetter

import numpy as np

from optiserve.records.traffic import Session, Turn
from optiserve.traffic.older import MOST_TURNS_DRAWN, older_sessions
from optiserve.traffic.source import SPARE, Ask
from optiserve.traffic.traces.blocks import ranges
from optiserve.traffic.traces.cells import Floats, Integers
from optiserve.traffic.traces.recording import Recording
from optiserve.traffic.traces.stretches import Stretches

_MOST_PAST_REQUESTS = 100_000
"""Sessions that are still under way are looked for no further back than this."""
_MOST_MISSED = 0.05
"""Older sessions are sampled if they would send more than this share of a load's requests."""


class Replay:
    """A recording that goes round without end, each lap with texts of its own.

    Sessions are numbered through all the laps, and those before the first have negative numbers.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._stretches = Stretches(recording)
        self._sessions = len(recording.firsts) - 1
        self._requests = len(recording.prompts)

    def sessions(self, ask: Ask) -> list[Session]:
        """Do as `Source.sessions`."""
        is_paced_talk = self._sessions < self._requests and ask.rate is not None
        first = self._stretches.choose(ask.requests, ask.cache_tokens, ask.seed)
        opening = self._request_at(first)
        end = self._session_from(opening + ask.requests * (SPARE if is_paced_talk else 1))
        oldest = self._session_from(opening - _MOST_PAST_REQUESTS)
        warming = max(self._stretches.past(first, ask.cache_tokens), oldest)
        numbers = np.arange(oldest if is_paced_talk else warming, end)
        if ask.rate is None:
            # Streams begin with whole sessions, so nothing of the past may still be under way.
            lengths = (self._lifetimes(numbers, ask.pace) + 1) * (numbers < first)
            starts = 0.0 - np.cumsum(lengths[::-1])[::-1]
        else:
            seconds = (self._request_at(end) - opening) / ask.rate
            starts = self._starts(numbers, first, ask.seed) * seconds
        if is_paced_talk:
            # The starts may yet be moved nearer by a factor of SPARE, to make the rate exact.
            lifetimes = self._lifetimes(numbers, ask.pace)
            is_wanted = (starts / SPARE + lifetimes >= 0) | (numbers >= warming)
            beyond = np.maximum(1 + starts[0] / np.maximum(lifetimes, 1), 0)
            missed = np.average(beyond, weights=self._requests_of(numbers)[1])
            numbers, starts = numbers[is_wanted], starts[is_wanted]
            if missed > _MOST_MISSED:
                return self._with_older(oldest, numbers, starts, ask)
        return list(map(Session, starts.tolist(), self._turns(numbers)))

    def _with_older(
        self, oldest: int, numbers: Integers, starts: Floats, ask: Ask
    ) -> list[Session]:
        """Return these sessions, and those before `oldest` that still take part in the load."""
        earlier = np.arange(self._session_from(self._request_at(oldest) - MOST_TURNS_DRAWN), oldest)
        turns = self._turns(np.concatenate([earlier, numbers]))
        known = list(map(Session, starts.tolist(), turns[len(earlier) :]))
        spare = (Session(0.0, each) for each in reversed(turns[: len(earlier)]))
        older = older_sessions(spare, known, ask, self._requests / self._sessions)
        return sorted([*known, *older], key=attrgetter("start"))

    def _session_from(self, request: int) -> int:
        """Return the first session that opens with this request or after it."""
        lap, index = divmod(request, self._requests)
        return lap * self._sessions + int(np.searchsorted(self._recording.firsts, index))

    def _request_at(self, session: int) -> int:
        lap, index = divmod(session, self._sessions)
        return lap * self._requests + int(self._recording.firsts[index])

    def _starts(self, numbers: Integers, first: int, seed: int) -> Floats:
        """Return the starts, scaled so that those from `first` on lie between 0 and 1."""
        recording, past = self._recording, first - int(numbers[0])
        if recording.starts is None:
            gaps = np.random.default_rng(abs(seed)).exponential(size=len(numbers))
            times = np.cumsum(gaps[::-1])
        else:
            laps, indices = np.divmod(numbers, self._sessions)
            times = laps * recording.seconds + recording.starts[indices]
        coming = times[past:] - times[past]
        # One mean gap stands before the first, since the recorded one may be a whole night.
        coming += coming[-1] / max(len(coming) - 1, 1) or recording.seconds / self._sessions
        before = (times[:past] - times[past - 1]) / coming[-1] - math.ulp(1.0)
        return np.concatenate([before, coming / coming[-1]])

    def _lifetimes(self, numbers: Integers, pace: float) -> Floats:
        """Return the seconds that each session lasts, if replies keep that pace."""
        requests, counts = self._requests_of(numbers)
        seconds = self._recording.pauses[requests] + pace * self._recording.outputs[requests]
        return np.asarray(np.add.reduceat(seconds, np.cumsum(counts) - counts))

    def _requests_of(self, numbers: Integers) -> tuple[Integers, Integers]:
        """Return the requests of these sessions, and how many each has."""
        firsts, sessions = self._recording.firsts, numbers % self._sessions
        counts = firsts[sessions + 1] - firsts[sessions]
        return ranges(firsts[sessions], counts), counts

    def _turns(self, numbers: Integers) -> list[tuple[Turn, ...]]:
        requests, counts = self._requests_of(numbers)
        laps = np.repeat(numbers // self._sessions, counts)
        turns = self._recording.turns(requests, (laps - laps[0]) * self._recording.texts)
        return [tuple(itertools.islice(turns, count)) for count in counts.tolist()]
