"""Estimates the lengths inside the wide buckets of a Prometheus histogram."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optiserve.records.traffic import Spread
from optiserve.traffic.statistics import spread_of

_POINTS = 256
"""The most lengths that stand for one bucket."""
_STEEPEST = 10.0
"""At a tilt of `sinh` of this, all of a bucket's requests lie at one of its ends."""
_HALVINGS = 40


@dataclass(frozen=True)
class Histogram:
    """Lengths in tokens, as a server counts them."""

    edges: tuple[float, ...]
    """The longest length of each bucket. The last is infinite."""
    counts: NDArray[np.float64]
    """The requests in each bucket alone, without those of the buckets before it."""
    tokens: float


class Lengths:
    """A smooth distribution that has exactly the buckets' shares and, where it can, their mean.

    The last bucket is taken to end at `context`.
    """

    def __init__(self, histograms: Sequence[Histogram], context: int) -> None:
        parts = [_estimate(each, context) for each in _merged(histograms)]
        self._values, self._weights = (np.concatenate(each) for each in zip(*parts, strict=True))
        self._edges = sorted({edge for each in histograms for edge in each.edges[:-1]})
        self.requests = round(sum(each.counts.sum() for each in histograms))
        self.mean = sum(each.tokens for each in histograms) / self.requests
        self.longest = int(self.quantiles(1 - 0.5 / self.requests))
        """What the longest of so many requests is likely to have been."""

    def quantiles(self, shares: ArrayLike) -> NDArray[np.float64]:
        found = np.quantile(self._values, shares, method="inverted_cdf", weights=self._weights)  # type: ignore[call-overload]
        return np.asarray(found)

    @property
    def spread(self) -> Spread:
        """Its figures, with the server's own buckets as the bins. No bucket tells the maximum."""
        spread = spread_of(self._values, self._weights)
        assert spread is not None
        last = max([self._values.max(), *self._edges])
        edges = np.unique(np.floor([0, *self._edges, last])) + 1
        shares = np.histogram(self._values, edges, weights=self._weights)[0] / self.requests
        bins = list(zip(edges[:-1].tolist(), edges[1:].tolist(), shares.tolist(), strict=True))
        used = np.flatnonzero(shares)
        return replace(spread, mean=self.mean, max=None, histogram=bins[used[0] : used[-1] + 1])


def _merged(histograms: Sequence[Histogram]) -> list[Histogram]:
    """Add up those that have the same buckets, and leave out the empty ones."""
    merged: dict[tuple[float, ...], Histogram] = {}
    for each in (each for each in histograms if each.counts.any()):
        known = merged.get(each.edges, Histogram(each.edges, 0 * each.counts, 0.0))
        merged[each.edges] = Histogram(
            each.edges, known.counts + each.counts, known.tokens + each.tokens
        )
    return list(merged.values())


def _estimate(
    histogram: Histogram, context: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return lengths, and the requests that each stands for.

    A monotone spline through the buckets gives the shape. Each bucket is then tilted alike, until
    the mean is the histogram's. That finds a fixed length, which the buckets alone would blur.
    """
    from scipy.interpolate import PchipInterpolator

    counts = histogram.counts
    edges = np.floor([0, *histogram.edges[:-1]])
    # The last bucket is open. It must reach far enough to hold the tokens that no other can.
    needed = (histogram.tokens - counts[:-1] @ edges[1:]) / max(counts[-1], 1)
    edges = np.append(edges, math.ceil(max(context, float(needed), float(edges[-1]) + 1)))
    below = PchipInterpolator(np.log1p(edges), np.append(0, np.cumsum(counts)))
    buckets = []
    for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True):
        if count:
            values = np.unique(np.round(np.linspace(low + 1, high, _POINTS)))
            buckets.append((values, np.diff(below(np.log1p(np.append(low, values)))), count))
    every = np.concatenate([values for values, _, _ in buckets], dtype=np.float64)

    def weights(tilt: float) -> NDArray[np.float64]:
        parts = []
        for values, smooth, count in buckets:
            logs = np.log(np.maximum(smooth, math.ulp(count))) + tilt * values / values[-1]
            tilted = np.exp(logs - logs.max())
            parts.append(count * tilted / tilted.sum())
        return np.concatenate(parts)

    least, most = -_STEEPEST, _STEEPEST
    for _ in range(_HALVINGS):
        middle = (least + most) / 2
        is_short = every @ weights(math.sinh(middle)) < histogram.tokens
        least, most = (middle, most) if is_short else (least, middle)
    return every, weights(math.sinh(most))
