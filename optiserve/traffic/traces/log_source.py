"""The traffic of a log whose requests share one clock."""

import functools
from pathlib import Path

import numpy as np

from optiserve.records.traffic import Profile, Session
from optiserve.traffic.source import Ask
from optiserve.traffic.statistics import spread_of
from optiserve.traffic.traces.clock import spread, tick_of
from optiserve.traffic.traces.log import Log, read_log
from optiserve.traffic.traces.recording import Recording, record
from optiserve.traffic.traces.replay import Replay
from optiserve.traffic.traces.table import Table

_TIMELINE_PARTS = 60
_LEAST_IN_A_PART = 5
"""The timeline's parts hold so many requests on average, or it would show only chance."""


class LogSource:
    """The `Source` of a table of requests."""

    def __init__(self, path: Path, table: Table, context: int | None) -> None:
        log = read_log(path, table, context)
        has_clock = bool(log.times[-1])
        if not has_clock:
            log.times = np.cumsum(np.random.default_rng(0).exponential(size=len(log.times)))
            log.notes.append("All its requests have one time, so they are sent at random moments.")
        elif tick := tick_of(log.times):
            log.times = spread(log.times, tick)
            log.notes.append(
                f"Its clock ticks every {tick:.3g} s, so the requests of each tick are spread "
                "over it at random, in their order."
            )
        self._recording = record(log)
        self.profile = _describe(log, self._recording, has_clock)

    def sessions(self, ask: Ask) -> list[Session]:
        return self._replay.sessions(ask)

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self._recording)


def _describe(log: Log, recording: Recording, has_clock: bool) -> Profile:
    requests, seconds = len(log.times), float(log.times[-1] - log.times[0])
    sessions = None
    if log.sessions is not None:
        sessions = int((log.sessions == np.arange(requests, dtype=np.int32)).sum())
    rate, arrival_cv, timeline = None, None, []
    if has_clock:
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
        prefix_reuse=reuse if recording.blocks else None,
        sessions=sessions,
        turns=requests / sessions if sessions else None,
        longest=int((log.prompts + log.outputs).max()),
        seconds=seconds if has_clock else None,
        timeline=timeline,
        notes=[*log.notes, *log.skipped.notes],
    )
