"""The one load at which a capacity study compares its trials, if its objective is a latency."""

from collections.abc import Iterable

from optiserve.records.trial import TrialResult

COMMON_SHARE = 0.8
"""Latencies are compared at this share of the first capacity that the study finds."""


def first_scored_rate(results: Iterable[TrialResult], run: str) -> float | None:
    """Return the rate of a benchmark run's first scored load, which every later one shares."""
    repeats = (repeat for result in results for repeat in result.repeats)
    return next((r.levels[0].rate for r in repeats if (r.run, r.kind) == (run, "scored")), None)
