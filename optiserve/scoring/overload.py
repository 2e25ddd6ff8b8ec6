"""Studies in which nothing holds: a fixed rate that is out of reach, and the closest miss."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from optiserve.records.trial import LevelResult, TrialResult

_OUT_OF_REACH = 0.5
"""Tuning seldom doubles what a server completes, so under this share of a rate there is no hope."""
_LONG_WAIT = 0.25
"""A queue grew if the median request waited for this share of the time that the load took to
arrive. Without one, a short load of long requests would look like an overload too."""
_FEWEST_TRIALS, _LAST_TRIALS, _STILL_RISING = 4, 2, 1.25
"""The search gives up after so many overloaded trials, unless the last few completed this many
times as much as any before them."""
_FAR_MISS = 0.1
"""Below this attainment, the requests that met the SLO are those that came before the queue."""


@dataclass(frozen=True)
class Overload:
    """A rate that no trial came near, in requests a second."""

    run: str
    offered: float
    completed: list[float]
    """What each trial that was measured completed of it, in their order, in the SLO or not."""
    best: TrialResult
    capacity: float | None
    """The most that any of them is estimated to carry inside the SLO, if the loads were fitted."""

    @property
    def is_hopeless(self) -> bool:
        """Whether more trials would be wasted."""
        earlier, last = self.completed[:-_LAST_TRIALS], self.completed[-_LAST_TRIALS:]
        return len(self.completed) >= _FEWEST_TRIALS and max(last) <= _STILL_RISING * max(earlier)


def find_overload(searched: Sequence[TrialResult]) -> Overload | None:
    """Return the first run whose lowest rate overloaded every trial, if none met the SLO."""
    measured = [result for result in searched if result.metrics]
    if not measured or any(result.values for result in measured):
        return None
    for run in measured[0].metrics:
        levels = [_lightest(result, run) for result in measured]
        if all(level and is_overloaded(level) for level in levels):
            completed = [level.metrics.requests_per_second for level in levels if level]
            offered = min(level.rate for level in levels if level and level.rate)
            best = measured[completed.index(max(completed))]
            estimated = (r.estimates[run].rate for r in measured if run in r.estimates)
            return Overload(run, offered, completed, best, max(estimated, default=None))
    return None


def closest_miss(results: Sequence[TrialResult]) -> TrialResult | None:
    """Return the trial that is least past its limits, or of far misses the one that served most."""

    def distance(result: TrialResult) -> tuple[bool, float]:
        runs = result.metrics.values()
        if any(metrics.attainment < _FAR_MISS for metrics in runs):
            return True, -fmean(metrics.requests_per_second for metrics in runs)
        return False, result.excess

    return min(results, key=distance, default=None)


def _lightest(result: TrialResult, run: str) -> LevelResult | None:
    """Return a run's level of the lowest rate, from the repeat that completed most of it."""
    repeats = (each for each in result.repeats if (each.run, each.kind) == (run, "scored"))
    levels = [level for repeat in repeats for level in repeat.levels]
    return min(levels, key=lambda x: (x.rate or 0.0, -x.metrics.requests_per_second), default=None)


def is_overloaded(level: LevelResult) -> bool:
    """Return whether a paced load was far more than the server could complete."""
    metrics = level.metrics
    if not level.rate or metrics.ttft is None:
        return False
    arrival_ms = 1000 * (metrics.succeeded + metrics.failed + metrics.cut_off) / level.rate
    queued = metrics.ttft.p50 > _LONG_WAIT * arrival_ms
    return queued and metrics.requests_per_second < _OUT_OF_REACH * level.rate
