"""What a study has learnt so far, in the form that samplers, racing and finalists share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from optiserve.records.failure import FailureKind
from optiserve.records.trial import TrialResult
from optiserve.search.space import Point, Space

_MEASURED = (FailureKind.LOST_RACE, FailureKind.BROKE_CONSTRAINT, FailureKind.MISSED_SLO)
"""These failures come of a measurement. Any other that blames the settings is a crash."""
_ZERO_SCORE = 1e-3
"""On the logarithmic scale, a score of 0 counts as at most this share of the largest."""


@dataclass(frozen=True, eq=False)
class Observation:
    """A finished trial whose end says something about its settings."""

    number: int
    x: np.ndarray
    """Its coordinates. The baseline's may lie off the grid, or be NaN where they are unknown."""
    values: Sequence[float] = ()
    """One value for each objective. A crash leaves none."""
    scores: Sequence[float] = ()
    point: Point | None = None
    """Its point of the space. The baseline has none."""
    violation: float | None = None
    """The worst relative excess over a limit, if there are limits. It is feasible at 0 or below."""
    complete: bool = True
    crashed: bool = False
    """Whether it could not serve at all, as opposed to serving too slowly."""
    launched: bool = True
    neighbours: int = 0
    error: float = 0.0
    """The relative error of a score that is estimated."""

    @property
    def feasible(self) -> bool:
        return bool(self.values) and (self.violation is None or self.violation <= 0)

    @classmethod
    def of(cls, result: TrialResult, x: np.ndarray, point: Point | None) -> "Observation | None":
        """Return what a result teaches, or None if its end says nothing of its settings."""
        kind = result.failure.kind if result.failure else None
        if kind is not None and not kind.blames_configuration:
            return None
        crashed = kind is not None and kind not in _MEASURED
        values = [] if crashed else result.values
        if kind is FailureKind.LOST_RACE and not values and result.scores:
            values = [fmean(result.scores)]
        violation = max(result.violations.values(), default=None)
        if kind in (FailureKind.BROKE_CONSTRAINT, FailureKind.MISSED_SLO):
            violation = violation if violation is not None and violation > 0 else 1.0
        return cls(
            result.number,
            x,
            values if np.isfinite(values).all() else [],
            result.scores if values else [],
            point,
            None if crashed else violation,
            complete=kind is None,
            crashed=crashed,
            launched=result.launched or kind is not FailureKind.CANNOT_FIT,
            neighbours=result.neighbours,
            error=result.score_error,
        )


@dataclass
class History:
    """The trials of one search so far. `observations` only grows, in the order of their ends."""

    maximize: Sequence[bool]
    """The direction of each objective."""
    observations: list[Observation] = field(default_factory=list)
    running: dict[int, Point] = field(default_factory=dict)
    asked: set[Point] = field(default_factory=set)
    """Points that were given a trial number."""
    taken: set[Point] = field(default_factory=set)
    """Points never to propose again: launched, refused, or the same server as another."""
    origin: np.ndarray | None = None
    """The baseline's coordinates, whether or not it is measured."""

    @property
    def scored(self) -> list[Observation]:
        return [seen for seen in self.observations if seen.values]

    def with_scores(self, number: int, space: Space, scores: Sequence[float]) -> "History":
        """Return the history as it would stand if this running trial ended now."""
        running = dict(self.running)
        point = running.pop(number)
        seen = Observation(number, space.coordinates([point])[0], [fmean(scores)], scores, point)
        return replace(self, observations=[*self.observations, seen], running=running)

    def utilities(self, observations: Sequence[Observation]) -> np.ndarray:
        """Return a row for each observation, with a column for each objective."""
        values = np.array([seen.values for seen in observations], dtype=float)
        values = values.reshape(len(observations), len(self.maximize))
        columns = [utility(values[:, i], up) for i, up in enumerate(self.maximize)]
        return np.stack(columns, axis=1)


def utility(values: np.ndarray, maximize: bool) -> np.ndarray:
    """Return scores on a scale where more is better and a step of 0.01 is about 1%.

    That is their logarithm, as noise and gains are both relative; scores that can be negative
    are only divided by the largest. Compare only utilities that came from one call.
    """
    largest = float(np.abs(values).max(initial=0.0)) or 1.0
    if (values < 0).any():
        scaled: np.ndarray = values / largest
    else:
        least = float(values[values > 0].min(initial=largest))
        scaled = np.log(np.where(values > 0, values, min(least, largest * _ZERO_SCORE)))
    return scaled if maximize else -scaled
