"""Signs that the machine changed while it was being measured.

A change is drift if it is past `analysis.drift_threshold` and noise does not explain it. The rates
of false alarms below add up to under 5% of studies, however large the noise is.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from optiserve.config.study import StudyConfig
from optiserve.records.trial import TrialResult
from optiserve.scoring.noise import Noise, log_score
from optiserve.scoring.rounds import settling_round, until

_FALSE_ALARMS_BETWEEN = 0.015
"""For each of the two shapes of drift between launches: a step, and a steady slide."""
_FALSE_ALARMS_WITHIN = 0.005
"""For each of the two kinds of drift across repeats: in one launch, and in all of them."""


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
    config: StudyConfig, searched: Sequence[TrialResult], reruns: Sequence[TrialResult]
) -> list[str]:
    """Return a sentence for each drift among the launches of the candidates that were rerun.

    It is judged once, on the rounds that the verdict needed. The round that it earns is left out,
    since a second look would be a second chance of a false alarm.
    """
    if settled := settling_round(config, searched, reruns):
        reruns = until(settled, reruns)
    again = [rerun for rerun in reruns if rerun.score is not None]
    numbers = {rerun.number for rerun in again}
    launches = [r for r in searched if r.number in numbers and r.score is not None] + again
    if not launches:
        return []
    others = [result for result in searched if result.number not in numbers]
    between = _between_launches(config, launches, others)
    return [*([between] if between else []), *_across_repeats(config, launches, others)]


def _between_launches(
    config: StudyConfig, launches: Sequence[TrialResult], others: Sequence[TrialResult]
) -> str | None:
    """Fit the log scores with a level for each candidate and one shape of drift that all share."""
    numbers = np.array([launch.number for launch in launches])
    logs = _centred(np.array([log_score(launch.values[0]) for launch in launches]), numbers)
    is_rerun = np.array([launch.trial.round is not None for launch in launches], dtype=float)
    times = np.array([launch.started for launch in launches])
    shapes = {
        "from the search to the reruns": is_rerun,
        "from the first launch to the last": times / (np.ptp(times) or 1.0),
    }
    luck = _luck(config, launches, others)
    found = []
    for span, values in shapes.items():
        shape = _centred(values, numbers)
        if not (spread := float(shape @ shape)):
            continue
        effect = float(shape @ logs) / spread
        unexplained = float(np.sum((logs - effect * shape) ** 2))
        variance, degrees = _launch_noise(config, launches, others, unexplained)
        if degrees < 1 or abs(_change(1.0, math.exp(effect))) <= config.analysis.drift_threshold:
            continue
        # The winner's curse: so much of the effect is expected of finalists that had luck.
        curse = math.copysign(1.0, effect) * math.sqrt(variance) * float(shape @ luck) / spread
        margin = _critical(degrees, _FALSE_ALARMS_BETWEEN) * math.sqrt(variance / spread)
        if abs(effect) > margin + max(curse, 0.0):
            found.append((unexplained, f"scores moved {math.expm1(effect):+.1%} {span}"))
    return min(found)[1] if found else None


def _launch_noise(
    config: StudyConfig,
    launches: Sequence[TrialResult],
    others: Sequence[TrialResult],
    unexplained: float,
) -> tuple[float, int]:
    """Return the variance of a launch's log score, and the degrees of freedom that it rests on.

    Repeats show it best, as there are many. But those of a capacity search share the rate that
    their launch found, so there, and with single repeats, it is the scatter that the fit leaves.
    """
    if config.benchmark.searches_load or any(len(launch.scores) < 2 for launch in launches):
        degrees = len(launches) - len({launch.number for launch in launches}) - 1
        return unexplained / max(degrees, 1), degrees
    noise, degrees = _repeat_noise([*launches, *others])
    return fmean(noise.variance(launch.scores) for launch in launches), degrees


def _luck(
    config: StudyConfig, launches: Sequence[TrialResult], others: Sequence[TrialResult]
) -> NDArray[np.float64]:
    """Return by how many deviations each launch is expected to be off for having been picked.

    At worst all tuned trials were equal, and a finalist's search score is the best of their noise.
    """
    picked = [launch.trial.round is None and not launch.trial.is_baseline for launch in launches]
    rivals = sum(picked) + sum(r.score is not None and not r.trial.is_baseline for r in others)
    # Blom's approximation of the expected largest of so many normal values.
    best = float(ndtri((rivals - 0.375) / (rivals + 0.25))) if rivals else 0.0
    return np.where(picked, best if config.objectives[0].maximize else -best, 0.0)


def _across_repeats(
    config: StudyConfig, launches: Sequence[TrialResult], others: Sequence[TrialResult]
) -> Iterator[str]:
    """Yield a drift that the launches share, such as a slow warm-up, or else each one's own."""
    threshold = config.analysis.drift_threshold
    moves = [drift(launch.scores) for launch in launches]
    if len(moves) > 1 and abs(shared := fmean(moves)) > threshold:
        error = stdev(moves) / math.sqrt(len(moves))
        if abs(shared) > _critical(len(moves) - 1, _FALSE_ALARMS_WITHIN) * error:
            yield f"each launch moved about {shared:+.1%} across its repeats"
            return
    for launch, moved in zip(launches, moves, strict=True):
        if abs(moved) > threshold:
            noise, degrees = _repeat_noise([r for r in (*launches, *others) if r is not launch])
            error = math.sqrt(2 * noise.repeat_variance / (len(launch.scores) // 2))
            critical = _critical(degrees, _FALSE_ALARMS_WITHIN / len(launches))
            if degrees and abs(log_score(1 + moved)) > critical * error:
                yield f"{launch.trial} moved {moved:+.1%} across its repeats"


def _repeat_noise(results: Sequence[TrialResult]) -> tuple[Noise, int]:
    degrees = sum(max(len(result.scores) - 1, 0) for result in results)
    return Noise.pooled(result.scores for result in results), degrees


def _centred(values: NDArray[np.float64], numbers: NDArray[np.int_]) -> NDArray[np.float64]:
    """Return each value less the mean of its own candidate's."""
    means = [values[numbers == number].mean() for number in numbers]
    return np.asarray(values - means)


def _critical(degrees: int, false_alarms: float) -> float:
    return float(stdtrit(degrees, 1 - false_alarms / 2))


def _change(before: float, after: float) -> float:
    # Rounded, so that exactly 5% does not pass a 5% threshold by a floating-point hair.
    return round((after - before) / max(abs(before), 1e-12), 12)
