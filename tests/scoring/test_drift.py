from dataclasses import replace

import numpy as np
import pytest

from optiserve.scoring.drift import drift, find_drift
from tests.scoring.samples import config_with, launch

CONFIG = config_with(analysis={"finalist_validation": {"rounds": 2}})
STUDIES = 400


def study(rng, noise, repeats, speed=lambda share, is_rerun: 1.0):
    """A baseline and eight equal trials, the luckiest of which is rerun with it twice."""

    def measured(number, place, round=None):
        level = speed(place / 12, round is not None) * np.exp(rng.normal(0, noise / 2))
        scores = (level * np.exp(rng.normal(0, noise, repeats))).tolist()
        return launch(number, np.mean(scores), round, scores=scores, started=place)

    searched = [measured(number, number) for number in range(9)]
    best = max(searched[1:], key=lambda result: result.score).number
    order = [(0, 1), (best, 1), (best, 2), (0, 2)]
    return searched, [measured(n, 9 + place, round) for place, (n, round) in enumerate(order)]


def alarms(*how):
    rng = np.random.default_rng(5)
    return sum(bool(find_drift(CONFIG, *study(rng, *how))) for _ in range(STUDIES)) / STUDIES


def test_the_later_repeats_are_compared_with_the_earlier():
    assert drift([100, 100, 106, 106]) > 0.05
    assert not drift([100, 100, 105, 105]) > 0.05
    assert drift([100, 120, 110]) == drift([100, 150]) == 0


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("noise", [0.02, 0.06, 0.2])
def test_noise_and_the_winners_curse_are_seldom_called_drift(noise, repeats):
    assert alarms(noise, repeats) <= 0.05


@pytest.mark.parametrize(("noise", "repeats"), [(0.02, 3), (0.01, 1)])
def test_a_machine_that_slows_by_a_tenth_is_caught(noise, repeats):
    assert alarms(noise, repeats, lambda share, is_rerun: 1 - 0.1 * is_rerun) >= 0.9
    assert alarms(noise, repeats, lambda share, is_rerun: 1 - 0.1 * share) >= 0.8


def test_a_sure_change_under_the_threshold_is_no_drift():
    rng = np.random.default_rng(0)
    searched, reruns = study(rng, 0.0, 1, lambda share, is_rerun: 1 - 0.04 * is_rerun)
    assert find_drift(CONFIG, searched, reruns) == []
    strict = CONFIG.with_value("analysis.drift_threshold", 0.03)
    assert find_drift(strict, searched, reruns) == [
        "scores moved -4.0% from the search to the reruns"
    ]


def test_drift_across_repeats_is_reported_for_one_launch_or_for_all():
    searched, reruns = study(np.random.default_rng(0), 0.005, 3)
    rising = [0.9, 1.0, 1.1]
    assert find_drift(CONFIG, searched, [replace(reruns[0], scores=rising), *reruns[1:]]) == [
        "baseline, round 1 moved +22.2% across its repeats"
    ]
    warming = [[replace(one, scores=rising) for one in each] for each in (searched, reruns)]
    assert find_drift(CONFIG, *warming) == ["each launch moved about +22.2% across its repeats"]


def test_the_drift_that_earned_a_round_is_reported_even_if_that_round_undid_it():
    searched = [launch(0, 10.0), launch(1, 12.0)]
    speeds = {1: 0.9, 2: 0.9, 3: 1.1}
    reruns = [launch(r.number, r.score * speeds[n], n) for n in speeds for r in searched]
    assert find_drift(CONFIG, searched, reruns) == [
        "scores moved -10.0% from the search to the reruns"
    ]
