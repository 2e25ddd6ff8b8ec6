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
"""The kernels that predictions are averaged over."""
_STEPS, _MANY_NEW, _CATCH_UP = 8, 4, 4
"""A fit takes 8 Metropolis steps. After more than 4 new points, it takes 4 times as many."""
_STEP_SIZE, _MOVED_AT_ONCE = 0.8, 3
"""A step moves about this many of a kernel's hyperparameters, by this many deviations."""
_MOST_FITTED = 48
"""Hyperparameters are fitted to this many points. Predictions use them all."""
_SHARED = 5
"""The hyperparameters that all settings share: size, additivity, length, nugget and curvature."""

# The priors of the hyperparameters, for standardised targets and coordinates from 0 to 1. A spread
# is the deviation of a logarithm. A serving setting mostly helps or hurts on its own, steadily,
# until it saturates.
_RELEVANCE_SPREAD = 0.65
"""How unequally the settings matter."""
_ADDITIVE_SHARE, _ADDITIVE_SCALE, _JOINT_SCALE = 0.65, 1.4, 2
"""The share of the variance that settings explain on their own, and a factor for each part."""
_CURVATURE, _CURVATURE_SPREAD, _CURVATURE_LENGTH = 0.15, 1.1, 0.35
"""The variance of a setting's curvature over that of its slope, and its length scale."""
_LENGTH, _LENGTH_SPREAD = 0.8, 0.5
"""The length scale of the Matérn 5/2 kernel through which settings interact."""
_NUGGET, _NUGGET_SPREAD = 0.4, 0.7
"""The deviation, relative to the whole, of what one point does not share with its neighbours."""
_COARSE_UNTIL, _FINE_FROM, _MOST_DETAIL, _DETAIL_POWER = 4, 10, 1.8, 0.75
"""From 4 points to 10, the curvature grows 1.8 times, and the length shrinks by a power of that.
Broad trends come first, but without finer detail a wrong trend would never be left."""
_CHOICE_DISTANCE = 0.35
"""Two unordered choices are this far apart, squared."""
_MEAN_VARIANCE = 2.5
"""The variance of the overall mean, of which a few trials say little."""
_PRIOR_WEIGHT, _PRIOR_WEIGHT_DEVIATION = 0.55, 0.8
"""The mean and the deviation of the weight of a prior's scores."""
_UNEXPLAINED, _PRIORS_TRUSTED_UNTIL = 0.6, 3
"""The share of the variance that priors leave. It is less before this many points, so that a
prior's favourite is tried first."""
_UNSCORED_NOISE = 0.01
"""The variance that is left at a point that is running or has crashed."""


@dataclass(frozen=True)
class Inputs:
    """Points as a model takes them, one in each row."""

    x: np.ndarray
    """The coordinates, which are NaN where they are unknown."""
    priors: np.ndarray
    """A column for each prior, with its standardised score."""

    @classmethod
    def without_priors(cls, x: np.ndarray) -> "Inputs":
        return cls(x, x[:, :0])

    def __getitem__(self, rows: np.ndarray | slice) -> "Inputs":
        return Inputs(self.x[rows], self.priors[rows])


@dataclass(frozen=True)
class TrainingSet:
    inputs: Inputs
    y: np.ndarray
    """The standardised targets."""
    noise: np.ndarray
    """The variance of each target."""

    def take(self, rows: np.ndarray) -> "TrainingSet":
        return TrainingSet(self.inputs[rows], self.y[rows], self.noise[rows])


class Kernels:
    """A population of kernels: an effect for each setting, their interaction, and a nugget.

    Each row of `z` is one kernel's hyperparameters, standard normal under their prior.
    """

    def __init__(
        self, z: np.ndarray, ordered: np.ndarray, data: TrainingSet, variance: float
    ) -> None:
        count = len(data.y)
        progress = (count - _COARSE_UNTIL) / (_FINE_FROM - _COARSE_UNTIL)
        detail = _MOST_DETAIL ** min(max(progress, 0), 1)
        self.ordered = ordered
        relevance = np.exp(_RELEVANCE_SPREAD * z[:, _SHARED:])
        self.relevance = relevance / relevance.sum(axis=1, keepdims=True)
        if data.inputs.priors.size:
            variance *= _UNEXPLAINED * min(count / _PRIORS_TRUSTED_UNTIL, 1) ** 2
        size = variance * np.exp(z[:, 0])
        share = 1 / (1 + (1 / _ADDITIVE_SHARE - 1) * np.exp(-z[:, 1]))
        slopes = self.relevance * (_ADDITIVE_SCALE * size * share)[:, None]
        curvatures = slopes * detail * _CURVATURE * np.exp(_CURVATURE_SPREAD * z[:, 4:5])
        self.effects = np.hstack([slopes, curvatures])
        self.joint = _JOINT_SCALE * size * (1 - share)
        self.length = _LENGTH * np.exp(_LENGTH_SPREAD * z[:, 2]) / detail**_DETAIL_POWER
        self.nugget = size * (_NUGGET * np.exp(_NUGGET_SPREAD * z[:, 3])) ** 2

    def covariance(self, pairs: "Pairs") -> np.ndarray:
        """Return one matrix for each kernel."""
        r = np.sqrt((self.relevance * (5 / self.length**2)[:, None]) @ pairs.distances)
        joint = (1 + r + r * r / 3) * np.exp(-r) * self.joint[:, None]
        total = joint + self.effects @ pairs.effects + pairs.common
        return np.asarray(total).reshape(-1, *pairs.shape)


class Pairs:
    """The part of the covariance between two sets of points that no hyperparameter changes."""

    def __init__(self, ordered: np.ndarray, a: Inputs, b: Inputs | None = None) -> None:
        """Pair each point of `a` with each of `b`, or without `b` only with itself."""
        if b is None:
            xa, xb, shared = a.x.T, a.x.T, a.priors.T * a.priors.T
        else:
            xa, xb = np.ascontiguousarray(a.x.T)[:, :, None], np.ascontiguousarray(b.x.T)[:, None]
            shared = a.priors.T[:, :, None] * b.priors.T[:, None]
        squares = (xa - xb) ** 2
        self.shape = squares.shape[1:]
        slope = (2 * xa - 1) * (2 * xb - 1)
        curvature = np.exp(squares * (-0.5 / _CURVATURE_LENGTH**2))
        differ = squares[~ordered] > 0
        squares[~ordered] = _CHOICE_DISTANCE * differ
        slope[~ordered], curvature[~ordered] = ~differ, 0.0
        self.distances = squares.reshape(len(ordered), -1)
        self.effects = np.concatenate([slope, curvature]).reshape(2 * len(ordered), -1)
        self.common = (_MEAN_VARIANCE + _PRIOR_WEIGHT_DEVIATION**2 * shared.sum(axis=0)).ravel()


class Posterior:
    """What each kernel believes, having seen the data.

    `unscored` points have no target, as they are running or crashed. They move no mean, but there
    is nothing more to learn there.
    """

    def __init__(self, kernels: Kernels, data: TrainingSet, unscored: Inputs | None = None) -> None:
        self._kernels = kernels
        seen, more = data.inputs, unscored or data.inputs[:0]
        self._inputs = Inputs(np.vstack([seen.x, more.x]), np.vstack([seen.priors, more.priors]))
        noise = np.concatenate([data.noise, np.full(len(more.x), _UNSCORED_NOISE)])
        pairs = Pairs(kernels.ordered, self._inputs, self._inputs)
        self._whiten = np.linalg.inv(np.linalg.cholesky(_noisy(kernels, pairs, noise)))
        known = self._whiten[:, : len(data.y), : len(data.y)]
        self._weights = known @ (data.y - _prior_mean(seen))
        alpha = np.einsum("kij,ki->kj", known, self._weights)
        self.fitted: np.ndarray = data.y - alpha * data.noise
        """Each kernel's estimate of the targets without their noise."""
        self.residuals: np.ndarray = (alpha / np.sqrt((known**2).sum(axis=1))).mean(axis=0)
        """Each target's leave-one-out residual, in standard deviations."""

    def predict(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation at new points, with a row for each kernel."""
        kernels = self._kernels
        explained = self._whiten @ kernels.covariance(Pairs(kernels.ordered, self._inputs, inputs))
        known = explained[:, : self._weights.shape[1]]
        mean = _prior_mean(inputs) + np.einsum("ki,kim->km", self._weights, known)
        own = kernels.covariance(Pairs(kernels.ordered, inputs))
        variance = own + kernels.nugget[:, None] - (explained**2).sum(axis=1)
        return mean, np.sqrt(np.maximum(variance, 1e-9))


class GaussianProcess:
    """A population of kernels that lasts between fits, so that each needs few Metropolis steps."""

    def __init__(self, ordered: np.ndarray) -> None:
        self._ordered = ordered
        self._z: np.ndarray | None = None
        self._seen = 0

    def state(self) -> dict[str, Any]:
        """Return the population, as JSON values."""
        return {"population": None if self._z is None else self._z.tolist(), "seen": self._seen}

    def load_state(self, state: dict[str, Any]) -> None:
        self._z = None if state["population"] is None else np.array(state["population"])
        self._seen = state["seen"]

    def fit(self, data: TrainingSet, rng: np.random.Generator, variance: float = 1.0) -> Kernels:
        """Return kernels that fit the data, whose expected `variance` is over the whole space."""
        if self._z is None:
            self._z = rng.normal(size=(_POPULATION, _SHARED + len(self._ordered)))
        count = len(data.y)
        steps = _STEPS * (_CATCH_UP if count > self._seen + _MANY_NEW else 1)
        self._seen = count
        if count > _MOST_FITTED:
            data = data.take(best_and_spread(data.y, _MOST_FITTED))
        if count > 2:
            self._walk(data, variance, steps, rng)
        # With many points the kernels agree, so a few will do.
        kept = max(2, len(self._z) * _MOST_FITTED**2 // max(count, _MOST_FITTED) ** 2)
        return Kernels(self._z[:kept], self._ordered, data, variance)

    def _walk(
        self, data: TrainingSet, variance: float, steps: int, rng: np.random.Generator
    ) -> None:
        """Take Crank-Nicolson steps. They keep the prior, so the likelihood alone accepts them."""
        assert self._z is not None
        pairs = Pairs(self._ordered, data.inputs, data.inputs)

        def likelihood_of(z: np.ndarray) -> np.ndarray:
            return _log_likelihood(Kernels(z, self._ordered, data, variance), pairs, data)

        z, likelihood = self._z, likelihood_of(self._z)
        for _ in range(steps):
            reach = _STEP_SIZE * (rng.random(z.shape) < _MOVED_AT_ONCE / z.shape[1])
            moved = np.sqrt(1 - reach**2) * z + reach * rng.normal(size=z.shape)
            theirs = likelihood_of(moved)
            accepted = -rng.exponential(size=len(z)) < theirs - likelihood
            z[accepted], likelihood[accepted] = moved[accepted], theirs[accepted]


def best_and_spread(y: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` row numbers: half are the best, and half spread over the rest."""
    if len(y) <= count:
        return np.arange(len(y))
    order = np.argsort(-y, kind="stable")
    rest = np.linspace(count // 2, len(y) - 1, count - count // 2).astype(int)
    return np.concatenate([order[: count // 2], order[rest]])


def _log_likelihood(kernels: Kernels, pairs: Pairs, data: TrainingSet) -> np.ndarray:
    count = len(data.y)
    covariance = _noisy(kernels, pairs, data.noise)
    # Bordered by the targets, the factor's last row is their whitened form: no solve needed.
    bordered = np.full((len(covariance), count + 1, count + 1), 1e12)
    bordered[:, :count, :count] = covariance
    bordered[:, count, :count] = bordered[:, :count, count] = data.y - _prior_mean(data.inputs)
    factor = np.linalg.cholesky(bordered)
    volume = np.log(np.diagonal(factor, axis1=1, axis2=2)[:, :count]).sum(axis=1)
    likelihood: np.ndarray = -0.5 * (factor[:, count, :count] ** 2).sum(axis=1) - volume
    return likelihood


def _noisy(kernels: Kernels, pairs: Pairs, noise: np.ndarray) -> np.ndarray:
    covariance = kernels.covariance(pairs)
    diagonal = np.arange(len(noise))
    covariance[:, diagonal, diagonal] += noise + kernels.nugget[:, None] + 1e-6
    return covariance


def _prior_mean(inputs: Inputs) -> np.ndarray:
    return np.asarray(_PRIOR_WEIGHT * inputs.priors.sum(axis=1) / max(inputs.priors.shape[1], 1))
