"""The one method that a sampler has."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from optiserve.search.history import History
from optiserve.search.space import Point


class Sampler(Protocol):
    exhaustive: bool
    """Its proposals are the whole plan. Otherwise random points follow when they run out."""

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        """Yield points, the most wanted first, until the search takes one.

        The search passes over those that are taken, refused or too large for the free worker.
        All that a sampler knows of the trials comes from `history`, which a resumed study rebuilds.
        """
