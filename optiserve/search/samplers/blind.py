"""The samplers that do not look at results."""

from collections.abc import Iterator

import numpy as np

from optiserve.search.history import History
from optiserve.search.space import Point, Space


class GridSampler:
    """Every point in order. Optuna's own lists the grid, and raises when it is used up."""

    exhaustive = True

    def __init__(self, space: Space) -> None:
        self._space = space

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        return self._space.grid()


class RandomSampler:
    """Uniform on each axis's own scale, without replacement."""

    exhaustive = False

    def __init__(self, space: Space) -> None:
        self._space = space

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        return iter(self._space.draw(rng, 64))
