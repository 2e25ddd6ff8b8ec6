"""Figures over seeds and tables, with their 95% intervals."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from scipy.stats import binomtest

BySeed: TypeAlias = Sequence[Sequence[float]]
"""A row for each table, a column for each seed."""

_RESAMPLES = 2000
_FLOOR = 0.01
"""Keeps one table on which every seed is perfect from making a geometric mean zero."""


def mean(values: BySeed) -> str:
    """The geometric mean over tables of each table's mean over seeds."""
    return _shown(_overall(np.array(values)), _resampled(values, 0))


def ratio(above: BySeed, below: BySeed, *, least: float = 0, most: float = np.inf) -> str:
    estimate = _overall(np.array(above)) / _overall(np.array(below))
    text = _shown(estimate, _resampled(above, 1) / _resampled(below, 2))
    if least == 0 and most == np.inf:
        return text
    target = f"at least {least:g}" if least else f"at most {most:g}"
    return f"{text}  {judged(least <= estimate <= most, target)}"


def share(count: int, total: int) -> str:
    interval = binomtest(count, total).proportion_ci(method="wilson")
    return f"{count / total:.1%} ({interval.low:.1%} to {interval.high:.1%}) of {total}"


def judged(met: bool, target: str) -> str:
    return f"[{'met' if met else 'MISSED'}: {target}]"


def _overall(values: np.ndarray) -> np.ndarray:
    means = np.maximum(values.mean(axis=-1), _FLOOR)
    return np.asarray(np.exp(np.log(means).mean(axis=-1)))


def _resampled(values: BySeed, stream: int) -> np.ndarray:
    """Seeds are drawn again within each table; the tables themselves are taken as given."""
    table = np.array(values)
    picks = np.random.default_rng(stream).integers(table.shape[1], size=(_RESAMPLES, *table.shape))
    return _overall(table[np.arange(len(table))[:, None], picks])


def _shown(estimate: np.ndarray, resamples: np.ndarray) -> str:
    low, high = np.percentile(resamples, [2.5, 97.5])
    return f"{estimate:.2f} ({low:.2f} to {high:.2f})"
