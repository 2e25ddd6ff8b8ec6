from collections import Counter

import pytest

from optiserve.records.failure import FailureKind, StepFailed
from optiserve.report.notices import describe
from tests.scoring.samples import level
from tests.study.scripted import LAUNCH_SECONDS, REPEAT_SECONDS, Script

MANY = {"max-num-seqs": {"values": list(range(1, 99))}}


def seats(launch):
    return launch.params.get("max-num-seqs", 0)


def scripted(scores, start=lambda launch: LAUNCH_SECONDS, **validation):
    """Each candidate, from the baseline on, scores its list launch by launch. The last repeats."""

    def serve(launch):
        own = scores[seats(launch)]
        earlier = sum(seats(other) == seats(launch) for other in script.launches) - 1
        return own[min(earlier, len(own) - 1)]

    script = Script(
        serve,
        start,
        tune={"max-num-seqs": {"values": list(range(1, len(scores)))}},
        benchmark={"repeats": 1},
        analysis={"finalist_validation": validation},
    )
    return script


def reruns(script):
    return Counter(rerun.number for rerun in script.run.reruns)


CLOSE = [[100, 99, 101, 100], [106, 105, 107, 106]]


@pytest.mark.parametrize(
    ("scores", "validation", "rounds", "outcome"),
    [
        ([[100, 99, 101], [150, 149, 151]], {}, 2, "better"),
        ([[100, 99, 101], [102, 100, 99]], {}, 2, "keep_baseline"),
        (CLOSE, {}, 3, "better"),
        ([[100, 96, 104, 97, 103], [105, 109, 101, 108, 102]], {}, 4, "inconclusive"),
        (CLOSE, {"rounds": 2}, 2, "inconclusive"),
        (CLOSE, {"rounds": 5}, 5, "better"),
    ],
)
def test_the_rounds_fit_the_question_unless_they_are_named(scores, validation, rounds, outcome):
    script = scripted(scores, **validation)
    assert script.play().outcome == outcome
    assert reruns(script) == {0: rounds, 1: rounds}


@pytest.mark.parametrize(
    ("runner_up", "validation", "launches"),
    [
        ([120], {}, 0),
        ([149], {}, 2),
        ([149, 130], {}, 1),
        ([120], {"top_k": 2}, 1),
        ([120], {"top_k": 2, "rounds": 2}, 2),
    ],
)
def test_a_runner_up_is_rerun_while_it_can_matter(runner_up, validation, launches):
    script = scripted([[100], [150], runner_up], **validation)
    assert script.play().winner == 1
    assert reruns(script) == Counter({0: 2, 1: 2, 2: launches})


def test_a_dropped_runner_up_stands_in_for_a_leader_that_crashes():
    def start(launch):
        if seats(launch) == 1 and len(script.launches) > 3:
            raise StepFailed(FailureKind.CRASHED, "staged")
        return LAUNCH_SECONDS

    script = scripted([[100], [150], [120]], start)
    verdict = script.play()
    assert (verdict.outcome, verdict.winner) == ("better", 2)
    assert reruns(script) == {0: 3, 1: 1, 2: 2}


@pytest.mark.parametrize("kept", range(7))
def test_reruns_that_stopped_anywhere_go_on_to_the_same_verdict(kept):
    scores = {0: [100, 99, 101, 100], 1: [106, 105, 107, 106], 2: [105, 95]}

    def serve(launch):
        rounds = sum(rerun.number == seats(launch) for rerun in script.run.reruns)
        return scores[seats(launch)][rounds + (len(script.run.searched) == 3)]

    script = Script(serve, tune={"max-num-seqs": {"values": [1, 2]}}, benchmark={"repeats": 1})
    verdict, whole = script.play(), [rerun.trial for rerun in script.run.reruns]
    assert len(whole) == 7
    del script.run.reruns[kept:]
    assert script.play() == verdict
    assert [rerun.trial for rerun in script.run.reruns] == whole


@pytest.mark.parametrize(
    ("minutes", "launch_seconds", "cold_seconds", "trials"),
    [(60, 270, 150, 7), (40, 180, 150, 7), (21, 180, 150, 1), (24, 180, 330, 1)],
)
def test_a_budget_keeps_two_rounds_and_little_more(minutes, launch_seconds, cold_seconds, trials):
    def start(launch):
        return launch_seconds - 3 * REPEAT_SECONDS + cold_seconds * (len(script.launches) == 1)

    script = Script(
        lambda launch: 130 + seats(launch) if launch.params else 100,
        start,
        tune=MANY,
        optimization={"sampler": "random", "budget": 60 * minutes},
    )
    assert script.play().outcome == "better"
    assert reruns(script)[0] == 2
    assert len(script.run.searched) - 1 >= trials
    assert 0 <= 60 * minutes - script.clock.now() < 1.5 * launch_seconds


def test_a_small_lead_keeps_time_for_a_third_round():
    def serve(launch):
        done = sum(r.trial.is_baseline != bool(launch.params) for r in script.run.reruns)
        return CLOSE[bool(launch.params)][done + (script.run.state.search_end is not None)]

    limits = {"sampler": "random", "budget": 2000}
    script = Script(serve, tune=MANY, optimization=limits, benchmark={"repeats": 1})
    assert script.play().outcome == "better"
    assert reruns(script)[0] == 3


def test_more_named_rounds_than_the_budget_holds_still_leave_an_interval():
    script = Script(
        lambda launch: 100 + 50 * bool(launch.params),
        tune=MANY,
        optimization={"sampler": "random", "budget": 900},
        analysis={"finalist_validation": {"rounds": 5}},
    )
    verdict = script.play()
    assert verdict.outcome == "better"
    assert "no time for round 3" in verdict.worded(describe).notes[0]


def test_layouts_that_no_worker_ever_fitted_end_the_search_plainly():
    layouts = {"tensor-parallel-size": {"values": [1, 2]}, "data-parallel-size": {"values": [1, 2]}}
    script = Script(lambda launch: level(100), workers={"pair": "01"}, tune=layouts)
    assert script.play().notices == []
    assert "fits a worker" in describe(script.run.state.search_end.reason)
