"""Item 3: the GPU time after which the peer's pick is, on average, as good as the product's."""

from collections.abc import Sequence

import numpy as np

from benchmarks.one_hour.figures import show
from benchmarks.one_hour.ours import Answer
from benchmarks.one_hour.peer import TRIALS, Pick
from benchmarks.one_hour.references import PRECISION, References
from benchmarks.search_figures import judged, mean

_LEAST_RATIO = 10
_RESAMPLES = 2000


def show_race(ours: Sequence[Answer], peer: Sequence[list[Pick]], references: References) -> None:
    """The peer has caught up when it first comes within the references' precision of us."""
    times = np.unique([pick.gpu_minutes for run in peer for pick in run])
    curves = np.array([_shortfalls(run, times, references) for run in peer])
    ends = np.array([run[-1].gpu_minutes for run in peer])
    shortfalls = np.array([references.shortfall(each.pick) for each in ours])
    costs = np.array([each.gpu_minutes for each in ours])

    def ratio(our_seeds: np.ndarray, its_seeds: np.ndarray) -> tuple[float, bool]:
        level = curves[its_seeds].mean(axis=0) <= shortfalls[our_seeds].mean() + PRECISION
        minutes = times[level.argmax()] if level.any() else ends[its_seeds].mean()
        return float(minutes / costs[our_seeds].mean()), bool(level.any())

    estimate, caught_up = ratio(np.arange(len(ours)), np.arange(len(peer)))
    draw = np.random.default_rng(0).choice
    resamples = [
        ratio(draw(len(ours), len(ours)), draw(len(peer), len(peer)))[0] for _ in range(_RESAMPLES)
    ]
    low, high = np.percentile(resamples, [2.5, 97.5])
    show("our shortfall, %", f"{mean([100 * shortfalls])} after {costs.mean():.0f} GPU-minutes")
    last = f"{mean([100 * curves[:, -1]])} after {ends.mean():.0f} GPU-minutes"
    show(f"the peer's after {TRIALS} trials, %", last)
    text = f"{'' if caught_up else 'more than '}{estimate:.1f} ({low:.1f} to {high:.1f})"
    target = judged(estimate >= _LEAST_RATIO, f"at least {_LEAST_RATIO}")
    show("its time to match ours, over ours", f"{text}  {target}")


def _shortfalls(run: list[Pick], times: np.ndarray, references: References) -> np.ndarray:
    """Return the pick's shortfall at each time. Before the first trial ends, there is no pick."""
    after = np.array([1.0, *(references.shortfall(pick.candidate) for pick in run)])
    return np.asarray(after[np.searchsorted([pick.gpu_minutes for pick in run], times, "right")])
