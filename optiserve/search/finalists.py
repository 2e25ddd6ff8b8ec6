"""Which trials earn a rerun."""

import numpy as np


def rank_finalists(utilities: np.ndarray) -> list[int]:
    """Row numbers, best first, given a row for each trial and a column for each objective.

    With several objectives only the Pareto front is ranked, by the first objective.
    """
    order = np.lexsort(-utilities.T[::-1]).tolist()
    if utilities.shape[1] == 1:
        return list(order)
    return [row for row in order if not _dominated(utilities[row], utilities)]


def _dominated(own: np.ndarray, others: np.ndarray) -> bool:
    return bool(((others >= own).all(axis=1) & (others > own).any(axis=1)).any())
