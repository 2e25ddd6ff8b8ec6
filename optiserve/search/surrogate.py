"""Models of a study's scores and of where it fails, fitted to its history."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from optiserve.search.gaussian_process import (
    GaussianProcess,
    Posterior,
    Sample,
    best_and_spread,
)

MOST_MODELLED = 128
"""Beyond this many trials a model sees the best and a spread of the rest, so its cost is flat."""
_LIKELY_SPREAD = 0.24
"""How much utility varies over a space, until a few trials have shown it."""
_UNSEEN_VARIANCE = 2.5
"""The space's variance over that of the trials, which crowd where scores are good."""
_DOME = 0.25
"""Standard deviations by which the middle of a wide range is expected to beat its ends."""
_OUTLIER = 3.0
"""Standard deviations below its neighbours' prediction at which a trial starts to lose weight."""


@dataclass(frozen=True)
class Places:
    """Coordinates, NaN where unknown, and each prior's guess there."""

    x: np.ndarray
    hints: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "Places":
        return Places(self.x[rows], self.hints[rows])


class ScoreModel:
    """Utility over the space. Poor scores are compressed: how poor they are matters little."""

    def __init__(
        self,
        process: GaussianProcess,
        places: Places,
        utilities: np.ndarray,
        variances: np.ndarray,
        visited: Places,
        rng: np.random.Generator,
        *,
        breadths: np.ndarray | None = None,
    ) -> None:
        """Without the axes' `breadths`, no part of any range is preferred."""
        self._breadths = np.zeros(places.x.shape[1]) if breadths is None else breadths
        gaps, collapsed = _without_lone_collapse(utilities.max() - utilities)
        knee = 2.3 * max(float(np.median(gaps)), 0.05)
        warped = -knee * np.log1p(gaps / knee)
        self.scale = float(
            np.sqrt((warped.var() * len(gaps) + _LIKELY_SPREAD**2) / (len(gaps) + 1))
        )
        """The utility that one of the model's own units stands for, near the best score."""
        noise = variances / (1 + gaps / knee) ** 2 / self.scale**2 + 4.0 * collapsed
        dome = self._dome(places)
        sample = _sample(places, (warped - warped.mean()) / self.scale - dome, noise)
        rows = best_and_spread(warped, MOST_MODELLED)
        kept, nowhere = sample.take(rows), visited[:0]
        kernels = process.fit(kept, rng, _UNSEEN_VARIANCE)
        if len(rows) > 4:
            # A poor trial among good neighbours says little about them.
            surprise = Posterior(kernels, kept, nowhere.x, nowhere.hints).surprise
            excess = np.maximum(-surprise / _OUTLIER, 1.0) ** 2 - 1
            kept = Sample(kept.x, kept.y, kept.noise + 2 * excess, kept.hints)
        self._posterior = Posterior(kernels, kept, visited.x, visited.hints)
        self.fitted = np.tile(sample.y, (len(self._posterior.fitted), 1))
        """Each kernel's estimate for each trial, with its noise smoothed away."""
        self.fitted[:, rows] = self._posterior.fitted
        self.fitted += dome

    def mean(self, places: Places) -> np.ndarray:
        """A row for each kernel."""
        return self._predict(places)[0]

    def expected_gain(self, places: Places, best: np.ndarray) -> np.ndarray:
        """Expected improvement, in utility, on each kernel's own `best`."""
        mean, deviation = self._predict(places)
        z = (mean - best[:, None]) / deviation
        gain = deviation * (z * ndtr(z) + np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi))
        averaged: np.ndarray = np.maximum(gain, 1e-12).mean(axis=0) * self.scale
        return averaged

    def _predict(self, places: Places) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = self._posterior.predict(places.x, places.hints)
        return mean + self._dome(places), deviation

    def _dome(self, places: Places) -> np.ndarray:
        """The belief before any trial: a wide range is drawn to bracket its best value."""
        off_centre = (2 * np.clip(places.x, 0, 1) - 1) ** 2
        dome: np.ndarray = _DOME * np.nan_to_num(1 / 3 - off_centre) @ self._breadths
        return dome


class Boundary:
    """The chance of staying on the good side, from margins between -1 (far out) and 1 (safe)."""

    def __init__(
        self,
        process: GaussianProcess,
        x: np.ndarray,
        margins: Sequence[float],
        rng: np.random.Generator,
    ) -> None:
        y = np.array(margins)
        # Centred on a hopeful value: what nobody has tried is more likely to work than not.
        self._centre = 0.35
        sample = _sample(Places(x, x[:, :0]), y - self._centre, np.full(len(y), 0.02))
        sample = sample.take(best_and_spread(-y, MOST_MODELLED))
        self._posterior = Posterior(process.fit(sample, rng), sample, x[:0], x[:0, :0])

    def chance(self, x: np.ndarray) -> np.ndarray:
        mean, deviation = self._posterior.predict(x, x[:, :0])
        averaged: np.ndarray = ndtr((mean + self._centre) / deviation).mean(axis=0)
        return averaged


def _without_lone_collapse(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A score far below all others may be an accident, and is doubted until another joins it."""
    bound = max(3 * float(np.sort(gaps)[-2]), 0.5) if len(gaps) > 3 else np.inf
    collapsed = gaps > bound
    return np.where(collapsed, bound / 3, gaps), collapsed


def _sample(places: Places, y: np.ndarray, noise: np.ndarray) -> Sample:
    """An unknown coordinate stands mid-range, or as a choice of its own, and blurs its trial."""
    unknown = np.isnan(places.x)
    return Sample(np.where(unknown, 0.5, places.x), y, noise + unknown.mean(axis=1), places.hints)
