"""Fits the step time, until the simulator gives a real load's requests their real latencies.

A minute of load holds thousands of steps, so it fixes the step time far better than it fixes a
percentile. The arrivals are those that were sent, so the luck of the sample drops out.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from optiserve.records.fit import Fit, ServerModel
from optiserve.simulation.observed import Observed
from optiserve.simulation.server import PARTS, STEP_PARTS, Floats, latencies_of, scaled, simulate

Directions = Sequence[tuple[tuple[str, ...], float]]
"""The ways in which a fit may move: parts that move together, and the deviation of their logarithm
before the load is seen. The first is the speed of the whole step."""
FROM_DATASHEET: Directions = (
    (STEP_PARTS, 0.3),
    (("tokens",), 0.3),
    (("sequences",), 0.6),
    (("cache",), 0.3),
    (("attention",), 0.3),
    (("request",), 0.7),
)
FROM_NOTHING: Directions = tuple((parts, 4 * deviation) for parts, deviation in FROM_DATASHEET)
FROM_A_FIT: Directions = (
    (STEP_PARTS, 0.1),
    (("tokens", "attention"), 0.1),
    (("sequences", "cache"), 0.15),
    (("request",), 0.4),
)

_BLOCKS = 16
"""Requests are compared in so many groups, as a lone one's latency turns on when a step began."""
_NOISE = {"tpot": 0.015, "ttft": 0.06}
"""How closely a good fit gives the mean log latency of a group."""
_NUDGE = -0.03
"""The step in a log factor by which slopes are taken. A slower server might tip into overload."""
_STALE_AFTER = 0.12
"""The slopes are taken again once a log factor has moved this far."""
_MOST_EVALUATIONS, _TOLERANCE = 7, 0.02
"""A fit ends after so many tries, or once one lowers the squared error by less than this share."""
_ROUGHLY, _MOST_ROUGH_STEPS, _FIRST_SLOPE = 0.12, 8, 2.0
"""The whole step is first scaled until the log latency is this near. Latency rises faster than the
step time, because a slower server holds more requests."""
_TAIL = 0.2
"""The slowest requests, by which a fit's corrections are measured."""


def fit_step_time(
    datasheet: ServerModel, observed: Observed, start: Mapping[str, float], directions: Directions
) -> tuple[Fit, dict[str, Floats], dict[str, Floats]]:
    """Return the fit, and the simulated latencies before it and after it.

    `start` holds the factors to begin from. Some request of `observed` must have finished.
    """
    replay = _Replay(datasheet, observed)
    moves = np.array([[part in parts for parts, _ in directions] for part in PARTS], dtype=float)
    deviations = np.array([deviation for _, deviation in directions])
    first = np.log([start.get(part, 1.0) for part in PARTS])
    origin = _roughly_scaled(replay, first, moves[:, 0])
    slopes: list[tuple[Floats, Floats]] = []

    def errors(x: Floats) -> Floats:
        return np.concatenate([replay.errors(origin + moves @ x) / replay.noise, x / deviations])

    def jacobian(x: Floats) -> Floats:
        if not slopes or np.abs(x - slopes[-1][0])[:-1].max() > _STALE_AFTER:
            nudged = [errors(x + _NUDGE * unit) - errors(x) for unit in np.eye(len(x))]
            slopes.append((x.copy(), np.stack(nudged, axis=1) / _NUDGE))
        return slopes[-1][1].copy()

    found = least_squares(
        errors,
        np.zeros(len(directions)),
        jacobian,
        loss="soft_l1",
        f_scale=2.0,
        x_scale=deviations,
        ftol=_TOLERANCE,
        max_nfev=_MOST_EVALUATIONS,
    )
    logs = origin + moves @ found.x
    factors = dict(zip(PARTS, np.exp(logs).tolist(), strict=True))
    by_speed = np.maximum(slopes[-1][1][: len(replay.noise), 0] * replay.noise, 1.0)
    misfit = math.sqrt(np.average((replay.errors(logs) / by_speed) ** 2, weights=replay.noise**-2))
    simulated = replay.latencies(logs)
    corrections = {
        name: _tail_ratio(measured, simulated[name])
        for name, measured in observed.latencies.items()
    }
    fit = Fit(scaled(datasheet, factors), factors, misfit, corrections)
    return fit, replay.latencies(first), simulated


class _Replay:
    """One real load, simulated under any log factors and compared with what was measured."""

    def __init__(self, datasheet: ServerModel, observed: Observed) -> None:
        self._datasheet = datasheet
        self._observed = observed
        self._simulated: dict[bytes, dict[str, Floats]] = {}
        prompts = np.array([each.turns[0].prompt_tokens for each in observed.load.sessions])
        self._blocks: list[tuple[str, np.ndarray]] = []
        """Groups by the time of sending show the load's ups and downs, and those by the length
        of the prompt what a token costs."""
        for name in _NOISE:
            known = np.flatnonzero(np.isfinite(observed.latencies[name]))
            for order in (known, known[np.argsort(prompts[known], kind="stable")]):
                blocks = np.array_split(order, _BLOCKS)
                self._blocks += [(name, block) for block in blocks if len(block)]
        self._blocks = self._blocks or [("e2e", np.isfinite(observed.latencies["e2e"]))]
        self.noise = np.array([_NOISE.get(name, _NOISE["ttft"]) for name, _ in self._blocks])

    def latencies(self, logs: Floats) -> dict[str, Floats]:
        if (key := logs.tobytes()) not in self._simulated:
            server = scaled(self._datasheet, dict(zip(PARTS, np.exp(logs).tolist(), strict=True)))
            self._simulated[key] = latencies_of(simulate(server, self._observed.load)[0])
        return self._simulated[key]

    def ratios(self, logs: Floats, name: str) -> Floats:
        """Return each request's simulated latency over its real one, as a logarithm."""
        return np.asarray(np.log(self.latencies(logs)[name] / self._observed.latencies[name]))

    def errors(self, logs: Floats) -> Floats:
        ratios = {name: np.nan_to_num(self.ratios(logs, name)) for name in (*_NOISE, "e2e")}
        return np.array([ratios[name][block].mean() for name, block in self._blocks])


def _roughly_scaled(replay: _Replay, logs: Floats, whole: Floats) -> Floats:
    """Scale the whole step by the secant method, which finds a card a hundred times slower too."""

    def error(shift: float) -> float:
        ratios = replay.ratios(logs + shift * whole, "e2e")
        known = ratios[np.isfinite(ratios)]
        return float(known.mean()) if known.size else 0.0

    shift, slope, off = 0.0, _FIRST_SLOPE, error(0.0)
    for _ in range(_MOST_ROUGH_STEPS):
        if abs(off) < _ROUGHLY:
            break
        step, before = -off / slope, off
        shift += step
        off = error(shift)
        slope = max((off - before) / step, 1.0)
    return logs + shift * whole


def _tail_ratio(measured: Floats, simulated: Floats) -> float:
    known = np.isfinite(measured) & np.isfinite(simulated)
    if not known.any():
        return 1.0
    count = math.ceil(_TAIL * known.sum())
    real, ours = (np.log(np.sort(each[known])[-count:]).mean() for each in (measured, simulated))
    return math.exp(real - ours)
