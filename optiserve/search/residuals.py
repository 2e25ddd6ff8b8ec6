"""A Gaussian process of what a forecast misses: the measured log score less the forecast one.

Its kernel is not learnt as that of `gaussian_process.py` is, because more is known here. The
forecast is off by a few percent, smoothly but for tiles and cliffs, along the settings that it
follows, and each other setting has an effect of its own.
"""

import itertools

import numpy as np
from scipy.linalg import cho_factor, cho_solve

_SMOOTH, _LENGTH = 0.03, 0.3
"""The deviation of the forecast's smooth error, and the share of a range over which it changes."""
_ROUGH = 0.012
"""The deviation of what one value of the trusted settings does not share with its neighbours."""
_OWN, _OWN_LENGTH = 0.04, 0.5
"""The same as `_SMOOTH` and `_LENGTH`, for each setting that the forecast is not trusted on."""
_ALONE = 0.005
"""The deviation of what a point shares with no other."""
_OFFSET = 1.0
"""The deviation of the forecast's common factor."""
_SIZES = {1.0: 0.7, 2.5: 0.22, 6.0: 0.08}
"""Either error may be so many times as large, with these chances before any trial."""


class Residuals:
    """The posterior, given trials at coordinates `x`, with their residuals `y` and `variances`.

    `pending` points are running or have no score. They move no mean, but have no more to teach.
    """

    def __init__(
        self,
        ordered: np.ndarray,
        trusted: np.ndarray,
        x: np.ndarray,
        y: np.ndarray,
        variances: np.ndarray,
        pending: np.ndarray,
    ) -> None:
        self._ordered, self._trusted = ordered, trusted
        self._x, self._variances, self._pending = x, variances, pending
        self._centre = float(y[0])
        self._y = y - self._centre
        self._sizes = max(itertools.product(_SIZES, _SIZES), key=self._log_posterior)

    def mean(self, x: np.ndarray) -> np.ndarray:
        factor = cho_factor(self._noisy(self._sizes, self._x, self._variances))
        weights = cho_solve(factor, self._y)
        return np.asarray(self._centre + self._kernel(self._sizes, x, self._x) @ weights)

    def deviation(self, x: np.ndarray, rival: np.ndarray) -> np.ndarray:
        """Return the standard deviation of each point's residual less that of the `rival`."""
        seen = np.vstack([self._x, self._pending])
        noise = np.append(self._variances, np.full(len(self._pending), _ALONE**2))
        both = np.vstack([x, rival])
        cross = self._kernel(self._sizes, both, seen)
        explained = cross @ cho_solve(cho_factor(self._noisy(self._sizes, seen, noise)), cross.T)
        left = self._kernel(self._sizes, both, both) - explained
        return np.asarray(
            np.sqrt(np.maximum(left.diagonal() + left[-1, -1] - 2 * left[-1], 1e-12))
        )[:-1]

    def _log_posterior(self, sizes: tuple[float, float]) -> float:
        factor = cho_factor(self._noisy(sizes, self._x, self._variances))
        likelihood = -self._y @ cho_solve(factor, self._y) / 2 - np.log(factor[0].diagonal()).sum()
        return float(likelihood + np.log([_SIZES[size] for size in sizes]).sum())

    def _noisy(self, sizes: tuple[float, float], x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return np.asarray(self._kernel(sizes, x, x) + np.diag(noise + 1e-9))

    def _kernel(self, sizes: tuple[float, float], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        gaps = np.nan_to_num(a, nan=-1.0)[:, None] - np.nan_to_num(b, nan=-1.0)[None]
        squares = np.where(self._ordered, gaps**2, gaps != 0)
        apart = squares[..., self._trusted].sum(axis=-1)
        followed = _SMOOTH**2 * np.exp(-np.sqrt(apart) / _LENGTH) + _ROUGH**2 * (apart == 0)
        own = _OWN**2 / 2 * np.exp(-squares[..., ~self._trusted] / _OWN_LENGTH**2).sum(axis=-1)
        alone = _ALONE**2 * (squares.sum(axis=-1) == 0)
        return np.asarray(_OFFSET**2 + sizes[0] ** 2 * followed + sizes[1] ** 2 * own + alone)
