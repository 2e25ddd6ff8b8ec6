"""Compares one setting's values with each other, by least squares on the log score."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from optiserve.scoring.noise import LogVariance

Floats: TypeAlias = NDArray[np.float64]

FEWEST_DEGREES = 4
"""A variance with fewer degrees of freedom can be small by luck."""
_TAIL = 0.025
"""Each tail of a 95% interval, which Bonferroni's correction divides among all comparisons."""
_LEAST_DIVISOR, _LARGEST_LOG = 0.05, 50
"""These bound one minus a trial's leverage and a log ratio, so that every figure stays finite."""


@dataclass(frozen=True)
class Contrast:
    """A setting's best value against its worst, with the interval. A size of 0.1 is 10% better."""

    best: str
    worst: str
    size: float
    low: float
    high: float
    """No two of `values` lie further apart than this."""
    values: list[str]
    """The values that the trials tell apart from changes in other settings."""
    wins: list[tuple[str, str]]
    """Each pair of values whose first is surely the better."""
    trials: int
    matched: bool
    """Whether it rests on trials that differ in nothing else."""


@dataclass(frozen=True)
class ContrastEstimator:
    """Estimates contrasts whose 95% intervals hold together over a study's tuned `settings`."""

    settings: int
    noise: LogVariance | None
    """The scatter of one launch's score, if the run shows enough of it."""

    def matched(self, groups: Sequence[Sequence[tuple[str, float]]]) -> Contrast | None:
        """Estimate from groups of (value, log score) within which no other setting varies."""
        groups = [group for group in groups if len({value for value, _ in group}) > 1]
        values = list(dict.fromkeys(value for group in groups for value, _ in group))
        if not groups:
            return None
        blocks = [_indicators([value for value, _ in group], values) for group in groups]
        logs = [np.array([log for _, log in group]) for group in groups]
        design = np.vstack([block - block.mean(axis=0) for block in blocks])
        scores = np.concatenate([log - log.mean() for log in logs])
        return self._contrast(design, scores, values, groups=len(groups))

    def fitted(self, columns: Sequence[list[str]], logs: Sequence[float]) -> Contrast | None:
        """Estimate for the first column's setting, taking the effects of all columns to add up."""
        values = [list(dict.fromkeys(column)) for column in columns]
        if len(values[0]) < 2:
            return None
        design = np.hstack([_indicators(*pair) for pair in zip(columns, values, strict=True)])
        return self._contrast(design, np.array(logs), values[0], groups=0)

    def _contrast(
        self, design: Floats, scores: Floats, values: list[str], groups: int
    ) -> Contrast | None:
        """Fit a design whose first columns stand for `values`, with `groups` means taken out."""
        inverse = np.linalg.pinv(design, rcond=1e-9)
        fit = inverse @ scores
        residuals = scores - design @ fit
        leverage = np.einsum("ij,ji->i", design, inverse)
        degrees = len(scores) - groups - round(float(leverage.sum()))
        variance = float(residuals @ residuals) / degrees if degrees > 0 else 0.0
        # Matched trials need no model, so what the launches show of noise can stand in.
        if groups and self.noise and (degrees < FEWEST_DEGREES or self.noise.variance > variance):
            variance, degrees = max(variance, self.noise.variance), degrees + self.noise.degrees
        pairs = _separable(inverse @ design, len(values))
        if degrees < FEWEST_DEGREES or not pairs:
            return None

        # An ill-fitting model errs unevenly, which the sandwich estimate (HC3) allows for.
        uneven = (residuals / np.maximum(1 - leverage, _LEAST_DIVISOR)) ** 2
        critical = float(stdtrit(degrees, 1 - _TAIL / len(pairs) / self.settings))
        found = []
        for a, b in pairs:
            weights = inverse[a] - inverse[b]
            error = math.sqrt(max(variance * weights @ weights, weights**2 @ uneven))
            best, worst = (a, b) if fit[a] >= fit[b] else (b, a)
            found.append((float(fit[best] - fit[worst]), critical * error, best, worst))
        size, margin, best, worst = max(found, key=lambda pair: (pair[0] > pair[1], pair[0]))
        high = max(pair[0] + pair[1] for pair in found)
        return Contrast(
            values[best],
            values[worst],
            size=_ratio(size),
            low=_ratio(size - margin),
            high=_ratio(high),
            values=[values[index] for index in sorted({i for pair in pairs for i in pair})],
            wins=[(values[a], values[b]) for gap, margin, a, b in found if gap > margin],
            trials=len(scores),
            matched=bool(groups),
        )


def _separable(projection: Floats, count: int) -> list[tuple[int, int]]:
    """Return the pairs of the largest set of values whose differences the design determines."""

    def determined(a: int, b: int) -> bool:
        kept = projection[a, a] - projection[a, b] - projection[b, a] + projection[b, b]
        return a == b or math.isclose(kept, 2, abs_tol=1e-6)

    sets = [[b for b in range(count) if determined(a, b)] for a in range(count)]
    largest = max(sets, key=len)
    return list(itertools.combinations(largest, 2))


def _indicators(column: list[str], values: list[str]) -> Floats:
    return np.array([[cell == value for value in values] for cell in column], dtype=float)


def _ratio(log: float) -> float:
    return math.expm1(min(log, _LARGEST_LOG))
