"""A finalist's gain over the baseline, with its interval. The launch is the unit of replication."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtri, ndtr

from optiserve.scoring.noise import LogVariance, log_score

CONFIDENCE = 0.95
_LARGEST_LOG = 700
"""The exponential of more would overflow."""
_NODES, _QUANTILES = 48, 4000
"""Points of the quadrature over the control's mean, and over the estimated deviation."""


@dataclass(frozen=True)
class Gain:
    """A gain of 0.1 is 10% more of a maximised objective, or a minimised one 1.1 times smaller."""

    finalist: int
    estimate: float
    interval: tuple[float, float] | None
    """This is None if no candidate was launched twice."""


def gains(
    baseline: Sequence[float], finalists: Mapping[int, Sequence[float]], maximize: bool, tried: int
) -> list[Gain]:
    """Compare each finalist with the baseline, best first, from one score a launch.

    Two rounds give each candidate one degree of freedom, too few for any interval to be of use,
    so the variance of the log scores is pooled over all candidates. The intervals hold together
    for `tried` finalists (Dunnett's correction), so picking the best does not flatter it.
    """
    sign = 1.0 if maximize else -1.0
    noise = LogVariance.pooled([baseline, *finalists.values()])
    found = []
    for number, scores in finalists.items():
        difference = sign * (fmean(map(log_score, scores)) - fmean(map(log_score, baseline)))
        interval = None
        if noise.degrees:
            error = math.sqrt(noise.variance * (1 / len(scores) + 1 / len(baseline)))
            margin = dunnett_critical(tried, noise.degrees) * error
            high = min(difference + margin, _LARGEST_LOG)
            interval = (math.expm1(difference - margin), math.expm1(high))
        found.append(Gain(number, math.expm1(difference), interval))
    return sorted(found, key=lambda gain: -gain.estimate)


@cache
def dunnett_critical(comparisons: int, freedom: int) -> float:
    """Return the two-sided critical value for groups of one size against one control.

    SciPy's `dunnett` finds it by random sampling; quadrature gives the same verdict every time.
    """
    control, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    weights = weights / weights.sum()
    quantiles = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    spread = np.sqrt(chdtri(freedom, quantiles) / freedom)[:, np.newaxis]

    def shortfall(critical: float) -> float:
        reach = math.sqrt(2) * critical * spread
        inside = (ndtr(control + reach) - ndtr(control - reach)) ** comparisons
        return float((inside @ weights).mean()) - CONFIDENCE

    return float(brentq(shortfall, 1.0, 100.0))
