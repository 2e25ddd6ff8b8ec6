"""Guesses at the scores, from before this study measured anything."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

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


class Forecast(Protocol):
    """A model of the score itself, which is fitted to this study's first measured trial."""

    @property
    def is_ready(self) -> bool:
        """Whether there has been such a trial."""

    @property
    def trusted_flags(self) -> frozenset[str]:
        """The flags that gain nothing unless this model says that they do."""

    def score(self, candidate: Candidate) -> float:
        """Return the expected score, up to a common factor. It is 0 if it would not serve."""

    def step_tokens(self, candidate: Candidate) -> float:
        """Return the size of its usual step. The model errs alike where this is alike."""

    def cost(self, candidate: Candidate) -> float:
        """Return the GPU time of its launch, up to a common factor."""


Prior = EarlierRun | Guess
