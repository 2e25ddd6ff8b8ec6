"""Where the capacity lies, given every probe so far.

A queue's latency grows as 1 / (1 - rate / saturation), so its reciprocal falls along a straight
line from the idle server's. Each probe therefore points at the rate where its tightest limit is
reached. Real curves bend (a full batch is a cliff), so the length of that step is trusted only
within a factor, which the probes on each side of the capacity share and so learn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optiserve.scoring.noise import probe_noise
from optiserve.scoring.probe import FEWEST_LATENCIES, Floats, Limit, Reading

LONGEST_STEP = math.log(6)
"""No probe points at a capacity more than six times above or below its own rate."""
_BENDS = np.linspace(-3.0, 2.0, 16)
_BEND_WEIGHTS = 1 / (1 + (_BENDS / 0.6) ** 2) ** 1.5
"""Logarithms of the factor by which a probe's step may be off, and their heavy-tailed prior."""
_GRID_MARGIN, _GRID_POINTS = 2.5, 1500
"""The posterior is computed on a grid of log rates that reaches this far past the probes."""
_IDLE_SHARE, _IDLE_FLOOR = 0.2, 0.04
"""An idle latency is taken as at least this share of the probe's, or past the limit, of that."""
_DEEPEST_CUT = 0.25
"""The factor on the rate where the latencies show no way to meet the SLO."""
_STEP_ERROR = 0.35
"""The error of a step, as a share of its length."""
_SLOW_SPELL = 2.5
"""The noise is so much larger if the queue grew but no limit broke, as in a slow spell."""
_BURST_STEP, _BURST_NOISE, _ABANDONED_NOISE = -0.5, 0.4, 2.0
"""A burst's lowest step, which is then halved, and its noise with and without a latency."""
_SHARPNESS, _WRONG_SIDE = 1.2, 1e-3
"""How steeply, per unit of noise, a probe rules out the rates on its wrong side, and to what."""
_TAIL_DEGREES = 6
"""Errors follow Student's t, so that one disturbed probe is outvoted and not averaged in."""


@dataclass(frozen=True)
class Estimate:
    """A capacity in requests a second."""

    rate: float
    error: float
    """Its relative standard deviation."""


def idle_latencies(readings: Sequence[Reading]) -> dict[Limit, float]:
    """Return for each limit the lowest latency that any probe saw, as a multiple of the limit."""
    names = {name for reading in readings for name in reading.best}
    return {name: min(r.best.get(name, math.inf) for r in readings) for name in names}


def estimate_capacity(readings: Sequence[Reading], requests: int | None) -> Estimate:
    """Return the median of the capacity's posterior. `requests` is a fixed size of the probes."""
    idle = idle_latencies(readings)
    origins = [math.log(reading.served) for reading in readings]
    steps = [_step(reading, idle, requests) for reading in readings]
    grid = np.linspace(min(origins) - _GRID_MARGIN, max(origins) + _GRID_MARGIN, _GRID_POINTS)
    sides = {side: np.ones((len(_BENDS), len(grid))) for side in (True, False)}
    for reading, origin, step in zip(readings, origins, steps, strict=True):
        sides[step > 0] *= _likelihood(grid - origin, reading, step)
    density = (_BEND_WEIGHTS @ sides[True]) * (_BEND_WEIGHTS @ sides[False])
    cumulative = np.cumsum(density) - density / 2
    low, median, high = np.interp(np.array([0.16, 0.5, 0.84]) * density.sum(), cumulative, grid)
    return Estimate(math.exp(median), float(high - low) / 2)


def _step(reading: Reading, idle: dict[Limit, float], requests: int | None) -> float:
    """Return the log of the factor from a probe's served rate to the capacity that it suggests."""
    factors = [math.exp(LONGEST_STEP)]
    for name, strain in reading.strain.items():
        # With real text the quickest request may be far from typical, or have no TPOT at all.
        rest = max(idle.get(name, 0.0), _IDLE_SHARE * strain if strain < 1 else _IDLE_FLOOR)
        if rest >= 1:
            factors.append(_DEEPEST_CUT)
        elif strain > rest:
            factors.append((1 - rest) / (1 - rest / strain))
    if requests is not None and reading.latency is not None and not reading.burst:
        # Past this rate so few requests would be a burst, which shows nothing.
        room = requests / ((FEWEST_LATENCIES + 1) * reading.latency * reading.rate)
        factors.append(math.sqrt(room))
    if not reading.stable:
        factors.append(1.0)
    elif not reading.holds and min(factors) > 1:
        # Errors, or misses spread over several limits, fail a probe inside every single limit.
        factors.append(max(reading.attainment, _DEEPEST_CUT))
    return max(math.log(min(factors)), -LONGEST_STEP)


def _likelihood(distances: Floats, reading: Reading, step: float) -> Floats:
    """Return a reading's likelihood, by bend (rows) and log distance to the capacity (columns)."""
    expected = np.exp(_BENDS)[:, None] * step
    noise = probe_noise(reading.judged)
    if not reading.stable and max(reading.strain.values(), default=0.0) < 1:
        noise *= _SLOW_SPELL
    sharpness = _SHARPNESS / noise
    if reading.burst:
        # It measured neither a full server's throughput nor a steady state's latency.
        expected = np.full_like(expected, max(step, _BURST_STEP) / 2)
        noise = _ABANDONED_NOISE if reading.latency is None else _BURST_NOISE
    spread = np.hypot(noise, _STEP_ERROR * expected)
    squares = ((distances - expected) / spread) ** 2
    likelihood = (1 + squares / _TAIL_DEGREES) ** (-(_TAIL_DEGREES + 1) / 2) / spread
    offered = 0.0 if reading.stable else math.log(reading.rate / reading.served)
    wrong_side = (offered - distances if reading.holds else distances - offered) * sharpness
    on_its_side = 1 / (1 + np.exp(np.clip(wrong_side, -50, 50)))
    return np.asarray(likelihood * (on_its_side + _WRONG_SIDE))
