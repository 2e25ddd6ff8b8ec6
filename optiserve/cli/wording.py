"""A trial's score and outcome as the terminal shows them."""

from optiserve.config.study import StudyConfig
from optiserve.records.trial import TrialResult
from optiserve.report.wording import number
from optiserve.scoring.figures import score_unit


def score(config: StudyConfig, result: TrialResult) -> str:
    """Return each objective with its value and unit."""
    runs = len(config.benchmark.runs)
    return ", ".join(
        f"{objective.label} {number(value)} {score_unit(objective, runs)}".rstrip()
        for objective, value in zip(config.objectives, result.values, strict=False)
    )


def outcome(config: StudyConfig, result: TrialResult) -> str:
    """Return why a trial failed, or else its score, with each run's goodput if it has several."""
    if result.failure:
        return f"{result.state}, {result.failure}"
    runs = [f"{run} {number(metrics.goodput)} req/s" for run, metrics in result.metrics.items()]
    return score(config, result) + (f"; goodput in {', '.join(runs)}" if len(runs) > 1 else "")
