"""Signs that the machine changed while it was being measured."""

from collections.abc import Sequence
from statistics import fmean

from optiserve.config.study import StudyConfig
from optiserve.records.trial import TrialResult


def drift(series: Sequence[float]) -> float:
    """Return how much the later half of a series differs from the earlier, relative to it.

    Three values drift only if they move one way, and two never do: that would be plain noise.
    """
    if len(series) == 3 and (series[1] - series[0]) * (series[2] - series[1]) > 0:
        return _change(series[0], series[2])
    if len(series) < 4:
        return 0.0
    half = len(series) // 2
    return _change(fmean(series[:half]), fmean(series[half:]))


def find_drift(
    searched: Sequence[TrialResult], reruns: Sequence[TrialResult], threshold: float
) -> list[str]:
    """Return a sentence for each drift past `threshold` among the candidates that were rerun."""
    found = []
    for first in searched:
        again = [r for r in reruns if r.number == first.number and r.score is not None]
        if not again:
            continue
        for launch in (first, *again):
            if abs(moved := drift(launch.scores)) > threshold:
                found.append(f"{launch.trial} moved {moved:+.1%} across its repeats")
        if first.score is None:
            continue
        scores = [rerun.values[0] for rerun in again]
        if first.trial.is_baseline:
            if abs(moved := _change(first.score, scores[-1])) > threshold:
                found.append(f"the baseline moved {moved:+.1%} from its first launch to its last")
        elif abs(moved := _change(first.score, fmean(scores))) > threshold:
            found.append(f"{first.trial} moved {moved:+.1%} from the search to its reruns")
    return found


def drift_in_planned_rounds(
    config: StudyConfig, searched: Sequence[TrialResult], reruns: Sequence[TrialResult]
) -> list[str]:
    """Return the drift that earns one more round. It stands even if that round undoes it."""
    validation = config.analysis.finalist_validation
    planned = [r for r in reruns if validation and (r.trial.round or 0) <= validation.rounds]
    return find_drift(searched, planned, config.analysis.drift_threshold)


def _change(before: float, after: float) -> float:
    # Rounded, so that exactly 5% does not pass a 5% threshold by a floating-point hair.
    return round((after - before) / max(abs(before), 1e-12), 12)
