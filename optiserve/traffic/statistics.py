"""The figures of a `Profile`, from plain arrays."""

import numpy as np
from numpy.typing import ArrayLike

from optiserve.records.traffic import Spread

_MOST_BINS = 24


def spread_of(lengths: ArrayLike, weights: ArrayLike | None = None) -> Spread | None:
    """Describe lengths in tokens, or return None if there are none."""
    values = np.asarray(lengths)
    if not values.size:
        return None
    weighed = None if weights is None else np.asarray(weights, dtype=np.float64)
    least, most = max(int(values.min()), 1), max(int(values.max()), 1)
    edges = np.unique(np.round(np.geomspace(least, most + 1, _MOST_BINS + 1)))
    counts = np.histogram(np.maximum(values, 1), edges, weights=weighed)[0]
    shares = (counts / counts.sum()).tolist()
    p50, p95, p99 = np.percentile(values, [50, 95, 99], method="inverted_cdf", weights=weighed)
    return Spread(
        mean=float(np.average(values, weights=weighed)),
        p50=float(p50),
        p95=float(p95),
        p99=float(p99),
        max=float(values.max()),
        histogram=list(zip(edges[:-1].tolist(), edges[1:].tolist(), shares, strict=True)),
    )
