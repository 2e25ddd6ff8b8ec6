"""Figures and trials as the terminal shows them."""

from optiserve.config.study import StudyConfig
from optiserve.measure.figures import unit
from optiserve.records.trial import TrialResult


def number(value: float) -> str:
    """Three significant digits, and never an exponent for a large figure."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"


def score(config: StudyConfig, result: TrialResult) -> str:
    return ", ".join(
        f"{objective.label} {number(value)} {unit(objective)}".rstrip()
        for objective, value in zip(config.objectives, result.values, strict=False)
    )


def outcome(config: StudyConfig, result: TrialResult) -> str:
    return f"{result.state}, {result.failure}" if result.failure else score(config, result)
