"""The one-factor-at-a-time sweep, which gives each setting's curve while the others stay put."""

from collections.abc import Iterator

import numpy as np

from optiserve.records.notices import StopReason
from optiserve.search.axis import INACTIVE
from optiserve.search.history import History
from optiserve.search.samplers.sampler import Sampler
from optiserve.search.space import Point, Space

SWEEP_ORDER = ("gpu-memory-utilization", "max-num-seqs", "max-num-batched-tokens")
"""Memory sets the cache, the cache bounds the batch, and the token budget comes out of both."""
_MOST_VALUES = 32
"""A longer range is thinned evenly to this many values."""


class OneAtATimeSampler(Sampler):
    """A sampler that sweeps each setting in turn, from the baseline, and keeps its best value.

    A sweep holds the other settings where its first trial had them, so every curve is clean even
    if a parallel worker starts it before the last one has ended.
    """

    exhaustive = True
    when_exhausted = StopReason.SWEEP_DONE

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        rank = {name: i for i, name in enumerate(SWEEP_ORDER)}
        self._columns = sorted(
            range(len(space.axes)), key=lambda i: rank.get(space.axes[i].name, len(rank))
        )

    def most_trials(self, possible: int) -> int:
        return min(possible, sum(len(self._indices(column)) for column in self._columns))

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        if not self._columns:
            return
        start = anchor = self._start(history)
        asked = history.asked
        scored = [seen for seen in history.scored if seen.complete]
        utilities = history.utilities(scored)[:, 0]
        scores = {seen.point or start: u for seen, u in zip(scored, utilities, strict=True)}
        curve, swept = [anchor], {anchor}
        for column in self._columns:
            ranked = sorted(curve, key=lambda point: (-scores.get(point, -np.inf), point != anchor))
            begun = (p for p in ranked if asked & (set(self._curve(p, column)) - swept))
            anchor = next(begun, ranked[0])
            curve = self._curve(anchor, column)
            swept.update(curve)
            yield from curve

    def _start(self, history: History) -> Point:
        """Return the point nearest to the baseline, mid-range where its value is unknown."""
        space = self._space
        origin = np.full(len(space.axes), np.nan) if history.origin is None else history.origin
        indices = []
        for column, axis in enumerate(space.axes):
            options = np.array(self._indices(column))
            place = origin[column] if not np.isnan(origin[column]) else 0.5 * axis.ordered
            gaps = np.abs(axis.coordinates(options) - place)
            indices.append(int(options[np.argmin(gaps if axis.ordered else gaps > 0)]))
        point = space.conditioned(indices)
        return space.around(point, np.random.default_rng(0), 1)[0] if space.rows else point

    def _curve(self, anchor: Point, column: int) -> list[Point]:
        before, after = anchor[:column], anchor[column + 1 :]
        if self._space.rows is not None:
            return [p for p in self._space.rows if (p[:column], p[column + 1 :]) == (before, after)]
        if anchor[column] == INACTIVE:
            anchor = self._space.switch_on(anchor, column)
            before, after = anchor[:column], anchor[column + 1 :]
        return [self._space.conditioned((*before, i, *after)) for i in self._indices(column)]

    def _indices(self, column: int) -> list[int]:
        axis = self._space.axes[column]
        if axis.size <= _MOST_VALUES or not axis.ordered or self._space.rows is not None:
            return list(range(axis.size))
        return sorted(set(axis.indices_at(np.linspace(0, 1, _MOST_VALUES)).tolist()))
