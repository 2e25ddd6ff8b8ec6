"""The samplers that do not look at results."""

from collections.abc import Iterator

import numpy as np

from optiserve.search.history import History
from optiserve.search.samplers.sampler import Sampler
from optiserve.search.space import Point

_DRAWS = 64
"""The random points of one proposal, so that some are left when the first are passed over."""


class GridSampler(Sampler):
    """A sampler of every point in order. Unlike Optuna's own, it never lists the whole grid."""

    exhaustive = True

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        return self._space.grid()


class RandomSampler(Sampler):
    """A sampler that draws uniformly on each axis's own scale, without replacement."""

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        return iter(self._space.draw(rng, _DRAWS))
