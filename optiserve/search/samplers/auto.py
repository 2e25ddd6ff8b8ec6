"""The `auto` sampler: Bayesian optimisation for a few dozen expensive, noisy launches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial
from threadpoolctl import ThreadpoolController

from optiserve.records.notices import (
    Notice,
    StopReason,
)
from optiserve.scoring.noise import Noise
from optiserve.search.gaussian_process import GaussianProcess
from optiserve.search.hints import Hints
from optiserve.search.history import History, Observation
from optiserve.search.parameters import Parameter, history_of, params_of
from optiserve.search.priors import Prior
from optiserve.search.space import Point, Space
from optiserve.search.surrogate import Boundary, Places, ScoreModel

_WHOLE_SPACE = 768
"""A space up to this size is scored point by point."""
_RANDOM_POINTS = 160
_LEADERS = 3
_NEAR_EACH = 48
_MOST_VISITED = 64
_SAFE_ENOUGH = 0.7
_LOOK_AHEAD = 6
_ENDGAME = 18
"""With no more trials left than this, racing does not count on better ones."""
_NEGLIGIBLE_GAIN = 0.0002
_NO_PROGRESS = 0.005


class AutoSampler(optuna.samplers.BaseSampler):
    """Proposes the points with the most expected improvement, times their chance of working.

    `Search` calls `propose`, since it must be able to decline a point without spending a trial
    number. Under Optuna's own `ask` or `optimize`, the history is read from the study.
    """

    exhaustive = False

    def __init__(self, space: Space, priors: Sequence[Prior] = (), seed: int | None = None) -> None:
        self._space = space
        self._rng = np.random.default_rng(seed)
        with _one_thread():
            self._hints = Hints(space, priors)
        self._known_hints: dict[Point | None, np.ndarray] = {}
        self._scores, self._crashes, self._limits = (GaussianProcess(space.ordered) for _ in "123")
        self._gains: list[float] = []

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        with _one_thread():
            points, gain = self._ranked(history, rng)
        self._gains = [*self._gains[-2:], gain]
        return iter(points)

    def state(self) -> dict[str, Any]:
        """What one proposal hands on to the next, as JSON values."""
        processes = (self._scores, self._crashes, self._limits)
        gains = [gain if math.isfinite(gain) else None for gain in self._gains]
        return {"processes": [process.state() for process in processes], "gains": gains}

    def load_state(self, state: dict[str, Any]) -> None:
        processes = (self._scores, self._crashes, self._limits)
        for process, saved in zip(processes, state["processes"], strict=True):
            process.load_state(saved)
        self._gains = [math.inf if gain is None else gain for gain in state["gains"]]

    def expected_rise(self, history: History, trials: float, rng: np.random.Generator) -> float:
        """The utility that so many more trials should add: a few times what the next one will."""
        if trials <= _ENDGAME:
            return 0.0
        with _one_thread():
            gain = self._ranked(history, rng)[1]
        return min(_LOOK_AHEAD, (trials - _ENDGAME) / 4) * gain if math.isfinite(gain) else 0.0

    def reason_to_stop(self, history: History, trials: int | None) -> Notice | None:
        """Why more trials are unlikely to pay: none has lately, and the model expects none to."""
        feasible = [seen for seen in history.observations if seen.feasible]
        patience = max(10, 2 * len(self._space.axes), (trials or 0) // 3)
        recent = self._gains[-3:]
        if len(history.maximize) > 1 or len(recent) < 3 or not feasible:
            return None
        utilities = history.utilities(feasible)[:, 0]
        since = len(feasible) - 1 - int(np.argmax(utilities >= utilities.max() - _NO_PROGRESS))
        if since < patience or max(recent) >= _NEGLIGIBLE_GAIN:
            return None
        return StopReason.CONVERGED(trials=since, gained=_NO_PROGRESS, expected=_NEGLIGIBLE_GAIN)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {axis.name: Parameter(axis).distribution for axis in self._space.axes}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        point = next(self.propose(history_of(study, self._space), self._rng), None)
        if point is None:
            raise optuna.TrialPruned("every candidate in the space was tried")
        return params_of([Parameter(axis) for axis in self._space.axes], point)

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """A parameter outside the space is drawn at random."""
        sampler = optuna.samplers.RandomSampler(int(self._rng.integers(2**31)))
        return sampler.sample_independent(study, trial, param_name, param_distribution)

    def _ranked(self, history: History, rng: np.random.Generator) -> tuple[list[Point], float]:
        """Untried points, best first, and the first one's expected gain (infinite if unknown)."""
        scored = history.scored
        utilities = _scalarised(history.utilities(scored), rng)
        pool = self._pool(history, [scored[i] for i in np.argsort(-utilities)], rng)
        if not pool:
            return [], 0.0
        boundaries = self._boundaries(history, rng)
        feasible = np.array([seen.feasible for seen in scored], dtype=bool)
        if not feasible.any():
            places = self._places(pool)
            merit = self._first_design(history, places, rng) * _chance(boundaries, places)
            return [pool[i] for i in np.argsort(-merit)], math.inf

        running = list(history.running.values())
        unscored = [s.point for s in history.observations if s.launched and not s.values]
        visited = [point for point in (*unscored, *running) if point is not None]
        model = self._model(history, utilities, visited[-_MOST_VISITED:], rng)
        best = model.fitted[:, feasible].max(axis=1)

        def merits(points: list[Point]) -> np.ndarray:
            places = self._places(points)
            merit: np.ndarray = model.expected_gain(places, best) * _chance(boundaries, places)
            return merit

        merit = merits(pool)
        for _ in range(0 if self._space.size <= _WHOLE_SPACE or self._space.rows else 2):
            near = self._space.around(pool[int(np.argmax(merit))], rng, _NEAR_EACH)
            near = [point for point in near if point not in history.taken]
            pool, merit = pool + near, np.append(merit, merits(near) if near else [])
        return [pool[i] for i in np.argsort(-merit)], float(merit.max())

    def _pool(
        self, history: History, ranked: list[Observation], rng: np.random.Generator
    ) -> list[Point]:
        """The whole of a small space; else random points, and those near the leaders."""
        space = self._space
        if space.size <= _WHOLE_SPACE:
            points = space.draw(rng, space.size) if space.rows else list(space.grid())
        else:
            points = space.draw(rng, _WHOLE_SPACE if space.rows else _RANDOM_POINTS)
            for leader in [seen for seen in ranked if seen.feasible][:_LEADERS]:
                points += space.around(leader.point or space.nearest(leader.x), rng, _NEAR_EACH)
        return [point for point in dict.fromkeys(points) if point not in history.taken]

    def _first_design(
        self, history: History, places: Places, rng: np.random.Generator
    ) -> np.ndarray:
        """Before there is a score to beat: away from what was tried, and where priors point."""
        running = self._space.coordinates(list(history.running.values()))
        tried = np.nan_to_num([*(seen.x for seen in history.observations), *running], nan=0.5)
        merit = np.exp(places.hints.sum(axis=1)) * (1 + 0.1 * rng.random(len(places.x)))
        if len(tried):
            gaps = places.x[:, None, :] - tried[None, -_MOST_VISITED:, :]
            apart = np.where(self._space.ordered, gaps**2, 0.25 * (gaps != 0)).mean(axis=2)
            merit *= np.minimum(apart.min(axis=1), 0.1)
        return np.asarray(merit)

    def _model(
        self,
        history: History,
        utilities: np.ndarray,
        visited: Sequence[Point],
        rng: np.random.Generator,
    ) -> ScoreModel:
        scored = history.scored
        noise = Noise.pooled(seen.scores for seen in scored)
        variances = np.array([noise.variance(seen.scores) for seen in scored])
        places = self._remembered([seen.point for seen in scored], np.array([s.x for s in scored]))
        there = self._remembered(visited, self._space.coordinates(visited))
        return ScoreModel(
            self._scores, places, utilities, variances, there, rng, breadths=self._space.breadths
        )

    def _boundaries(self, history: History, rng: np.random.Generator) -> list[Boundary]:
        """Crashes and broken limits have causes of their own, so each has its own boundary."""
        launched = [seen for seen in history.observations if seen.launched]
        crashes = [(seen.x, -1.0 if seen.crashed else 1.0) for seen in launched]
        limits = [(s.x, _margin(s.violation)) for s in launched if s.violation is not None]
        return [
            Boundary(process, np.array([x for x, _ in labels]), [m for _, m in labels], rng)
            for process, labels in ((self._crashes, crashes), (self._limits, limits))
            if any(margin < 0 for _, margin in labels)
        ]

    def _places(self, points: Sequence[Point]) -> Places:
        x = self._space.coordinates(points)
        if self._space.size <= _WHOLE_SPACE:
            return self._remembered(points, x)
        return Places(x, self._hints.at(points, x))

    def _remembered(self, points: Sequence[Point | None], x: np.ndarray) -> Places:
        """For the points that every `propose` meets again."""
        if not self._hints or not points:
            return Places(x, np.zeros((len(points), len(self._hints))))
        rows = [row for row, point in enumerate(points) if point not in self._known_hints]
        new = [points[row] for row in rows]
        self._known_hints.update(zip(new, self._hints.at(new, x[rows]), strict=True))
        return Places(x, np.array([self._known_hints[point] for point in points]))


def _scalarised(utilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With several objectives, each proposal aims at a random part of the front (ParEGO)."""
    if utilities.shape[1] == 1 or not len(utilities):
        return utilities[:, 0]
    spans = np.maximum(np.ptp(utilities, axis=0), 1e-9)
    shortfall = (utilities - utilities.max(axis=0)) / spans * rng.dirichlet(np.ones(len(spans)))
    return np.asarray((shortfall.min(axis=1) + 0.05 * shortfall.sum(axis=1)) * spans.mean())


def _margin(violation: float) -> float:
    """Which side of the limit counts most; how far from it shows the way back."""
    return (0.4 + 0.6 * math.tanh(2 * abs(violation))) * (1 if violation <= 0 else -1)


def _chance(boundaries: list[Boundary], places: Places) -> np.ndarray:
    """Steep in a crash region, which the score model cannot see into and stays hopeful about.

    Flat where the odds are good, or the search would only creep outward from what has worked.
    """
    chance = np.ones(len(places.x))
    for boundary in boundaries:
        chance *= np.minimum(boundary.chance(places.x) / _SAFE_ENOUGH, 1.0) ** 2
    return chance


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_thread() -> AbstractContextManager[object]:
    """On matrices this small, more BLAS threads only take cores from the servers under test."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit
