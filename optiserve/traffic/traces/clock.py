"""Spreads the arrivals that a coarse clock recorded as simultaneous."""

import numpy as np

from optiserve.traffic.traces.cells import Floats

_LEAST_TIES = 0.01
"""A clock is fine enough if a smaller share of the requests arrive with the one before."""
_JITTER = 0.05
"""A gap is a whole number of ticks if it is within this share of a tick from one."""
_LEAST_ON_TICKS = 0.9
_SHORT_GAP_PERCENTILE = 10
_DECIMAL_TICKS = (60.0, 1.0, 0.1, 0.01)


def tick_of(times: Floats) -> float | None:
    """Return the seconds between the ticks of a coarse clock, given its times in order.

    Requests that truly came together, at moments that keep no beat, give None.
    """
    gaps = np.diff(times)
    steps = gaps[gaps > 0]
    if not len(steps) or len(gaps) - len(steps) < _LEAST_TIES * len(gaps):
        return None
    short = float(np.percentile(steps, _SHORT_GAP_PERCENTILE, method="lower"))
    for guess in (short, float(steps.min()), *_DECIMAL_TICKS):
        ticks = steps / guess
        whole = np.round(ticks)
        is_on_tick = (np.abs(ticks - whole) <= _JITTER) & (whole > 0)
        if is_on_tick.mean() >= _LEAST_ON_TICKS:
            return float(steps[is_on_tick].sum() / whole[is_on_tick].sum())
    return None


def spread(times: Floats, tick: float) -> Floats:
    """Return the times at random moments within their ticks, still in order, always the same."""
    moments = np.random.default_rng(0).uniform(0, tick, len(times))
    moments += times
    moments.sort()
    return moments
