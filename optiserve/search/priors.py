"""Guesses at the scores, from before this study measured anything."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from optiserve.records.candidate import Candidate, Settings
from optiserve.records.trial import TrialResult


@dataclass(frozen=True)
class EarlierRun:
    """The trials of another study. Its space need only overlap this one's."""

    results: Sequence[TrialResult]
    maximize: bool = True
    """The direction of its first objective."""
    baseline: Settings = field(default_factory=dict)
    """The flags that its trials had wherever they did not tune them."""


@dataclass(frozen=True)
class Guess:
    """A cheap model of the score. Only its ranking matters; NaN means that it cannot say."""

    score: Callable[[Candidate], float]
    """A function whose value is higher for a better candidate."""


Prior = EarlierRun | Guess
