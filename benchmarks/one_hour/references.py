"""The true capacity of any candidate, and the best of a space, from long sweeps.

A capacity is the highest rate at which a long load attains in every class with a stable queue.
Rates lie on one ladder of 0.5% rungs, so that candidates can share loads. Short loads say where
to look and which candidates are clearly worse, and never give a figure.
"""

import math
import random
from collections.abc import Callable
from functools import cached_property

from benchmarks.one_hour.loads import Sample
from benchmarks.one_hour.space import candidates
from benchmarks.one_hour.studies import Study
from optiserve.records.candidate import BASELINE, Candidate

PRECISION = 0.005
"""Each rung of the ladder is this much higher than the one below."""
_LOWEST, _HIGHEST = -1024, 1024
"""The rungs of about 0.006 and 165 requests a second. Below the first, a capacity is 0."""
_COARSE = 4
"""Short loads use every fourth rung."""
_CLEARLY_WORSE = 12
"""A candidate is dropped if its short load fails so many rungs (6%) under the best one's."""


class References:
    """One study's references. Each load is simulated once, and then read from the cache."""

    def __init__(self, study: Study) -> None:
        self._config = study.config()
        self._short = Sample(study, self._config, is_long=False)
        self._long = Sample(study, self._config, is_long=True)
        self._capacities: dict[str, float] = {}

    def capacity(self, candidate: Candidate) -> float:
        if candidate.key not in self._capacities:
            self._capacities[candidate.key] = self._sweep(candidate)
        return self._capacities[candidate.key]

    def shortfall(self, candidate: Candidate) -> float:
        """Return the share of the best capacity that a candidate lacks."""
        return max(0.0, 1 - self.capacity(candidate) / self.capacity(self.best))

    def gain(self, candidate: Candidate) -> float:
        return self.capacity(candidate) / self.capacity(BASELINE) - 1

    @cached_property
    def best(self) -> Candidate:
        """The best of the space. No other candidate carries a rate one rung above its own."""
        best, bar, survivors = BASELINE, self._short_rung(BASELINE), []
        # Shuffled, good candidates come early and raise the bar for the rest.
        space = candidates(self._config)
        for candidate in random.Random(0).sample(space, len(space)):
            if self._short.margin(candidate, _rate(bar - _CLEARLY_WORSE)) >= 0:
                survivors.append(candidate)
                while self._short.margin(candidate, _rate(bar + _COARSE)) >= 0:
                    best, bar = candidate, bar + _COARSE
        for candidate in sorted(survivors, key=space.index):
            above = _rate(math.floor(math.log(self.capacity(best), 1 + PRECISION)) + 1)
            is_near = self._short.margin(candidate, _rate(bar - _CLEARLY_WORSE)) >= 0
            if is_near and self._long.margin(candidate, above) >= 0:
                best = max(best, candidate, key=self.capacity)
        return max(BASELINE, best, key=self.capacity)

    def _short_rung(self, candidate: Candidate) -> int:
        def carries(rung: int) -> bool:
            return self._short.margin(candidate, _rate(rung)) >= 0

        return _bisect(carries, _LOWEST, _HIGHEST, _COARSE)

    def _sweep(self, candidate: Candidate) -> float:
        def margin(rung: int) -> float:
            return self._long.margin(candidate, _rate(rung))

        low, stride = self._short_rung(candidate), _COARSE
        high = low
        while margin(high) >= 0:
            low, high, stride = high, high + stride, 2 * stride
        while margin(low) < 0:
            if low <= _LOWEST:
                return 0.0
            low, high, stride = low - stride, low, 2 * stride
        low = _bisect(lambda rung: margin(rung) >= 0, low, high, 1)
        # Between the last rung that carries and the next, attainment is taken to be linear.
        return _rate(low + margin(low) / (margin(low) - margin(low + 1)))


def _rate(rung: float) -> float:
    return math.pow(1 + PRECISION, rung)


def _bisect(carries: Callable[[int], bool], low: int, high: int, gap: int) -> int:
    """Return the highest rung that carries, to within `gap`, given that `high` does not."""
    while high - low > gap:
        middle = (low + high) // 2
        low, high = (middle, high) if carries(middle) else (low, middle)
    return low
