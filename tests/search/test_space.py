from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.config.dimension import Dimension
from optiserve.search.axis import Axis
from optiserve.search.space import Space
from tests.search.rig import config_of


def test_the_grid_sorts_flags_then_variables_and_the_last_changes_fastest():
    space = Space(config_of({"b": [2, 1], "a": ["p", "q"]}, tune_env={"A_VAR": [0, 1]}))
    first = [str(space.candidate(point)) for point in islice(space.grid(), 3)]
    assert first == ["a=p b=1 A_VAR=0", "a=p b=1 A_VAR=1", "a=p b=2 A_VAR=0"]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    sizes=st.lists(st.integers(1, 3), min_size=2, max_size=4),
    choices=st.lists(st.integers(0, 11), min_size=4, max_size=4),
)
def test_every_way_through_a_conditional_space_agrees(sizes, choices):
    names = "dcba"
    tune = {names[i]: {"values": list(range(size))} for i, size in enumerate(sizes)}
    for child in range(1, len(sizes)):
        if choices[child] % 3:
            parent = choices[child] % child
            tune[names[child]]["when"] = {names[parent]: choices[child] % sizes[parent]}
    space = Space(config_of(tune))
    rng = np.random.default_rng(0)

    grid = list(space.grid())
    assert len(grid) == len(set(grid)) == space.size
    assert set(space.shuffled(rng)) == set(grid)
    assert {*space.draw(rng, 30), *space.around(grid[0], rng, 30)} <= set(grid)
    for point in grid:
        params = space.candidate(point).params
        assert space.point(space.candidate(point)) == point
        for name, entry in tune.items():
            holds = all(params.get(k) == v for k, v in entry.get("when", {}).items())
            assert (name in params) == holds


@pytest.mark.parametrize(
    ("dimension", "value", "place"),
    [
        ({"values": [16, 64, 256]}, 64, 0.5),
        ({"values": [16, 64, 256]}, 160, 0.75),
        ({"values": [16, 64, 256]}, 100_000, 1.5),
        ({"min": 1, "max": 100, "step": 1, "log": True}, 10, 0.5),
        ({"min": 1, "max": 10_000, "step": 1, "log": True}, 100, 0.5),
        ({"values": ["a", "b"]}, "other", 2),
    ],
)
def test_a_value_has_a_place_on_or_off_the_grid(dimension, value, place):
    assert Axis("flag", Dimension(**dimension)).locate(value) == pytest.approx(place)


@pytest.mark.parametrize("top", [1000, 1_000_000])
def test_a_log_range_is_drawn_evenly_by_magnitude(top):
    space = Space(config_of({"x": {"min": 1, "max": top, "step": 1, "log": True}}, "random", 1))
    points = space.at(np.random.default_rng(0).random((300, 1)))
    median = np.median([space.candidate(point).params["x"] for point in points])
    assert top**0.4 < median < top**0.6
