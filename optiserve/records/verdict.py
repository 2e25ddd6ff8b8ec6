"""The study's answer."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from optiserve.records.notices import Describe, Notice

Outcome: TypeAlias = Literal["better", "keep_baseline", "inconclusive", "no_result"]


@dataclass(frozen=True)
class _Answer:
    outcome: Outcome
    winner: int | None
    """The trial to deploy: the baseline's number with `keep_baseline`, None with `no_result`."""
    summary: str
    """The verdict in a sentence."""
    gain: float | None = None
    """The best finalist's gain over the baseline, where 0.1 is 10% better."""
    gain_interval: tuple[float, float] | None = None
    """The gain's 95% interval, corrected for the number of finalists."""


@dataclass(frozen=True)
class WordedVerdict(_Answer):
    """A verdict as `result.json`, the dashboard and `Run.verdict` give it."""

    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verdict(_Answer):
    """A verdict as scoring decides it and the run stores it."""

    notices: list[Notice] = field(default_factory=list)

    def worded(self, describe: Describe) -> WordedVerdict:
        answer = self.outcome, self.winner, self.summary, self.gain, self.gain_interval
        return WordedVerdict(*answer, [describe(notice) for notice in self.notices])
