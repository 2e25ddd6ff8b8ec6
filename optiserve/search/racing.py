"""Stop measuring a trial that cannot plausibly reach the finalists."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from optiserve.config.study import StudyConfig
from optiserve.scoring.noise import Noise
from optiserve.search.history import History, utility

_CONTENTION_DIVISOR = 4
"""Two trials are compared if their counts of neighbours differ by at most a quarter."""
_ALLOWED_ERRORS = 0.5
"""The standard errors by which a trial may trail the bar and still be measured again."""


@dataclass(frozen=True)
class EarlyStop:
    """The decision to give a trial no more repeats."""

    lost: str | None = None
    """Why the trial is pruned. Without a reason, it is ranked on the repeats that it has."""


def trails_baseline(config: StudyConfig, scores: Sequence[float], baseline: float | None) -> bool:
    """Return whether `adaptive_repeats` stops a trial: a race against a share of the baseline."""
    benchmark, mean = config.benchmark, fmean(scores)
    if benchmark.adaptive_repeats is None or len(scores) < benchmark.min_repeats:
        return False
    if not baseline or mean <= 0:
        return False
    relative = mean / baseline if config.objectives[0].maximize else baseline / mean
    return relative < benchmark.adaptive_repeats.minimum_relative_score


def lost_race(
    history: History,
    scores: Sequence[float],
    neighbours: int,
    top_k: int,
    rise: Callable[[], float],
) -> str | None:
    """Return why a trial with these repeats so far should stop, or None if it should go on.

    The bar is the last of the `top_k` best complete trials, the baseline among them, plus the
    `rise` in utility that later trials are expected to bring. Only trials measured under like
    contention set it.
    """
    rivals = [
        seen
        for seen in history.scored
        if seen.complete and _like_contention(seen.neighbours, neighbours)
    ]
    if not scores or not rivals:
        return None
    mean = math.fsum(scores) / len(scores)
    *theirs, own = utility(np.array([*(s.values[0] for s in rivals), mean]), history.maximize[0])
    last = np.argsort(theirs)[::-1][:top_k][-1]
    bar = rivals[last]
    noise = Noise.pooled([*(seen.scores for seen in history.scored), scores])
    error = math.sqrt(noise.variance(scores) + noise.variance(bar.scores))
    lead = own + _ALLOWED_ERRORS * error - theirs[last]
    if lead >= 0 and lead >= rise():
        return None
    repeats = "1 repeat" if len(scores) == 1 else f"{len(scores)} repeats"
    rival = "the baseline" if bar.point is None else f"trial {bar.number}"
    standing = f"{mean:.4g} after {repeats}, against {bar.values[0]:.4g} for {rival}"
    if lead >= 0:
        return f"{standing}, and later trials are expected to pass both"
    return f"{standing}, with {math.sqrt(noise.repeat_variance):.1%} noise a repeat"


def _like_contention(theirs: int, ours: int) -> bool:
    """Return whether two trials shared their node with about as many others."""
    return abs(theirs - ours) <= max(theirs, ours) // _CONTENTION_DIVISOR
