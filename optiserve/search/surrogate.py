"""Models of a study's scores and of where it fails, fitted to its history."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from optiserve.scoring.noise import Noise
from optiserve.search.gaussian_process import (
    GaussianProcess,
    Inputs,
    Posterior,
    TrainingSet,
    best_and_spread,
)
from optiserve.search.history import Observation

_MOST_MODELLED = 128
"""Beyond this many trials a model sees the best and a spread of the rest, so its cost is flat."""
_LIKELY_SPREAD = 0.24
"""How much utility varies over a space, until a few trials have shown it."""
_UNSEEN_VARIANCE = 2.5
"""The space's variance over that of the trials, which crowd where scores are good."""
_CENTRE_ADVANTAGE = 0.25
"""The standard deviations by which the centre of a wide range is expected to beat its ends."""
_KNEE, _LEAST_MEDIAN_GAP = 2.3, 0.05
"""A gap to the best utility is compressed from about this many times the median gap."""
_OUTLIER, _OUTLIER_NOISE, _OUTLIERS_FROM = 3.0, 2, 5
"""A trial that is 3 deviations below what the others predict gains noise, given 5 trials."""
_COLLAPSE_RATIO, _LEAST_COLLAPSE, _COLLAPSE_NOISE, _COLLAPSES_FROM = 3, 0.5, 4.0, 4
"""A gap that is 3 times the next largest, and over 0.5, is cut and gains noise, given 4 trials."""
_UNTRIED_MARGIN, _MARGIN_NOISE = 0.35, 0.02
"""The prior mean of a margin, as what is untried will more likely work than not, and its noise."""


class ScoreModel:
    """A model of utility. Poor scores are compressed, because how poor they are matters little."""

    def __init__(
        self,
        process: GaussianProcess,
        inputs: Inputs,
        utilities: np.ndarray,
        variances: np.ndarray,
        unscored: Inputs | None,
        rng: np.random.Generator,
        fineness: np.ndarray,
    ) -> None:
        self._fineness = fineness
        gaps, collapsed = _without_lone_collapse(utilities.max() - utilities)
        knee = _KNEE * max(float(np.median(gaps)), _LEAST_MEDIAN_GAP)
        warped = -knee * np.log1p(gaps / knee)
        spread = (warped.var() * len(gaps) + _LIKELY_SPREAD**2) / (len(gaps) + 1)
        self._scale = float(np.sqrt(spread))
        """The utility that one of the model's own units stands for, near the best score."""
        noise = variances / (1 + gaps / knee) ** 2 / self._scale**2 + _COLLAPSE_NOISE * collapsed
        prior = self._centre_prior(inputs)
        data = _training_set(inputs, (warped - warped.mean()) / self._scale - prior, noise)
        rows = best_and_spread(warped, _MOST_MODELLED)
        kept = data.take(rows)
        kernels = process.fit(kept, rng, _UNSEEN_VARIANCE)
        if len(rows) >= _OUTLIERS_FROM:
            # A poor trial among good neighbours says little about them.
            excess = np.maximum(-Posterior(kernels, kept).residuals / _OUTLIER, 1.0) ** 2 - 1
            kept = replace(kept, noise=kept.noise + _OUTLIER_NOISE * excess)
        self._posterior = Posterior(kernels, kept, unscored)
        self.fitted = np.tile(data.y, (len(self._posterior.fitted), 1))
        """Each kernel's estimate for each trial, with its noise smoothed away."""
        self.fitted[:, rows] = self._posterior.fitted
        self.fitted += prior

    def predict(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation, with a row for each kernel."""
        mean, deviation = self._posterior.predict(inputs)
        return mean + self._centre_prior(inputs), deviation

    def expected_improvement(self, inputs: Inputs, best: np.ndarray) -> np.ndarray:
        """Return the expected improvement, in utility, on each kernel's own `best`."""
        mean, deviation = self.predict(inputs)
        gain = expected_excess(mean - best[:, None], deviation)
        return np.asarray(np.maximum(gain, 1e-12).mean(axis=0) * self._scale)

    def _centre_prior(self, inputs: Inputs) -> np.ndarray:
        """Return a prior mean that peaks mid-range, as a wide range is drawn around its best."""
        off_centre = (2 * np.clip(inputs.x, 0, 1) - 1) ** 2  # Its mean over a range is a third.
        return np.asarray(_CENTRE_ADVANTAGE * np.nan_to_num(1 / 3 - off_centre) @ self._fineness)


class FeasibilityModel:
    """A model of the chance that a point works, from margins between -1 (far out) and 1 (safe)."""

    def __init__(
        self,
        process: GaussianProcess,
        x: np.ndarray,
        margins: Sequence[float],
        rng: np.random.Generator,
    ) -> None:
        y, noise = np.array(margins), np.full(len(margins), _MARGIN_NOISE)
        data = _training_set(Inputs.without_priors(x), y - _UNTRIED_MARGIN, noise)
        data = data.take(best_and_spread(-y, _MOST_MODELLED))
        self._posterior = Posterior(process.fit(data, rng), data)

    def chance(self, x: np.ndarray) -> np.ndarray:
        mean, deviation = self._posterior.predict(Inputs.without_priors(x))
        return np.asarray(ndtr((mean + _UNTRIED_MARGIN) / deviation).mean(axis=0))


def expected_excess(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return the expectation of a normal variable's positive part."""
    z = mean / deviation
    return np.asarray(deviation * (z * ndtr(z) + np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)))


def score_variances(observations: Sequence[Observation]) -> np.ndarray:
    """Return the variance of each one's score, from the noise of all that have one."""
    noise = Noise.pooled(seen.scores for seen in observations if seen.values)
    return np.array([noise.variance(seen.scores) for seen in observations])


def _without_lone_collapse(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gaps, and which were cut. One score far below all others may be an accident."""
    runner_up = float(np.sort(gaps)[-2]) if len(gaps) >= _COLLAPSES_FROM else np.inf
    bound = max(_COLLAPSE_RATIO * runner_up, _LEAST_COLLAPSE)
    collapsed = gaps > bound
    return np.where(collapsed, bound / _COLLAPSE_RATIO, gaps), collapsed


def _training_set(inputs: Inputs, y: np.ndarray, noise: np.ndarray) -> TrainingSet:
    """Put an unknown coordinate mid-range, or in a choice of its own, and trust its trial less."""
    unknown = np.isnan(inputs.x)
    placed = Inputs(np.where(unknown, 0.5, inputs.x), inputs.priors)
    return TrainingSet(placed, y, noise + unknown.mean(axis=1))
