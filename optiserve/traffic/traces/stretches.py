"""Chooses the stretch of a recording that stands for the whole of it."""

import random

import numpy as np

from optiserve.traffic.traces.cells import Counts, Floats, Integers
from optiserve.traffic.traces.recording import Recording

_REQUESTS_COMPARED = 300_000
"""The candidates hold about so many requests in all, which keeps the choice to milliseconds."""
_LEAST_CANDIDATES = 32
_OVERLAPS = 16
"""Candidates begin at least this fraction of their length apart, or seeds would differ little."""
_LEAST_CHOICES = 8
_TAIL = 95
_TOLERANCES = np.array([0.03, 0.03, 0.1, 0.1, 0.03, 0.15, 0.1])
"""How far a stretch may be from the whole: in the mean prompt and answer, their tails, the share
of prompt tokens that are new, burstiness, and the share of requests that open a session."""


class Stretches:
    """The places at which a load may begin."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._whole = _lengths(recording.prompts, recording.outputs, recording.hits)
        self._new = np.append(0, np.cumsum(recording.prompts - recording.hits, dtype=np.int64))
        self.reuses_prefixes = bool(recording.hits.any())

    def choose(self, requests: int, cache_tokens: int, seed: int) -> int:
        """Return the session that begins a typical stretch of so many requests."""
        firsts = self._recording.firsts
        # Whole laps stand for the recording wherever they begin, so only the rest is compared.
        if not (requests := requests % int(firsts[-1])):
            return 0
        latest = int(firsts[-1]) - requests
        earliest = 0
        if self.reuses_prefixes:
            # At least half of the places stay open, even if they have less past than is wanted.
            earliest = min(int(np.searchsorted(self._new, cache_tokens)), latest // 2)
        most = max(_REQUESTS_COMPARED // requests, _LEAST_CANDIDATES)
        count = min(most, max(_OVERLAPS * (latest - earliest) // requests, _LEAST_CHOICES))
        places = np.linspace(earliest, latest, count).astype(np.int64)
        sessions = np.unique(np.searchsorted(firsts, places, "right") - 1)
        distances = self._distances(sessions, requests)
        limit = max(1.0, np.sort(distances)[:_LEAST_CHOICES][-1])
        # A much worse stretch is no choice, even if that leaves few.
        typical = sessions[distances <= min(limit, 2 * max(1.0, distances.min()))].tolist()
        random.Random(0).shuffle(typical)
        return int(typical[seed % len(typical)])

    def past(self, session: int, cache_tokens: int) -> int:
        """Return the latest session from which the new tokens up to `session` fill the cache."""
        firsts = self._recording.firsts
        if not (self.reuses_prefixes and cache_tokens):
            return session
        request = np.searchsorted(self._new, self._new[firsts[session]] - cache_tokens, "right") - 1
        return max(int(np.searchsorted(firsts, request, "right")) - 1, 0)

    def _distances(self, sessions: Integers, requests: int) -> Floats:
        """Return how far the stretch from each session is from the whole, where 1 is tolerable."""
        recording, firsts = self._recording, self._recording.firsts
        step = -(-requests * len(sessions) // (2 * _REQUESTS_COMPARED))
        rows = firsts[sessions, None] + np.arange(0, requests, step)
        lengths = _lengths(recording.prompts[rows], recording.outputs[rows], recording.hits[rows])
        ends = np.searchsorted(firsts, firsts[sessions] + requests)
        burstiness = np.ones(len(sessions))
        if (starts := recording.starts) is not None:
            burstiness[:] = [_burstiness(starts[a:b]) for a, b in zip(sessions, ends, strict=True)]
        ratios = [
            *(lengths / self._whole[:, None]),
            # Days and nights make the whole far burstier than any of its stretches.
            burstiness / np.median(burstiness),
            (ends - sessions) / requests * firsts[-1] / (len(firsts) - 1),
        ]
        errors = np.log(ratios) / _TOLERANCES[:, None]
        return np.asarray(np.sqrt(np.mean(errors**2, axis=0)))


def _lengths(prompts: Counts, outputs: Counts, hits: Counts) -> Floats:
    """Return the means, the tails and the share of new tokens, along the last axis."""
    means = [each.mean(axis=-1) for each in (prompts, outputs)]
    tails = [np.percentile(each, _TAIL, axis=-1, method="lower") for each in (prompts, outputs)]
    return np.array([*means, *tails, (means[0] - hits.mean(axis=-1) + 1) / (means[0] + 1)])


def _burstiness(starts: Floats) -> float:
    """Return the gaps' root mean square over their mean, which one long silence makes large."""
    gaps = starts[1:] - starts[:-1]
    span = starts[-1] - starts[0]
    return float(np.sqrt(len(gaps) * (gaps * gaps).sum()) / span) if span else float(len(starts))
