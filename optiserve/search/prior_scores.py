"""Priors as the model takes them: a standardised score at each point of this study's space."""

import math
from collections.abc import Sequence

import numpy as np

from optiserve.records.candidate import Candidate
from optiserve.search.gaussian_process import GaussianProcess, Inputs
from optiserve.search.history import Observation, utility
from optiserve.search.priors import EarlierRun, Guess, Prior
from optiserve.search.space import Point, Space
from optiserve.search.surrogate import ScoreModel, score_variances

_REFERENCE_POINTS = 256
"""A prior's scores are standardised over this many random points."""


class PriorScores:
    """The priors' scores, in one column for each prior that tells any two points apart.

    The model regresses this study's scores on these columns, starting from a hopeful slope. So
    each prior is weighed by how well it predicts them, and a few trials flatten a wrong one.
    """

    def __init__(self, space: Space, priors: Sequence[Prior]) -> None:
        self._cache: dict[Point | None, np.ndarray] = {}
        rng = np.random.default_rng(0)
        reference = space.draw(rng, _REFERENCE_POINTS) if priors and space.size else []
        sources = [
            _RankedGuess(space, prior, reference)
            if isinstance(prior, Guess)
            else _SmoothedRun(space, prior, reference, rng)
            for prior in (priors if reference else ())
        ]
        self._sources = [source for source in sources if source.informative]

    def at(self, points: Sequence[Point | None], x: np.ndarray) -> Inputs:
        """Return the inputs for points whose coordinates are `x`. None stands for the baseline."""
        scores = np.zeros((len(points), len(self._sources)))
        for column, source in enumerate(self._sources if points else ()):
            scores[:, column] = source.at(points, x)
        return Inputs(x, scores)

    def cached(self, points: Sequence[Point | None], x: np.ndarray) -> Inputs:
        """Return what `at` does, and keep it. This is for points that every proposal meets."""
        if not self._sources or not points:
            return self.at(points, x)
        rows = [row for row, point in enumerate(points) if point not in self._cache]
        new = [points[row] for row in rows]
        self._cache.update(zip(new, self.at(new, x[rows]).priors, strict=True))
        return Inputs(x, np.array([self._cache[point] for point in points]))


class _RankedGuess:
    """A guess as its rank among random points, scaled to a variance of 1."""

    def __init__(self, space: Space, guess: Guess, reference: list[Point]) -> None:
        self._space = space
        self._guess = guess
        scores = self._scores(reference)
        self._reference = np.sort(scores[~np.isnan(scores)])
        self.informative = len(np.unique(self._reference)) > 1

    def at(self, points: Sequence[Point | None], x: np.ndarray) -> np.ndarray:
        scores = self._scores(points)
        below = np.searchsorted(self._reference, scores, "left")
        rank = (below + np.searchsorted(self._reference, scores, "right")) / (
            2 * len(self._reference)
        )
        return np.where(np.isnan(scores), 0.0, (rank - 0.5) * math.sqrt(12))

    def _scores(self, points: Sequence[Point | None]) -> np.ndarray:
        candidates = (Candidate() if p is None else self._space.candidate(p) for p in points)
        return np.array([self._guess.score(candidate) for candidate in candidates], dtype=float)


class _SmoothedRun:
    """An earlier run, smoothed over the settings that both studies tune."""

    def __init__(
        self, space: Space, run: EarlierRun, reference: list[Point], rng: np.random.Generator
    ) -> None:
        seen = []
        for result in run.results:
            x = space.locate({**run.baseline, **result.candidate.params}, result.candidate.env)
            if result.trial.round is None and (observation := Observation.of(result, x, None)):
                seen.append(observation)
        scored = [observation for observation in seen if observation.values]
        self.informative = False
        if len(scored) < 2:
            return
        # What did not run there counts as the worst that did.
        seen = scored + [o for o in seen if not o.values and o.launched]
        utilities = utility(np.array([o.values[0] for o in scored]), run.maximize)
        utilities = np.append(utilities, [utilities.min()] * (len(seen) - len(scored)))
        x = np.array([observation.x for observation in seen])
        self._shared = np.array([len(np.unique(c[~np.isnan(c)])) > 1 for c in x.T])
        if not self._shared.any():
            return
        inputs, variances = Inputs.without_priors(x[:, self._shared]), score_variances(seen)
        process = GaussianProcess(space.ordered[self._shared])
        fineness = space.fineness[self._shared]
        self._model = ScoreModel(process, inputs, utilities, variances, None, rng, fineness)
        self._centre, self._spread = 0.0, 1.0
        guesses = self.at(reference, space.coordinates(reference))
        self._centre, self._spread = float(guesses.mean()), float(guesses.std())
        self.informative = self._spread > 1e-6

    def at(self, points: Sequence[Point | None], x: np.ndarray) -> np.ndarray:
        inputs = Inputs.without_priors(np.nan_to_num(x, nan=0.5)[:, self._shared])
        guesses = self._model.predict(inputs)[0].mean(axis=0)
        return np.asarray((guesses - self._centre) / self._spread)
