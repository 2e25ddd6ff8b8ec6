"""A finalist's gain over the baseline, with its interval. The launch is the unit of replication."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtri, ndtr

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Gain:
    """0.1 is 10% more of a maximised objective, or a minimised one 1.1 times smaller."""

    finalist: int
    estimate: float
    interval: tuple[float, float] | None
    """None when no candidate was launched twice."""


def gains(
    baseline: Sequence[float], finalists: Mapping[int, Sequence[float]], maximize: bool, tried: int
) -> list[Gain]:
    """Each finalist against the baseline, best first, from one score a launch.

    Two rounds give each candidate one degree of freedom, too few for any interval to be of use,
    so the variance of the log scores is pooled over all candidates. The intervals hold together
    for `tried` finalists (Dunnett's correction), so picking the best does not flatter it.
    """
    sign = 1.0 if maximize else -1.0

    def logs(scores: Sequence[float]) -> list[float]:
        return [sign * math.log(max(score, 1e-12)) for score in scores]

    control = logs(baseline)
    treated = {number: logs(scores) for number, scores in finalists.items()}
    groups = [control, *treated.values()]
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum((value - fmean(group)) ** 2 for group in groups for value in group)

    found = []
    for number, group in treated.items():
        difference = fmean(group) - fmean(control)
        interval = None
        if freedom:
            error = math.sqrt(squares / freedom * (1 / len(group) + 1 / len(control)))
            margin = dunnett_critical(tried, freedom) * error
            interval = (math.expm1(difference - margin), math.expm1(min(difference + margin, 700)))
        found.append(Gain(number, math.expm1(difference), interval))
    return sorted(found, key=lambda gain: -gain.estimate)


@cache
def dunnett_critical(comparisons: int, freedom: int) -> float:
    """The two-sided critical value for groups of one size against one control.

    SciPy's `dunnett` finds it by random sampling; quadrature gives the same verdict every time.
    """
    control, weights = np.polynomial.hermite_e.hermegauss(48)
    weights = weights / weights.sum()
    quantiles = (np.arange(4000) + 0.5) / 4000
    spread = np.sqrt(chdtri(freedom, quantiles) / freedom)[:, np.newaxis]

    def shortfall(critical: float) -> float:
        reach = math.sqrt(2) * critical * spread
        inside = (ndtr(control + reach) - ndtr(control - reach)) ** comparisons
        return float((inside @ weights).mean()) - CONFIDENCE

    return float(brentq(shortfall, 1.0, 100.0))
