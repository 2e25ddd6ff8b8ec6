"""A trial's score and outcome as the terminal shows them."""

from optiserve.config.study import StudyConfig
from optiserve.records.trial import TrialResult
from optiserve.report.wording import number
from optiserve.scoring.figures import unit


def score(config: StudyConfig, result: TrialResult) -> str:
    """Return each objective with its value and unit."""
    return ", ".join(
        f"{objective.label} {number(value)} {unit(objective)}".rstrip()
        for objective, value in zip(config.objectives, result.values, strict=False)
    )


def outcome(config: StudyConfig, result: TrialResult) -> str:
    """Return why a trial failed, or else its score."""
    return f"{result.state}, {result.failure}" if result.failure else score(config, result)
