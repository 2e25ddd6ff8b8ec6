"""Which figures of a run are estimates from the fitted simulator, and how sure each one is."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from optiserve.config.metrics import lower_is_better
from optiserve.config.optimization import Objective
from optiserve.config.study import StudyConfig
from optiserve.records.fit import CapacityEstimate
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Arm, mean
from optiserve.report.wording import number
from optiserve.scoring.common_load import first_scored_rate
from optiserve.store.stored import StoredRun

_ERRORS = 2
"""An uncertainty is shown as so many standard errors, which cover about 95%."""


@dataclass(frozen=True)
class Estimated:
    """A capacity in requests a second, with its relative standard error."""

    rate: float
    error: float

    @property
    def bounds(self) -> tuple[float, float]:
        factor = math.exp(_ERRORS * self.error)
        return self.rate / factor, self.rate * factor

    @property
    def margin(self) -> str:
        share = _ERRORS * self.error
        return f"±{share:.1%}" if share < 0.1 else f"±{share:.0%}"

    def __str__(self) -> str:
        return f"{number(self.rate)} {self.margin}"


def source_word(config: StudyConfig) -> str:
    """Return what the figures of the loads that were sent are: `measured`, or else the engine."""
    return "measured" if config.engine.capabilities.measures else config.engine.kind


def scores_are_estimates(stored: StoredRun) -> bool:
    return stored.config.scores_capacity and any(each.estimates for each in stored.searched)


def shares_one_load(stored: StoredRun) -> bool:
    """Return whether one launch's capacity only served to set the load of all trials."""
    return not stored.config.scores_capacity and any(each.estimates for each in stored.searched)


def common_rate(stored: StoredRun, run: str) -> float | None:
    """Return the rate that all trials were scored at in a capacity run, if they share one."""
    if not shares_one_load(stored) or run not in stored.config.benchmark.capacity_runs:
        return None
    return first_scored_rate(stored.searched, run)


def own_load_suffix(config: StudyConfig, objective: Objective) -> str:
    """Return the words that follow a latency objective which each trial has at another load."""
    is_own = config.scores_capacity and lower_is_better(objective.metric)
    return " at its own capacity" if is_own else ""


def estimate_of(result: TrialResult, run: str) -> CapacityEstimate | None:
    """Return the estimate behind a launch's capacity. One that failed has no capacity."""
    return result.estimates.get(run) if run in result.capacity else None


def launch_capacity(result: TrialResult, run: str) -> Estimated | None:
    estimate = estimate_of(result, run)
    return Estimated(estimate.rate, estimate.error) if estimate else None


def arm_capacity(arm: Arm, run: str) -> Estimated | None:
    """Return the mean over an arm's launches.

    The estimator's error is common to all launches, and only their scatter averages out. The
    search's launch helps to show that scatter.
    """
    found = [each for launch in arm.launches if (each := estimate_of(launch, run))]
    if not found:
        return None
    first = estimate_of(arm.result, run) if arm.fresh else None
    logs = [math.log(each.rate) for each in (*found, first) if each]
    scatter = stdev(logs) / math.sqrt(len(found)) if len(logs) > 1 else 0.0
    error = math.hypot(fmean(each.error for each in found), scatter)
    return Estimated(fmean(each.rate for each in found), error)


def figure_at_capacity(arm: Arm, run: str, label: str) -> float | None:
    """Return the mean over an arm's launches of a figure at their estimated capacities."""
    return mean(each.figures.get(label) for r in arm.launches if (each := estimate_of(r, run)))


def load_sent(result: TrialResult, run: str) -> float | None:
    """Return the mean rate of the loads that a launch's metrics come from."""
    own = [each for each in result.repeats if each.run == run and each.kind != "warmup"]
    shown = [each for each in own if each.kind == "scored"] or own[-1:]
    return mean(level.rate for repeat in shown for level in repeat.levels)
