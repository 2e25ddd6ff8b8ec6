"""Translation between Optuna's parameters and the points of a `Space`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from optiserve.config.dimension import Dimension, is_number
from optiserve.search.axis import INACTIVE
from optiserve.search.space import Point, Space

_RESOLUTION = 4001
"""A continuous range, or one with more steps, is searched at this many evenly spaced values."""


class Encoding:
    """A space as one integer parameter for each axis, which holds the point's index on it."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.distributions: dict[str, BaseDistribution] = {
            axis.name: IntDistribution(INACTIVE, axis.size - 1) for axis in space.axes
        }

    def params(self, point: Point) -> dict[str, Any]:
        return dict(zip(self.distributions, point, strict=True))

    def point(self, params: Mapping[str, Any]) -> Point | None:
        """Return the point of a trial's parameters, or None if they do not name one."""
        return tuple(params[name] for name in self.distributions) if params else None


class GridEncoding(Encoding):
    """Any Optuna distributions as a space. A number off the grid counts as the nearest on it."""

    def __init__(self, distributions: Mapping[str, BaseDistribution]) -> None:
        self.distributions = {name: distributions[name] for name in sorted(distributions)}
        self._grids = {name: _grid(name, shape) for name, shape in self.distributions.items()}
        self._numbers = {
            name: np.array(grid) for name, grid in self._grids.items() if _ordered(grid)
        }
        self.space = Space(
            {
                name: Dimension(values=tuple(grid), log=getattr(distributions[name], "log", False))
                if name in self._numbers
                else Dimension(values=tuple(map(str, range(len(grid)))))
                for name, grid in self._grids.items()
            }
        )

    def params(self, point: Point) -> dict[str, Any]:
        return {name: self._grids[name][index] for name, index in super().params(point).items()}

    def point(self, params: Mapping[str, Any]) -> Point | None:
        indices = []
        for name, grid in self._grids.items():
            if name in self._numbers and is_number(params.get(name)):
                indices.append(int(np.abs(self._numbers[name] - params[name]).argmin()))
            elif name in params and params[name] in grid:
                indices.append(grid.index(params[name]))
            else:
                return None
        return tuple(indices)


def _ordered(values: list[Any]) -> bool:
    return all(is_number(value) and math.isfinite(value) for value in values)


def _grid(name: str, shape: BaseDistribution) -> list[Any]:
    """Return the values that are searched, in ascending order if they are all numbers."""
    if isinstance(shape, CategoricalDistribution):
        choices: list[Any] = list(shape.choices)
        return sorted(set(choices)) if _ordered(choices) else choices
    if not isinstance(shape, IntDistribution | FloatDistribution):
        raise TypeError(
            f"search_space[{name!r}] is {shape!r}, which is not an Optuna distribution.\n"
            "Give an IntDistribution, a FloatDistribution or a CategoricalDistribution."
        )
    values = (np.geomspace if shape.log else np.linspace)(shape.low, shape.high, _RESOLUTION)
    if shape.step is not None:
        steps = round((shape.high - shape.low) / shape.step)
        taken = range(steps + 1) if steps < _RESOLUTION else (values - shape.low) / shape.step
        values = shape.low + np.round(taken) * shape.step
    kind = int if isinstance(shape, IntDistribution) else float
    return [kind(value) for value in np.unique(values.clip(shape.low, shape.high))]
