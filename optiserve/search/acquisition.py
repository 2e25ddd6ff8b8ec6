"""The `auto` sampler's ranking of points: expected improvement, times the chance of working."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from optiserve.search.gaussian_process import GaussianProcess, Inputs
from optiserve.search.history import History, Observation
from optiserve.search.prior_scores import PriorScores
from optiserve.search.priors import Prior
from optiserve.search.space import Point, Space
from optiserve.search.surrogate import FeasibilityModel, ScoreModel, score_variances

_WHOLE_SPACE = 768
"""A space up to this size is scored point by point."""
_RANDOM_POINTS, _LEADERS, _NEAR_EACH, _LOCAL_STEPS = 160, 3, 48, 2
"""A larger one is scored at random points, near the best trials, then near the best point found."""
_MOST_UNSCORED = 64
"""The search keeps away from this many of the latest trials that are running or have no score."""
_FAR_ENOUGH, _CHOICE_DISTANCE, _TIE_BREAK = 0.1, 0.25, 0.1
"""The initial design seeks this mean squared distance from other trials, counts two choices as so
far apart, and varies each merit by this share at random."""
_SAFE_ENOUGH = 0.7
"""A chance of working above this costs a point nothing."""
_LEAST_MARGIN, _MARGIN_SLOPE = 0.4, 2
"""The margin of a trial right at a limit, and how fast it nears 1 with the relative distance."""
_AUGMENTATION = 0.05
"""The weight of the sum of the objectives in ParEGO's augmented Chebyshev function."""


class Acquisition:
    """The models of one space, refitted for each ranking.

    They use one BLAS thread. On matrices this small, more only take cores from the servers.
    """

    def __init__(self, space: Space, priors: Sequence[Prior] = ()) -> None:
        self._space = space
        with _thread_pools().limit(limits=1, user_api="blas"):
            self._priors = PriorScores(space, priors)
        self.processes = [GaussianProcess(space.ordered) for _ in range(3)]
        """The Gaussian processes of the scores, the crashes and the broken limits."""
        self.gains: list[float] = []
        """The expected improvement of each proposal so far."""

    def propose(self, history: History, rng: np.random.Generator) -> list[Point]:
        """Return untried points, best first, and add the first one's gain to `gains`."""
        points, gain = self.rank(history, rng)
        self.gains.append(gain)
        return points

    def rank(self, history: History, rng: np.random.Generator) -> tuple[list[Point], float]:
        """Return untried points, best first, and the first one's gain, or infinity if unknown."""
        with _thread_pools().limit(limits=1, user_api="blas"):
            return self._rank(history, rng)

    def _rank(self, history: History, rng: np.random.Generator) -> tuple[list[Point], float]:
        scored = history.scored
        utilities = _scalarised(history.utilities(scored), rng)
        pool = self._pool(history, [scored[i] for i in np.argsort(-utilities)], rng)
        if not pool:
            return [], 0.0
        risks = self._feasibility_models(history, rng)
        feasible = np.array([seen.feasible for seen in scored], dtype=bool)
        if not feasible.any():
            inputs = self._inputs(pool)
            merit = self._initial_design(history, inputs, rng) * chance_of_working(risks, inputs)
            return [pool[i] for i in np.argsort(-merit)], math.inf

        model = self._score_model(history, utilities, rng)
        best = model.fitted[:, feasible].max(axis=1)

        def merits(points: list[Point]) -> np.ndarray:
            inputs = self._inputs(points)
            return np.asarray(
                model.expected_improvement(inputs, best) * chance_of_working(risks, inputs)
            )

        merit = merits(pool)
        listed = self._space.size <= _WHOLE_SPACE or self._space.rows
        for _ in range(0 if listed else _LOCAL_STEPS):
            near = self._space.around(pool[int(np.argmax(merit))], rng, _NEAR_EACH)
            near = [point for point in near if point not in history.taken]
            pool, merit = pool + near, np.append(merit, merits(near) if near else [])
        return [pool[i] for i in np.argsort(-merit)], float(merit.max())

    def _pool(
        self, history: History, ranked: list[Observation], rng: np.random.Generator
    ) -> list[Point]:
        """Return the points to score: all of a small space, or else a sample of it."""
        space = self._space
        if space.size <= _WHOLE_SPACE:
            points = space.draw(rng, space.size) if space.rows else list(space.grid())
        else:
            points = space.draw(rng, _WHOLE_SPACE if space.rows else _RANDOM_POINTS)
            for leader in [seen for seen in ranked if seen.feasible][:_LEADERS]:
                points += space.around(leader.point or space.nearest(leader.x), rng, _NEAR_EACH)
        return [point for point in dict.fromkeys(points) if point not in history.taken]

    def _initial_design(
        self, history: History, inputs: Inputs, rng: np.random.Generator
    ) -> np.ndarray:
        """Return merits for when no score is known: far from all trials, and where priors point."""
        running = self._space.coordinates(list(history.running.values()))
        tried = np.nan_to_num([*(seen.x for seen in history.observations), *running], nan=0.5)
        merit = np.exp(inputs.priors.sum(axis=1)) * (1 + _TIE_BREAK * rng.random(len(inputs.x)))
        if len(tried):
            gaps = inputs.x[:, None, :] - tried[None, -_MOST_UNSCORED:, :]
            apart = np.where(self._space.ordered, gaps**2, _CHOICE_DISTANCE * (gaps != 0))
            merit *= np.minimum(apart.mean(axis=2).min(axis=1), _FAR_ENOUGH)
        return np.asarray(merit)

    def _score_model(
        self, history: History, utilities: np.ndarray, rng: np.random.Generator
    ) -> ScoreModel:
        space, scored = self._space, history.scored
        inputs = self._priors.cached([s.point for s in scored], np.array([s.x for s in scored]))
        ended = [s.point for s in history.observations if s.launched and s.point and not s.values]
        points = [*ended, *history.running.values()][-_MOST_UNSCORED:]
        unscored = self._priors.cached(points, space.coordinates(points))
        variances, process = score_variances(scored), self.processes[0]
        return ScoreModel(process, inputs, utilities, variances, unscored, rng, space.fineness)

    def _feasibility_models(
        self, history: History, rng: np.random.Generator
    ) -> list[FeasibilityModel]:
        """Return a model of the crashes and one of the broken limits, where there were any."""
        launched = [seen for seen in history.observations if seen.launched]
        crashes = [(seen.x, -1.0 if seen.crashed else 1.0) for seen in launched]
        limits = [(s.x, _margin(s.violation)) for s in launched if s.violation is not None]
        return [
            FeasibilityModel(process, np.array([x for x, _ in labels]), [m for _, m in labels], rng)
            for process, labels in zip(self.processes[1:], (crashes, limits), strict=True)
            if any(margin < 0 for _, margin in labels)
        ]

    def _inputs(self, points: Sequence[Point]) -> Inputs:
        look_up = self._priors.cached if self._space.size <= _WHOLE_SPACE else self._priors.at
        return look_up(points, self._space.coordinates(points))


def _scalarised(utilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one utility a trial. Several objectives are weighted at random, as in ParEGO."""
    if utilities.shape[1] == 1 or not len(utilities):
        return utilities[:, 0]
    spans = np.maximum(np.ptp(utilities, axis=0), 1e-9)
    shortfall = (utilities - utilities.max(axis=0)) / spans * rng.dirichlet(np.ones(len(spans)))
    combined = shortfall.min(axis=1) + _AUGMENTATION * shortfall.sum(axis=1)
    return np.asarray(combined * spans.mean())


def _margin(violation: float) -> float:
    """Return a margin from -1 to 1. The side counts most, and the distance shows the way back."""
    size = _LEAST_MARGIN + (1 - _LEAST_MARGIN) * math.tanh(_MARGIN_SLOPE * abs(violation))
    return size if violation <= 0 else -size


def chance_of_working(models: list[FeasibilityModel], inputs: Inputs) -> np.ndarray:
    """Return the factor by which the risk of failing scales each point's merit.

    It falls steeply in a crash region, which the score model cannot see into. It is flat where
    the odds are good, or the search would only creep outward from what has worked.
    """
    chance = np.ones(len(inputs.x))
    for model in models:
        chance *= np.minimum(model.chance(inputs.x) / _SAFE_ENOUGH, 1.0) ** 2
    return chance


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
