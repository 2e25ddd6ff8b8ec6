"""Which trials earn a rerun."""

import math
from typing import NamedTuple

import numpy as np

from optiserve.scoring.gain import SMALLEST_GAIN
from optiserve.scoring.noise import Noise
from optiserve.search.history import History, Observation
from optiserve.search.space import Space

PRICE_OF_A_CHANGE = SMALLEST_GAIN
"""A setting must gain this share to be worth leaving the baseline's value."""


class Beliefs(NamedTuple):
    """The utilities of some trials, and the standard error of a difference between two."""

    utilities: np.ndarray
    error: float


def rank_finalists(history: History) -> list[Observation]:
    """Return the complete tuned trials, best first; with several objectives, their Pareto front.

    Racing bets that better trials will follow. If none did, so that a trial it stopped clearly
    beats every complete one, that trial is ranked after all: the reruns will measure it in full.
    """
    trials = [seen for seen in history.observations if seen.feasible]
    utilities = history.utilities(trials)
    order = np.lexsort(-utilities.T[::-1]).tolist()
    ranked = [row for row in order if trials[row].complete and trials[row].point is not None]
    if len(history.maximize) > 1:
        tuned = utilities[ranked]
        return [trials[row] for row in ranked if not _dominated(utilities[row], tuned)]
    leader = next((row for row in order if trials[row].complete), None)
    if leader is not None and leader != order[0]:
        noise = Noise.pooled(seen.scores for seen in trials)
        error = math.sqrt(sum(noise.variance(trials[row].scores) for row in (leader, order[0])))
        if utilities[order[0], 0] - utilities[leader, 0] > error:
            ranked.insert(0, order[0])
    return [trials[row] for row in ranked]


def least_change_first(
    ranked: list[Observation], space: Space, beliefs: Beliefs
) -> list[Observation]:
    """Rank finalists again with a price on each changed setting.

    One that only adds changes to a better one's is left out, or noise in the reruns might pick it.
    One that leads such a simpler finalist by less than a standard error comes after it.
    """
    changes = [space.changes(seen.point or ()).items() for seen in ranked]
    worth = beliefs.utilities - PRICE_OF_A_CHANGE * np.array([*map(len, changes)])
    kept: list[int] = []
    for row in np.argsort(-worth, kind="stable").tolist():
        if any(changes[better] < changes[row] for better in kept if changes[better]):
            continue
        unproven = (
            place
            for place, other in enumerate(kept)
            if changes[row] and changes[row] < changes[other]
            if beliefs.utilities[other] - beliefs.utilities[row] < beliefs.error
        )
        kept.insert(next(unproven, len(kept)), row)
    return [ranked[row] for row in kept]


def _dominated(own: np.ndarray, others: np.ndarray) -> bool:
    return bool(((others >= own).all(axis=1) & (others > own).any(axis=1)).any())
