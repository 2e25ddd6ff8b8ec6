"""How well the fitted simulator reproduced the loads that were sent, in words."""

from collections.abc import Iterator, Sequence
from statistics import median

from optiserve.records.fit import Agreement
from optiserve.records.notices import TrialWarning
from optiserve.records.trial import TrialResult
from optiserve.report.wording import count
from optiserve.store.stored import StoredRun

_FAR_OFF = 0.1
"""A launch's fit did not reproduce it if its latencies are further off than this at the median."""
_MOST_NAMED = 4
"""A warning names no more launches than this."""


def agreements(result: TrialResult) -> Iterator[tuple[str, Agreement]]:
    """Yield each latency that was compared in a launch, with its benchmark run."""
    for run, estimate in result.estimates.items():
        yield from ((run, each) for each in estimate.agreement if each.measured > 0)


def fit_summary(stored: StoredRun) -> str:
    """Say how near the simulator came over all launches. It is empty if nothing was fitted."""
    rows = [row for r in (*stored.searched, *stored.reruns) for _, row in agreements(r)]
    if not rows:
        return ""
    before = median(abs(row.predicted / row.measured - 1) for row in rows)
    after = _fitted_errors(rows)
    return (
        f"Once fitted to a load, the simulator was {median(after):.1%} off that load's "
        f"TTFT and TPOT at the median, and {max(after):.1%} at worst. "
        f"Before it had seen the load, it was {before:.1%} off at the median."
    )


def fit_warning(stored: StoredRun) -> str:
    """Name the launches that the simulator did not reproduce. It is empty if there are none."""
    fitted = [result for result in (*stored.searched, *stored.reruns) if result.estimates]
    poor = [str(result.trial) for result in fitted if _is_poor(result)]
    if not poor:
        return ""
    names = f" ({'; '.join(poor)})" if len(poor) <= _MOST_NAMED else ""
    return (
        f"The simulator did not reproduce {len(poor)} of {count(len(fitted), 'launch')}{names}, so "
        "the capacities and curves estimated for those are rough. The server's speed may wander, "
        "or the API server or speculation may set its pace."
    )


def _is_poor(result: TrialResult) -> bool:
    errors = _fitted_errors([row for _, row in agreements(result)])
    is_warned = any(warning.kind is TrialWarning.POOR_FIT for warning in result.warnings)
    return is_warned or median(errors or [0.0]) > _FAR_OFF


def _fitted_errors(rows: Sequence[Agreement]) -> list[float]:
    return [abs(row.fitted / row.measured - 1) for row in rows]
