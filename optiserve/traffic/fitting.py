"""Finds the distribution of a study file that is closest to lengths that a server has counted."""

import contextlib
import functools
import math

import numpy as np
from numpy.typing import NDArray

from optiserve.config.distribution import Distribution
from optiserve.config.limits import MAX_TOKENS
from optiserve.traffic.buckets import Lengths
from optiserve.traffic.draws import draws

_DRAWS = 2048
_SHARES = (np.arange(_DRAWS) + 0.5) / _DRAWS
_SHAPES = 32
"""So many widths of each kind of distribution are tried, between the bounds below."""
_P95_OVER_MEDIAN, _STDEV_OVER_MEAN = (1.05, 50.0), (0.03, 3.0)
_SCALES = (0.01, 100.0)
"""A median or mean is looked for between these multiples of the lengths' mean."""
_SPLITS = 256
"""So many ways to share a context between prompts and answers are tried."""
_AS_GOOD = 0.02
"""A fixed length is written unless a distribution is closer by this share of the mean."""


def fit(lengths: Lengths, least: int, most: int) -> int | Distribution:
    """Return the closest amount that has the lengths' mean, when drawn between the two bounds.

    Closeness is the mean distance between the two's quantiles.
    """
    from scipy.optimize import brentq

    wanted = lengths.quantiles(_SHARES)
    most = min(lengths.longest, most)

    def drawn(scale: float, unit: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.clip(np.round(scale * unit), least, most))

    def excess(scale: float, unit: NDArray[np.float64]) -> float:
        return float(drawn(scale, unit).mean()) - lengths.mean

    fixed = max(round(lengths.mean), least)
    best: int | Distribution = fixed
    distance = np.abs(wanted - fixed).mean() - _AS_GOOD * lengths.mean
    if abs(fixed - lengths.mean) > _AS_GOOD * lengths.mean:
        distance = np.inf  # A whole number is too coarse for a mean of a few tokens.
    smallest, largest = (lengths.mean * each for each in _SCALES)
    for shape, unit in _shapes():
        # Between the bounds, a shape may have no scale that gives the mean or that is valid.
        with contextlib.suppress(ValueError):
            scale = brentq(excess, smallest, largest, (unit,), rtol=1e-4)
            found = np.abs(wanted - drawn(scale, unit)).mean()
            written = {key: _rounded(scale * value) for key, value in shape.items()}
            if found < distance and least <= scale and max(written.values()) <= most:
                best, distance = Distribution(**written, max=most), found
    return best


def longest_lengths(prompts: Lengths, outputs: Lengths, context: int) -> tuple[int, int]:
    """Share the context between prompts and answers, so that the least is cut from their tails.

    The two are drawn apart, and leaving out the pairs that are too long would lower both means.
    """
    least, most = math.ceil(prompts.mean), context - math.ceil(outputs.mean)
    if least > most:
        return MAX_TOKENS, MAX_TOKENS
    splits = np.round(np.linspace(least, most, _SPLITS))[:, np.newaxis]
    cut = sum(
        np.maximum(lengths.quantiles(_SHARES) - bounds, 0).mean(axis=1) / max(lengths.mean, 1)
        for lengths, bounds in ((prompts, splits), (outputs, context - splits))
    )
    longest = int(splits[np.argmin(cut), 0])
    # Where several splits cut nothing, the prompts keep all that the answers do not need.
    longest = max(longest, context - outputs.longest)
    return longest, context - longest


@functools.cache
def _shapes() -> list[tuple[dict[str, float], NDArray[np.float64]]]:
    """Return log-normal distributions of median 1 and gamma ones of mean 1, with sorted draws."""
    shapes = [{"median": 1, "p95": each} for each in np.geomspace(*_P95_OVER_MEDIAN, _SHAPES)]
    shapes += [{"mean": 1, "stdev": each} for each in np.geomspace(*_STDEV_OVER_MEAN, _SHAPES)]
    drawn = (np.fromiter(draws(Distribution(**each), "fit"), float, _DRAWS) for each in shapes)
    return list(zip(shapes, map(np.sort, drawn), strict=True))


def _rounded(tokens: float) -> float:
    """Return whole tokens, or three digits of fewer than a hundred."""
    return round(tokens) if tokens >= 100 else float(f"{tokens:.3g}")
