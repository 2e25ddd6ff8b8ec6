"""What a study is expected to cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Price:
    """An estimate of a whole study, from the baseline to the last rerun."""

    gpu_minutes: float
    launches: int
    assumed: str | None = None
    """What stands in for a model or a card that is not known here."""
