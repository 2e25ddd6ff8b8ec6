"""The noise model: how much scores scatter, and so how far one can be trusted.

Noise is relative to the score and alike for all candidates, so it is pooled over them. The verdict
and the report measure it between launches. The search launches no candidate twice, and has only
the repeats.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

_FIRST_GUESS = 0.015
"""A repeat's relative deviation before any is seen. It weighs as much as one degree of freedom."""
_LAUNCH_SHARE = 0.25
"""What a launch adds to the variance, as a share of a repeat's."""
_POOL_WEIGHT = 4
"""In judging one trial's own scatter, the pooled variance weighs as much as so many repeats."""
_TINY = 1e-12


@dataclass(frozen=True)
class LogVariance:
    """The variance of a score's logarithm, and the degrees of freedom that it rests on."""

    variance: float
    degrees: int

    @classmethod
    def pooled(cls, samples: Iterable[Sequence[float]]) -> "LogVariance":
        """Pool the scatter within several samples, each of them the scores of one candidate."""
        logs = [[log_score(score) for score in sample] for sample in samples if len(sample)]
        degrees = sum(len(sample) - 1 for sample in logs)
        squares = sum((log - fmean(sample)) ** 2 for sample in logs for log in sample)
        return cls(squares / degrees if degrees else 0.0, degrees)


@dataclass(frozen=True)
class Noise:
    """The scatter of repeats, by which the sampler and racing weigh a trial."""

    repeat_variance: float
    """The variance of one repeat's score, relative to the score."""

    @classmethod
    def pooled(cls, trials: Iterable[Sequence[float]]) -> "Noise":
        """Pool the repeats of many trials, starting from a guess that they soon outweigh."""
        squares, degrees = _FIRST_GUESS**2, 1
        for scores in trials:
            squares += _relative_squares(tuple(scores))
            degrees += max(len(scores) - 1, 0)
        return cls(squares / degrees)

    def variance(self, scores: Sequence[float]) -> float:
        """Return the variance of these repeats' mean. It is larger if they scatter unusually."""
        count = max(len(scores), 1)
        squares = _POOL_WEIGHT * self.repeat_variance + _relative_squares(tuple(scores))
        own = squares / (_POOL_WEIGHT + count - 1)
        return max(own, self.repeat_variance) * (1 / count + _LAUNCH_SHARE)


def log_score(score: float) -> float:
    """Return a score's logarithm, taking a score of 0 as a tiny one."""
    return math.log(max(score, _TINY))


@lru_cache(maxsize=4096)
def _relative_squares(scores: tuple[float, ...]) -> float:
    """Unlike logarithms, these also serve for an objective that can be negative."""
    if len(scores) < 2:
        return 0.0
    mean = math.fsum(scores) / len(scores)
    size = math.fsum(map(abs, scores)) / len(scores)
    return math.fsum((score - mean) ** 2 for score in scores) / size**2 if size else 0.0
