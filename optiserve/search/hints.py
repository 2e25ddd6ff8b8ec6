"""Priors as the model takes them: a standardised guess at each point of this study's space."""

import math
from collections.abc import Sequence

import numpy as np

from optiserve.records.candidate import Candidate
from optiserve.scoring.noise import Noise
from optiserve.search.gaussian_process import GaussianProcess
from optiserve.search.history import Observation, utility
from optiserve.search.priors import EarlierRun, Guess, Prior
from optiserve.search.space import Point, Space
from optiserve.search.surrogate import Places, ScoreModel

_REFERENCE_POINTS = 256


class Hints:
    """One column for each prior that tells any two points apart.

    The model regresses this study's scores on these columns, starting from a hopeful slope. So
    each prior is weighed by how well it predicts them, and a few trials flatten a wrong one.
    """

    def __init__(self, space: Space, priors: Sequence[Prior]) -> None:
        self._space = space
        rng = np.random.default_rng(0)
        reference = space.draw(rng, _REFERENCE_POINTS) if priors and space.size else []
        sources = [
            _Model(space, prior, reference)
            if isinstance(prior, Guess)
            else _Run(space, prior, reference, rng)
            for prior in (priors if reference else ())
        ]
        self._sources = [source for source in sources if source.informative]

    def __len__(self) -> int:
        return len(self._sources)

    def at(self, points: Sequence[Point | None], x: np.ndarray) -> np.ndarray:
        """`x` holds the points' coordinates. None is the baseline."""
        hints = np.zeros((len(points), len(self._sources)))
        for column, source in enumerate(self._sources if points else ()):
            hints[:, column] = source.at(points, x)
        return hints


class _Model:
    """A guess, by its rank among random points."""

    def __init__(self, space: Space, guess: Guess, reference: list[Point]) -> None:
        self._space = space
        self._guess = guess
        scores = self._scores(reference)
        self._ladder = np.sort(scores[~np.isnan(scores)])
        self.informative = len(np.unique(self._ladder)) > 1

    def at(self, points: Sequence[Point | None], x: np.ndarray) -> np.ndarray:
        scores = self._scores(points)
        below = np.searchsorted(self._ladder, scores, "left")
        rank = (below + np.searchsorted(self._ladder, scores, "right")) / (2 * len(self._ladder))
        return np.where(np.isnan(scores), 0.0, (rank - 0.5) * math.sqrt(12))

    def _scores(self, points: Sequence[Point | None]) -> np.ndarray:
        candidates = (Candidate() if p is None else self._space.candidate(p) for p in points)
        return np.array([self._guess.score(candidate) for candidate in candidates], dtype=float)


class _Run:
    """An earlier run, smoothed over the settings that both studies tune."""

    def __init__(
        self, space: Space, run: EarlierRun, reference: list[Point], rng: np.random.Generator
    ) -> None:
        seen = [
            observation
            for result in run.results
            if result.trial.round is None
            for settings in [{**run.baseline, **result.candidate.params}]
            if (
                observation := Observation.of(
                    result, space.locate(settings, result.candidate.env), None
                )
            )
        ]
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
        noise = Noise.pooled(observation.scores for observation in scored)
        variances = np.array([noise.variance(observation.scores) for observation in seen])
        places = self._places(x)
        process = GaussianProcess(space.ordered[self._shared])
        breadths = space.breadths[self._shared]
        self._model = ScoreModel(
            process, places, utilities, variances, places[:0], rng, breadths=breadths
        )
        self._centre, self._spread = 0.0, 1.0
        guesses = self.at(reference, space.coordinates(reference))
        self._centre, self._spread = float(guesses.mean()), float(guesses.std())
        self.informative = self._spread > 1e-6

    def at(self, points: Sequence[Point | None], x: np.ndarray) -> np.ndarray:
        guesses: np.ndarray = self._model.mean(self._places(np.nan_to_num(x, nan=0.5))).mean(axis=0)
        return np.asarray((guesses - self._centre) / self._spread)

    def _places(self, x: np.ndarray) -> Places:
        return Places(x[:, self._shared], x[:, :0])
