"""A Gaussian process for a handful of noisy points.

Optuna's own does not serve here. It takes one noise level for all trials, while a raced trial has
one repeat and a contender several; it has no prior mean for a warm start; it drops conditional
settings; it fits one set of length scales, which five points cannot determine; and it costs
seconds to import and most of a second to ask. This one averages over a population of kernels.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

_POPULATION = 16
_STEPS = 8
_MOST_FITTED = 48
"""Hyperparameters settle on this many points; predictions use them all."""
_SHARED = 5
"""Hyperparameters before the one for each setting: size, additivity, length, roughness, bend."""

# Beliefs before any trial, with targets standardised and coordinates from 0 to 1. A serving
# setting mostly helps or hurts on its own, steadily, until it saturates.
_RELEVANCE_SPREAD = 0.65
_ADDITIVE_SHARE = 0.65
_BEND = 0.15
"""The variance of a setting's curvature over that of its slope."""
_BEND_LENGTH = 0.35
_ROUGHNESS = 0.4
_CHOICE_DISTANCE = 0.35
"""Two unordered choices are this far apart, squared."""
_LEVEL_VARIANCE = 2.5
"""The mean of a few trials says little about the mean of the space."""
_HINT_SLOPE, _HINT_DOUBT = 0.55, 0.8
"""The mean and deviation of a prior's weight."""
_UNEXPLAINED = 0.6
"""The share of variance that priors are expected to leave."""


@dataclass(frozen=True)
class Sample:
    """Standardised targets at some coordinates."""

    x: np.ndarray
    y: np.ndarray
    noise: np.ndarray
    """The variance of each target."""
    hints: np.ndarray
    """A column for each prior: its standardised guess at each target."""

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.x[rows], self.y[rows], self.noise[rows], self.hints[rows])


class Kernels:
    """A population of kernels: an effect for each setting, their interaction, and roughness.

    Each row of `z` is one kernel's hyperparameters, standard normal under their prior.
    """

    def __init__(
        self, z: np.ndarray, ordered: np.ndarray, sample: Sample, variance: float = 1.0
    ) -> None:
        # Broad trends first. As trials add up, expect finer detail, or a wrong trend is never left.
        detail = 1.8 ** min(max((len(sample.y) - 4) / 6, 0), 1)
        self.ordered = ordered
        relevance = np.exp(_RELEVANCE_SPREAD * z[:, _SHARED:])
        self.relevance = relevance / relevance.sum(axis=1, keepdims=True)
        # A prior's favourite is tried first: until then, there is no cause to look elsewhere.
        unexplained = _UNEXPLAINED * min(len(sample.y) / 3, 1) ** 2 if sample.hints.size else 1.0
        size = variance * unexplained * np.exp(z[:, 0])
        share = 1 / (1 + (1 / _ADDITIVE_SHARE - 1) * np.exp(-z[:, 1]))
        slopes = self.relevance * (1.4 * size * share)[:, None]
        self.effects = np.hstack([slopes, slopes * detail * _BEND * np.exp(1.1 * z[:, 4:5])])
        self.joint = 2 * size * (1 - share)
        self.length = 0.8 * np.exp(0.5 * z[:, 2]) / detail**0.75
        self.roughness = size * (_ROUGHNESS * np.exp(0.7 * z[:, 3])) ** 2

    def covariance(self, pairs: "Pairs") -> np.ndarray:
        """One matrix for each kernel."""
        r = np.sqrt((self.relevance * (5 / self.length**2)[:, None]) @ pairs.distances)
        joint = (1 + r + r * r / 3) * np.exp(-r) * self.joint[:, None]
        total = joint + self.effects @ pairs.effects + pairs.common
        return np.asarray(total).reshape(-1, *pairs.shape)


class Pairs:
    """The part of the covariance between two sets of points that no hyperparameter changes."""

    def __init__(
        self, ordered: np.ndarray, a: np.ndarray, b: np.ndarray, ha: np.ndarray, hb: np.ndarray
    ) -> None:
        """`a` and `b` broadcast against each other; settings, like hints, are their first axis."""
        squares = (a - b) ** 2
        self.shape = squares.shape[1:]
        slope = (2 * a - 1) * (2 * b - 1)
        bend = np.exp(squares * (-0.5 / _BEND_LENGTH**2))
        differ = squares[~ordered] > 0
        squares[~ordered] = _CHOICE_DISTANCE * differ
        slope[~ordered], bend[~ordered] = ~differ, 0.0
        self.distances = squares.reshape(len(ordered), -1)
        self.effects = np.concatenate([slope, bend]).reshape(2 * len(ordered), -1)
        self.common = (_LEVEL_VARIANCE + _HINT_DOUBT**2 * (ha * hb).sum(axis=0)).ravel()

    @classmethod
    def between(
        cls, ordered: np.ndarray, a: np.ndarray, b: np.ndarray, ha: np.ndarray, hb: np.ndarray
    ) -> "Pairs":
        a, b = np.ascontiguousarray(a.T), np.ascontiguousarray(b.T)
        return cls(ordered, a[:, :, None], b[:, None, :], ha.T[:, :, None], hb.T[:, None, :])


class Posterior:
    """What each kernel believes, having seen the sample.

    `visited` points have no target, as they are running or crashed. They move no mean, but there
    is nothing more to learn there.
    """

    def __init__(
        self, kernels: Kernels, sample: Sample, visited: np.ndarray, hints: np.ndarray
    ) -> None:
        self._kernels = kernels
        self._x = np.concatenate([sample.x, visited])
        self._hints = np.concatenate([sample.hints, hints])
        noise = np.concatenate([sample.noise, np.full(len(visited), 0.01)])
        pairs = Pairs.between(kernels.ordered, self._x, self._x, self._hints, self._hints)
        self._whiten = np.linalg.inv(np.linalg.cholesky(_noisy(kernels, pairs, noise)))
        known = self._whiten[:, : len(sample.y), : len(sample.y)]
        self._weights = known @ (sample.y - _prior_mean(sample.hints))
        pull = np.einsum("kij,ki->kj", known, self._weights)
        self.fitted: np.ndarray = sample.y - pull * sample.noise
        """Each kernel's estimate of the sample's targets without their noise."""
        self.surprise: np.ndarray = (pull / np.sqrt((known**2).sum(axis=1))).mean(axis=0)
        """Each target's distance from what the others predict, in standard deviations."""

    def predict(self, x: np.ndarray, hints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation at new points: a row for each kernel."""
        kernels = self._kernels
        cross = kernels.covariance(Pairs.between(kernels.ordered, self._x, x, self._hints, hints))
        explained = self._whiten @ cross
        known = explained[:, : self._weights.shape[1]]
        mean = _prior_mean(hints) + np.einsum("ki,kim->km", self._weights, known)
        own = kernels.covariance(Pairs(kernels.ordered, x.T, x.T, hints.T, hints.T))
        variance = own + kernels.roughness[:, None] - (explained**2).sum(axis=1)
        return mean, np.sqrt(np.maximum(variance, 1e-9))


class GaussianProcess:
    """Keeps the population between fits, so that a few Metropolis steps follow each new point."""

    def __init__(self, ordered: np.ndarray) -> None:
        self._ordered = ordered
        self._z: np.ndarray | None = None
        self._seen = 0

    def state(self) -> dict[str, Any]:
        """The population, as JSON values."""
        return {"population": None if self._z is None else self._z.tolist(), "seen": self._seen}

    def load_state(self, state: dict[str, Any]) -> None:
        self._z = None if state["population"] is None else np.array(state["population"])
        self._seen = state["seen"]

    def fit(self, sample: Sample, rng: np.random.Generator, variance: float = 1.0) -> Kernels:
        """`variance` is how much the targets are expected to vary over the whole space."""
        if self._z is None:
            self._z = rng.normal(size=(_POPULATION, _SHARED + len(self._ordered)))
        count = len(sample.y)
        steps = _STEPS * (4 if count > self._seen + 4 else 1)
        self._seen = count
        if count > _MOST_FITTED:
            sample = sample.take(best_and_spread(sample.y, _MOST_FITTED))
        if count > 2:
            self._walk(sample, variance, steps, rng)
        # On a large sample the kernels agree, so a few will do.
        kept = max(2, len(self._z) * _MOST_FITTED**2 // max(count, _MOST_FITTED) ** 2)
        return Kernels(self._z[:kept], self._ordered, sample, variance)

    def _walk(self, sample: Sample, variance: float, steps: int, rng: np.random.Generator) -> None:
        """Crank-Nicolson proposals keep the prior, so the likelihood alone accepts them."""
        assert self._z is not None
        pairs = Pairs.between(self._ordered, sample.x, sample.x, sample.hints, sample.hints)

        def likelihood_of(z: np.ndarray) -> np.ndarray:
            return _log_likelihood(Kernels(z, self._ordered, sample, variance), pairs, sample)

        z, likelihood = self._z, likelihood_of(self._z)
        for _ in range(steps):
            reach = 0.8 * (rng.random(z.shape) < 3 / z.shape[1])
            moved = np.sqrt(1 - reach**2) * z + reach * rng.normal(size=z.shape)
            theirs = likelihood_of(moved)
            accepted = -rng.exponential(size=len(z)) < theirs - likelihood
            z[accepted], likelihood[accepted] = moved[accepted], theirs[accepted]


def best_and_spread(y: np.ndarray, count: int) -> np.ndarray:
    """At most `count` row numbers: half are the best rows, half run evenly through the rest."""
    if len(y) <= count:
        return np.arange(len(y))
    order = np.argsort(-y, kind="stable")
    rest = np.linspace(count // 2, len(y) - 1, count - count // 2).astype(int)
    return np.concatenate([order[: count // 2], order[rest]])


def _log_likelihood(kernels: Kernels, pairs: Pairs, sample: Sample) -> np.ndarray:
    count = len(sample.y)
    covariance = _noisy(kernels, pairs, sample.noise)
    # Bordered by the targets, the factor's last row is their whitened form: no solve needed.
    bordered = np.full((len(covariance), count + 1, count + 1), 1e12)
    bordered[:, :count, :count] = covariance
    bordered[:, count, :count] = bordered[:, :count, count] = sample.y - _prior_mean(sample.hints)
    factor = np.linalg.cholesky(bordered)
    volume = np.log(np.diagonal(factor, axis1=1, axis2=2)[:, :count]).sum(axis=1)
    likelihood: np.ndarray = -0.5 * (factor[:, count, :count] ** 2).sum(axis=1) - volume
    return likelihood


def _noisy(kernels: Kernels, pairs: Pairs, noise: np.ndarray) -> np.ndarray:
    covariance = kernels.covariance(pairs)
    diagonal = np.arange(len(noise))
    covariance[:, diagonal, diagonal] += noise + kernels.roughness[:, None] + 1e-6
    return covariance


def _prior_mean(hints: np.ndarray) -> np.ndarray:
    mean: np.ndarray = _HINT_SLOPE * hints.sum(axis=1) / max(hints.shape[1], 1)
    return mean
