"""The study's answer."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Outcome: TypeAlias = Literal["better", "keep_baseline", "inconclusive", "no_result"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    winner: int | None
    """The trial to deploy: the baseline's number with `keep_baseline`, None with `no_result`."""
    summary: str
    """The verdict in a sentence."""
    gain: float | None = None
    """Of the best finalist over the baseline: 0.1 is 10% better."""
    gain_interval: tuple[float, float] | None = None
    """At 95%, corrected for the number of finalists."""
    notes: list[str] = field(default_factory=list)
    """Drift, advice, and what was not tested."""
