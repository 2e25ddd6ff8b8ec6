"""The `auto` sampler where a fitted simulator scores the space, and trials teach what it misses."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from optiserve.records.notices import Notice, StopReason
from optiserve.search.acquisition import Acquisition, chance_of_working
from optiserve.search.axis import INACTIVE
from optiserve.search.gaussian_process import Inputs
from optiserve.search.history import History, Observation
from optiserve.search.prior_scores import PriorScores
from optiserve.search.priors import EarlierRun, Forecast, Prior
from optiserve.search.residuals import Residuals
from optiserve.search.samplers.default import DefaultSampler
from optiserve.search.shortlist import Shortlist
from optiserve.search.space import Point, Space

_LAUNCH_NOISE = 0.015
"""The relative scatter of a capacity between launches, beside the error of its estimate."""
_UNLIKELY = 0.05
"""The search ends when no candidate has this chance of gaining `optimization.least_gain`."""
_EARLIER_RUN = 0.015
"""The utility that is expected for each standard deviation of an earlier run's scores."""


class GuidedAcquisition(Acquisition):
    """Ranks the forecast's shortlist by expected improvement. Until it is ready, any point."""

    def __init__(self, space: Space, priors: Sequence[Prior], forecast: Forecast) -> None:
        super().__init__(space, priors)
        self._forecast = forecast
        self._earlier = PriorScores(space, [p for p in priors if isinstance(p, EarlierRun)])

    def best_chance(self, history: History, gain: float) -> float:
        """Return the highest chance that any untried point has of gaining so much."""
        outlook = self._outlook(history)
        if outlook is None:
            return 1.0
        _, lead, deviation, working = outlook
        return float((ndtr((lead - gain) / deviation) * working).max(initial=0.0))

    def _rank(self, history: History, rng: np.random.Generator) -> tuple[list[Point], float]:
        if (outlook := self._outlook(history)) is None:
            return super()._rank(history, rng)
        points, lead, deviation, working = outlook
        if not points:
            return super()._rank(history, rng)
        z = lead / deviation
        merit = deviation * (z * ndtr(z) + np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)) * working
        cost = np.array([self._forecast.cost(self._space.candidate(each)) for each in points])
        return [points[row] for row in np.lexsort((-lead, -merit / cost))], float(merit.max())

    def _outlook(
        self, history: History
    ) -> tuple[list[Point], np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the untried points, and for each its expected lead over the best trial, the
        deviation of that and its chance of working. Return None if the forecast cannot help."""
        if not self._forecast.is_ready:
            return None
        space, rng = self._space, np.random.default_rng(0)
        unset = (INACTIVE,) * len(space.axes)
        may_unset = any(seen.point is None and not seen.crashed for seen in history.observations)
        shortlist = Shortlist(space, self._forecast, may_unset=may_unset)

        def where(seen: Observation) -> Point:
            return seen.point or unset

        tried = [seen for seen in history.observations if seen.launched and not seen.crashed]
        scored = [s for s in tried if s.feasible and np.isfinite(shortlist.utility(where(s)))]
        utilities = history.utilities(scored)[:, 0]
        leaders = [scored[int(np.argmax(utilities))]] if scored else []
        listed = shortlist.points(map(where, [*tried[:1], *leaders]), rng)
        if not listed:
            return None
        taken = history.taken | ({unset} if may_unset else set())
        points = [point for point in listed if point not in taken]
        both = [*points, *map(where, scored)]
        x = space.coordinates(both)
        features = shortlist.features(both)
        expected = features[:, 0] + _EARLIER_RUN * self._earlier.at(both, x).priors.sum(axis=1)
        working = chance_of_working(
            self._feasibility_models(history, rng), Inputs.without_priors(x)
        )
        worth, new = expected - [shortlist.price(point) for point in both], len(points)
        if not scored:
            return points, worth - worth.max(initial=-np.inf) + 1, np.ones(new), working

        noise = np.array([_LAUNCH_NOISE**2 + seen.error**2 for seen in scored])
        running = [p for p in history.running.values() if np.isfinite(shortlist.utility(p))]
        ordered, pending = space.ordered[~shortlist.trusted], shortlist.features(running)
        missed = utilities - expected[new:]
        residuals = Residuals(ordered, features[new:], missed, noise, pending)
        worth += residuals.mean(features)
        best = new + int(np.argmax(worth[new:]))
        deviation = residuals.deviation(features[:new], features[best])
        return points, worth[:new] - worth[best], deviation, working[:new]


class GuidedSampler(DefaultSampler):
    """With `least_gain`, it ends the search once no candidate is likely to gain that much."""

    def __init__(
        self, space: Space, priors: Sequence[Prior], forecast: Forecast, least_gain: float | None
    ) -> None:
        super().__init__(space, (), [True])
        self._acquisition = self._guided = GuidedAcquisition(space, priors, forecast)
        self._least_gain = least_gain

    def expected_rise(self, history: History, trials: float, rng: np.random.Generator) -> float:
        return 0.0

    def reason_to_stop(self, history: History, trials: int | None) -> Notice | None:
        if self._least_gain is None or not history.asked:
            return None
        if self._guided.best_chance(history, self._least_gain) >= _UNLIKELY:
            return None
        return StopReason.NOTHING_TO_GAIN(gain=self._least_gain)
