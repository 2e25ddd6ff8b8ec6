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
from optiserve.scoring.probe import FEWEST_LATENCIES, Floats, Reading

LONGEST_STEP = math.log(6)
_BENDS = np.linspace(-3.0, 2.0, 16)
"""Logarithms of the factor by which a probe's step may be off."""
_BEND_WEIGHTS = 1 / (1 + (_BENDS / 0.6) ** 2) ** 1.5


@dataclass(frozen=True)
class Estimate:
    rate: float
    error: float
    """One standard deviation, relative."""


def idle_latencies(readings: Sequence[Reading]) -> dict[str, float]:
    """For each limit, the lowest latency that any probe saw, as a multiple of the limit."""
    names = {name for reading in readings for name in reading.best}
    return {name: min(r.best.get(name, math.inf) for r in readings) for name in names}


def estimate_capacity(readings: Sequence[Reading], requests: int | None) -> Estimate:
    """The median of the capacity's posterior. `requests` is the size that probes are held to."""
    idle = idle_latencies(readings)
    origins = [math.log(reading.served) for reading in readings]
    steps = [_step(reading, idle, requests) for reading in readings]
    grid = np.linspace(min(origins) - 2.5, max(origins) + 2.5, 1500)
    sides = {side: np.ones((len(_BENDS), len(grid))) for side in (True, False)}
    for reading, origin, step in zip(readings, origins, steps, strict=True):
        sides[step > 0] *= _likelihood(grid - origin, reading, step)
    density = (_BEND_WEIGHTS @ sides[True]) * (_BEND_WEIGHTS @ sides[False])
    cumulative = np.cumsum(density) - density / 2
    low, median, high = np.interp(np.array([0.16, 0.5, 0.84]) * density.sum(), cumulative, grid)
    return Estimate(math.exp(median), float(high - low) / 2)


def _step(reading: Reading, idle: dict[str, float], requests: int | None) -> float:
    """The log of the factor from the rate that a probe served to the capacity that it suggests."""
    factors = [math.exp(LONGEST_STEP)]
    for name, strain in reading.strain.items():
        # With real text the quickest request may be far from typical, or have no TPOT at all.
        rest = max(idle.get(name, 0.0), 0.2 * strain if strain < 1 else 0.04)
        if rest >= 1:
            factors.append(0.25)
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
        factors.append(max(reading.attainment, 0.25))
    return max(math.log(min(factors)), -LONGEST_STEP)


def _likelihood(distances: Floats, reading: Reading, step: float) -> Floats:
    """Of this reading, for each bend (rows) and each log distance to the capacity (columns)."""
    expected = np.exp(_BENDS)[:, None] * step
    noise = probe_noise(reading.judged)
    if not reading.stable and max(reading.strain.values()) < 1:
        # A queue that seemed to grow, yet broke no limit, may only have had a slow spell.
        noise *= 2.5
    sharpness = 1.2 / noise
    if reading.burst:
        # It measured neither a full server's throughput nor a steady state's latency.
        expected = np.full_like(expected, max(step, -0.5) / 2)
        noise = 2.0 if reading.latency is None else 0.4
    spread = np.hypot(noise, 0.35 * expected)
    # Heavy tails, so that one disturbed probe is outvoted and not averaged in.
    likelihood = (1 + ((distances - expected) / spread) ** 2 / 6) ** -3.5 / spread
    offered = 0.0 if reading.stable else math.log(reading.rate / reading.served)
    wrong_side = (offered - distances if reading.holds else distances - offered) * sharpness
    on_its_side = 1 / (1 + np.exp(np.clip(wrong_side, -50, 50)))
    return np.asarray(likelihood * (on_its_side + 1e-3))
