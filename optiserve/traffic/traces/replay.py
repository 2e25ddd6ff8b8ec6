"""Draws a load from a recording: a typical stretch at the rate that is asked, and its past."""

import itertools
import math

import numpy as np

from optiserve.records.traffic import Session, Turn
from optiserve.traffic.source import SPARE, Ask
from optiserve.traffic.traces.blocks import Integers
from optiserve.traffic.traces.cells import Floats
from optiserve.traffic.traces.recording import Recording
from optiserve.traffic.traces.stretches import Stretches

_MOST_PAST_REQUESTS = 50_000


class Replay:
    """A recording that goes round without end, each lap with texts of its own.

    Sessions are numbered through all the laps, and those before the first have negative numbers.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._stretches = Stretches(recording)
        self._sessions = len(recording.starts)
        self._requests = len(recording.prompts)

    def sessions(self, ask: Ask) -> list[Session]:
        """Do as `Source.sessions`."""
        is_paced_talk = self._sessions < self._requests and ask.rate is not None
        first = self._stretches.choose(ask.requests, ask.cache_tokens, ask.seed)
        opening = int(self._recording.firsts[first])
        end = self._session_from(opening + ask.requests * (SPARE if is_paced_talk else 1))
        oldest = self._session_from(opening - _MOST_PAST_REQUESTS)
        warming = max(self._stretches.past(first, ask.cache_tokens), oldest)
        numbers = np.arange(oldest if is_paced_talk else warming, end)
        is_past = numbers < first
        if ask.rate is None:
            # Streams begin with whole sessions, so nothing of the past may still be under way.
            lengths = (self._lifetimes(numbers, ask.pace) + 1) * is_past
            starts = np.where(is_past, -np.cumsum(lengths[::-1])[::-1], 0.0)
        else:
            starts = self._starts(numbers, first, self._request_at(end) - opening, ask.rate)
        if is_paced_talk:
            # The starts may yet be moved nearer by a factor of SPARE, to make the rate exact.
            is_under_way = starts / SPARE + self._lifetimes(numbers, ask.pace) >= 0
            is_wanted = is_under_way | (numbers >= warming)
            numbers, starts = numbers[is_wanted], starts[is_wanted]
        return list(map(Session, starts.tolist(), self._turns(numbers)))

    def _session_from(self, request: int) -> int:
        """Return the first session that opens with this request or after it."""
        lap, index = divmod(request, self._requests)
        return lap * self._sessions + int(np.searchsorted(self._recording.firsts, index))

    def _request_at(self, session: int) -> int:
        lap, index = divmod(session, self._sessions)
        return lap * self._requests + int(self._recording.firsts[index])

    def _starts(self, numbers: Integers, first: int, requests: int, rate: float) -> Floats:
        """Scale the times, so that the sessions from `first` on send their requests at the rate."""
        recording = self._recording
        laps, indices = np.divmod(numbers, self._sessions)
        times = laps * recording.seconds + recording.starts[indices]
        coming = times[numbers >= first]
        # One mean gap stands before the first, since the recorded one may be a whole night.
        gap = (coming[-1] - coming[0]) / max(len(coming) - 1, 1)
        gap = gap or recording.seconds / self._sessions
        origin = coming[0] - gap
        starts = (times - origin) / (coming[-1] - origin)
        if (numbers < first).any():
            latest = starts[numbers < first][-1]
            starts[numbers < first] -= latest + math.ulp(1.0)
        return np.asarray(starts * (requests / rate))

    def _lifetimes(self, numbers: Integers, pace: float) -> Floats:
        """Return the seconds that each session lasts, if replies keep that pace."""
        requests, counts = self._requests_of(numbers % self._sessions)
        seconds = self._recording.pauses[requests] + pace * self._recording.outputs[requests]
        return np.asarray(np.add.reduceat(seconds, np.cumsum(counts) - counts))

    def _requests_of(self, sessions: Integers) -> tuple[Integers, Integers]:
        """Return the requests of these sessions of one lap, and how many each has."""
        firsts = self._recording.firsts
        counts = firsts[sessions + 1] - firsts[sessions]
        offsets = firsts[sessions] - (np.cumsum(counts) - counts)
        return np.repeat(offsets, counts) + np.arange(counts.sum()), counts

    def _turns(self, numbers: Integers) -> list[tuple[Turn, ...]]:
        laps, indices = np.divmod(numbers, self._sessions)
        sessions: list[tuple[Turn, ...]] = []
        first_text = 0
        for lap in np.split(indices, np.flatnonzero(np.diff(laps)) + 1):
            requests, counts = self._requests_of(lap)
            turns = iter(self._recording.turns(requests, first_text))
            sessions += [tuple(itertools.islice(turns, count)) for count in counts.tolist()]
            first_text += 2 * len(requests)
        return sessions
