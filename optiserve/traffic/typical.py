"""Puts a long load's gaps in an order whose busy spells are neither lucky nor unlucky.

A capacity is set by the few busiest spells of a load, so even thousands of requests place it only
to a few percent. Where gaps are independent, every order of them is as likely as any other, and
the most ordinary one halves the error.
"""

from dataclasses import replace

import numpy as np

from optiserve.records.traffic import Load, Session

_ORDERS = 64
"""So many random orders are compared."""
_UTILIZATIONS = (0.5, 0.8, 0.94)
"""Busy spells are measured by the backlog of a plain queue at these utilizations,"""
_WINDOWS = (6, 24, 96, 384)
"""and by the work that arrives with so many requests in a row, over the time that they take."""


def in_typical_order(load: Load, quantile: float) -> Load:
    """Reorder the gaps between lone requests, so that this quantile of their crowding is usual."""
    gaps = np.diff([0.0, *(session.start for session in load.sessions)])
    lengths = np.array([session.turns[0][:2] for session in load.sessions], dtype=float)
    work = np.cumsum((lengths / lengths.mean(axis=0)).mean(axis=1)) * gaps.mean()
    orders = np.random.default_rng(abs(load.seed)).permuted(np.tile(gaps, (_ORDERS, 1)), axis=1)
    spells = _crowding(orders, work, quantile)
    oddness = ((spells - spells.mean(axis=0)) / (spells.std(axis=0) + 1e-12)) ** 2
    starts = np.cumsum(orders[np.argmin(oddness.sum(axis=1))]).tolist()
    moved = (Session(start, *each[1:]) for start, each in zip(starts, load.sessions, strict=True))
    return replace(load, sessions=tuple(moved))


def _crowding(orders: np.ndarray, work: np.ndarray, quantile: float) -> np.ndarray:
    """Return a row of measures for each order of the gaps. `work` is cumulative, in seconds."""
    times, measures = np.cumsum(orders, axis=1), []
    for utilization in _UTILIZATIONS:
        surplus = utilization * work - times
        measures.append(surplus - np.minimum.accumulate(surplus, axis=1))
    for size in (each for each in _WINDOWS if each < len(work)):
        spans = np.maximum(times[:, size:] - times[:, :-size], 1e-12)
        measures.append((work[size:] - work[:-size]) / spans)
    ranks = [int(quantile * (each.shape[1] - 1)) for each in measures]
    return np.array([np.partition(m, k)[:, k] for m, k in zip(measures, ranks, strict=True)]).T
