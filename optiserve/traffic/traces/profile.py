"""The figures that describe a log."""

import numpy as np

from optiserve.records.traffic import Profile
from optiserve.traffic.statistics import spread_of
from optiserve.traffic.traces.log import Log
from optiserve.traffic.traces.recording import Recording

_TIMELINE_PARTS = 60
_LEAST_IN_A_PART = 5
"""The timeline's parts hold so many requests on average, or it would show only chance."""


def describe(log: Log, recording: Recording) -> Profile:
    """Describe every usable request, with the arrivals as they will be sent."""
    requests = len(log.times)
    sessions = None if log.sessions is None else int(np.count_nonzero(np.bincount(log.sessions)))
    seconds, rate, arrival_cv, timeline = None, None, None, []
    if log.has_clock:
        seconds = float(log.times[-1] - log.times[0])
        rate = (requests - 1) / seconds
        arrival_cv = float(np.diff(log.times).std()) * rate
        parts = min(_TIMELINE_PARTS, max(requests // _LEAST_IN_A_PART, 1))
        timeline = (np.histogram(log.times, parts)[0] * parts / seconds).tolist()
    reuse = float(recording.hits.sum() / recording.prompts.sum())
    return Profile(
        kind=log.kind,
        prompt_tokens=spread_of(log.prompts),
        output_tokens=spread_of(log.outputs),
        requests=requests,
        skipped=dict(log.skipped.counts),
        rate=rate,
        arrival_cv=arrival_cv,
        prefix_reuse=None if log.spans is None else reuse,
        sessions=sessions,
        turns=requests / sessions if sessions else None,
        longest=int((log.prompts + log.outputs).max()),
        seconds=seconds,
        timeline=timeline,
        notes=[*log.notes, *log.skipped.notes],
    )
