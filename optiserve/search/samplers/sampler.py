"""The interface between the search and its samplers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from optiserve.records.notices import Notice, StopReason
from optiserve.search.finalists import Beliefs
from optiserve.search.history import History, Observation
from optiserve.search.space import Point, Space


class Sampler(ABC):
    """A way of choosing points. Only `propose` is required; the rest suits a stateless sampler."""

    exhaustive = False
    """Whether its proposals are the whole plan. If not, random points follow when they run out."""
    when_exhausted = StopReason.SPACE_EXHAUSTED

    def __init__(self, space: Space) -> None:
        self._space = space

    @abstractmethod
    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        """Yield points, the most wanted first, until the search takes one.

        The search passes over those that are taken, refused or too large for the free worker.
        All that a sampler knows of the trials comes from `history`, which a resumed study rebuilds.
        """

    def most_trials(self, possible: int) -> int:
        """Return how many of the `possible` trials it would propose at most."""
        return possible

    def expected_rise(self, history: History, trials: float, rng: np.random.Generator) -> float:
        """Return the utility that so many more trials should add, by which racing lifts its bar."""
        return 0.0

    def reason_to_stop(self, history: History, trials: int | None) -> Notice | None:
        """Return why more trials are unlikely to pay, or None if they may."""
        return None

    def beliefs(self, history: History, trials: Sequence[Observation]) -> Beliefs:
        """Return what these trials are taken to be worth, by which finalists are ranked."""
        return Beliefs(history.utilities(trials)[:, 0], 0.0)

    def state(self) -> dict[str, Any] | None:
        """Return, as JSON values, what a resumed study needs in order to propose the same."""
        return None

    def load_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from what `state` returned in an earlier session."""
