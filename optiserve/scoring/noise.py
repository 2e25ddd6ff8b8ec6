"""How far a trial's score can be trusted, judged from the scatter of repeats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

_FIRST_GUESS = 0.015
_FIRST_GUESS_WEIGHT = 1.0
_LAUNCH_SHARE = 0.25
"""No candidate is launched twice, so a launch's variance is taken as this share of a repeat's."""


@dataclass(frozen=True)
class Noise:
    repeat_variance: float
    """Of one repeat's score, relative to the score."""

    @classmethod
    def pooled(cls, trials: Iterable[Sequence[float]]) -> "Noise":
        """Pool the repeats of many trials, starting from a guess that they soon outweigh."""
        squares, freedom = _FIRST_GUESS_WEIGHT * _FIRST_GUESS**2, _FIRST_GUESS_WEIGHT
        for scores in trials:
            squares += _relative_squares(tuple(scores))
            freedom += max(len(scores) - 1, 0)
        return cls(squares / freedom)

    def variance(self, scores: Sequence[float]) -> float:
        """Of the mean of these repeats. A trial that scatters more than most is trusted less."""
        count = max(len(scores), 1)
        own = (4 * self.repeat_variance + _relative_squares(tuple(scores))) / (3 + count)
        return max(own, self.repeat_variance) * (1 / count + _LAUNCH_SHARE)


@lru_cache(maxsize=4096)
def _relative_squares(scores: tuple[float, ...]) -> float:
    if len(scores) < 2:
        return 0.0
    mean = math.fsum(scores) / len(scores)
    size = math.fsum(map(abs, scores)) / len(scores)
    return math.fsum((score - mean) ** 2 for score in scores) / size**2 if size else 0.0
