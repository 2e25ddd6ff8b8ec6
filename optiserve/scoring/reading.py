"""What one real load says of a server's capacity, through a simulator that is fitted to it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from optiserve.config.study import StudyConfig
from optiserve.records.fit import Agreement, CapacityEstimate, Fit
from optiserve.records.request import Request
from optiserve.scoring.capacity import LoadCurve
from optiserve.scoring.long_load import LongLoad, Outcome, long_enough
from optiserve.simulation.observed import Observed
from optiserve.simulation.server import Floats
from optiserve.traffic.source import TYPICAL_PACE
from optiserve.traffic.workload import Traffic

LEAST_ERROR = 0.007
"""The relative error of a capacity whose fit is perfect: a simulated load is a sample too."""
_BY_DISTANCE, _BY_DISTANCE_AND_MISFIT = 0.12, 4.0
"""The error for each unit of log distance from the real load to the capacity, which grows where the
fit is poor."""
_BY_EMPTINESS = 0.05
"""The error for each unit by which the real server never got as full as it is at its capacity."""
_BY_CORRECTION = 0.5
"""So much of what a fit's corrections do to the capacity counts as error."""
_FURTHEST = 1.5
"""Distances count up to this logarithm."""
_GUESS_REQUESTS, _FIRST_GUESS = 300, 4.0
"""With no like server, a load of this size finds about where the capacity is, from this rate."""


@dataclass(frozen=True)
class Expectation:
    """About where a server's capacity lies, and how long its requests take there."""

    rate: float
    latency: float
    pace: float
    """The seconds that a reply takes for each token."""

    @property
    def in_flight(self) -> float:
        return self.rate * self.latency

    @classmethod
    def of(cls, estimate: CapacityEstimate) -> "Expectation":
        return cls(estimate.rate, estimate.latency, estimate.pace)


@dataclass(frozen=True)
class Capacity(Expectation):
    """The capacity of a fitted server."""

    outcome: Outcome
    """A simulated load just under it, or the lightest one if it is 0."""
    curve: LoadCurve

    def just_over(self, corrections: Mapping[str, float]) -> Outcome:
        """Return the lightest load past the capacity that was simulated in finding it."""
        over = (rate for rate in self.curve.outcomes if rate > self.rate)
        return self.curve.at(min(over, default=self.outcome.rate)).corrected(corrections)


def capacity_of(
    config: StudyConfig,
    traffic: Traffic,
    fit: Fit,
    seed: int,
    near: Expectation | None = None,
    *,
    rough: bool = False,
) -> Capacity:
    """Read a fit's capacity from a long load. `near` is that of a like server, as a start."""
    if near is None or not near.rate:
        near = first_guess(config, traffic, fit, seed)
        if not near.rate and rough:
            return near
    requests = long_enough(traffic, near.in_flight, rough=rough)
    load = near.curve.load if isinstance(near, Capacity) else None
    if load is None or (load.requests, load.seed) != (requests, seed):
        load = LongLoad(traffic, requests, seed, near.pace)
    return _read(config, fit, load, near.rate or _FIRST_GUESS / _GUESS_REQUESTS, rough=rough)


def first_guess(config: StudyConfig, traffic: Traffic, fit: Fit, seed: int) -> Capacity:
    """Read a fit's capacity from a short load, which flatters it."""
    return _read(config, fit, LongLoad(traffic, _GUESS_REQUESTS, seed, TYPICAL_PACE), _FIRST_GUESS)


def _read(
    config: StudyConfig, fit: Fit, load: LongLoad, guess: float, *, rough: bool = False
) -> Capacity:
    curve = LoadCurve(config, fit.server, load)
    rate, outcome = curve.capacity(guess, fit.corrections, rough=rough)
    latency = outcome.latency or TYPICAL_PACE * outcome.output_tokens
    return Capacity(rate, latency, latency / outcome.output_tokens, outcome, curve)


def error_of(capacity: Capacity, fit: Fit, rate: float, peak: float) -> float:
    """Return a capacity's relative standard error, given the real load that its fit rests on.

    That load had this `rate`, and at most `peak` requests in flight.
    """

    def distance(other: float) -> float:
        both = capacity.rate and other
        return min(abs(math.log(other / capacity.rate)), _FURTHEST) if both else _FURTHEST

    uncorrected = capacity.curve.capacity(capacity.rate or rate)[0]
    return math.hypot(
        LEAST_ERROR,
        fit.misfit,
        (_BY_DISTANCE + _BY_DISTANCE_AND_MISFIT * fit.misfit) * distance(rate),
        _BY_EMPTINESS * math.log(max(capacity.in_flight / max(peak, 1.0), 1.0)),
        _BY_CORRECTION * distance(uncorrected),
    )


def peak_in_flight(requests: Sequence[Request]) -> int:
    """Return the most requests that were in the server at once."""
    starts = np.sort([request.start for request in requests])
    ends = np.sort([request.end for request in requests])
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts)).max())


def agreement(
    rate: float, observed: Observed, before: Mapping[str, Floats], after: Mapping[str, Floats]
) -> Iterator[Agreement]:
    """Yield the real TTFT and TPOT beside the simulator's, from before the fit and after it."""
    for name in ("ttft", "tpot"):
        series = np.array([observed.latencies[name], before[name], after[name]])
        known = series[:, np.isfinite(series).all(axis=0)]
        for percentile in (50, 95) if known.size else ():
            figures = (1000 * np.percentile(known, percentile, axis=1)).tolist()
            yield Agreement(rate, name, f"p{percentile}", *figures)
