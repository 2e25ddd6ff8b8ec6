from itertools import combinations

import pytest
from optuna.trial import TrialState

from optiserve.records.errors import OptiserveError
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.report.notices import describe
from tests.scoring.samples import level
from tests.study.scripted import LAUNCH_SECONDS, Script

NO_RERUNS = {"finalist_validation": False}
BOTH_TWICE = {"finalist_validation": {"top_k": 2, "rounds": 2}}
TWO = {"a": "0", "b": "1"}


def seats(launch):
    return launch.params.get("max-num-seqs", 0)


def by_seats(launch):
    return 100 + 20 * seats(launch)


def tune(*values):
    return {"max-num-seqs": {"values": list(values)}}


def overlap(one, other):
    return one.began < other.ended and other.began < one.ended


def test_baseline_first_and_alone_then_finalists_interleaved_on_one_worker():
    script = Script(by_seats, workers=TWO, analysis=BOTH_TWICE)
    verdict = script.play()
    baseline, *trials = script.launches[:4]
    reruns = [launch for launch in script.launches[4:] if launch.seeds]
    assert (verdict.outcome, verdict.winner, verdict.gain) == ("better", 3, pytest.approx(0.6))
    assert baseline.params == {}
    assert overlap(*trials[:2])
    assert [seats(rerun) for rerun in reruns] == [0, 3, 2, 2, 3, 0]
    assert {rerun.worker for rerun in reruns} == {"a"}
    for alone in (baseline, *reruns):
        assert not any(overlap(alone, other) for other in script.launches if other is not alone)
    assert [result.neighbours for result in script.run.searched[:3]] == [0, 1, 1]


@pytest.mark.parametrize(
    ("apart", "eager", "unmeasured"), [(True, False, [2]), (True, True, []), (False, False, [])]
)
def test_a_finalist_from_another_node_first_warms_the_compile_cache(apart, eager, unmeasured):
    server = {"enforce-eager": eager}
    script = Script(by_seats, workers=TWO, apart=apart, server=server, analysis=BOTH_TWICE)
    script.play()
    assert [seats(launch) for launch in script.launches if not launch.seeds] == unmeasured


def test_repeat_k_has_one_seed_in_every_trial_and_each_round_fresh_ones():
    script = Script(by_seats, analysis=BOTH_TWICE)
    script.play()
    seeds = [tuple(launch.seeds) for launch in script.launches]
    stages = [set(seeds[:4]), set(seeds[4:7]), set(seeds[7:])]
    assert [len(stage) for stage in stages] == [1, 1, 1]
    assert len({seed for stage in stages for seed in stage.pop()}) == 9


def test_a_free_worker_never_waits_for_a_slow_one():
    script = Script(
        by_seats,
        lambda launch: 5000 if seats(launch) == 1 else LAUNCH_SECONDS,
        TWO,
        tune=tune(1, 2, 3, 4, 5),
        analysis=NO_RERUNS,
    )
    script.play()
    slow, *quick = script.launches[1:]
    assert all(launch.ended < slow.ended for launch in quick)
    assert [launch.began for launch in quick[1:]] == [launch.ended for launch in quick[:-1]]


def test_a_trial_goes_to_a_worker_that_fits():
    layouts = {"tensor-parallel-size": {"values": [1, 2]}, **tune(1, 2)}
    script = Script(by_seats, workers={"small": "0", "large": "12"}, tune=layouts)
    script.play()
    wide = [one for one in script.launches if one.params.get("tensor-parallel-size") == 2]
    assert {launch.worker for launch in wide} == {"large"}
    assert len(script.run.searched) == 5
    assert len({rerun.worker for rerun in script.run.reruns}) == 1


def test_drift_is_reported_and_earns_one_more_round():
    script = Script(lambda launch: by_seats(launch) - int(launch.began / 50))
    verdict = script.play()
    assert max(rerun.trial.round for rerun in script.run.reruns) == 3
    assert any("Drift: scores moved -" in note for note in verdict.worded(describe).notes)


def test_a_broken_machine_is_retried_without_blame():
    def start(launch):
        if len(script.launches) == 2:
            raise StepFailed(FailureKind.PORT_IN_USE, "address already in use", 1)
        return LAUNCH_SECONDS

    script = Script(by_seats, start, analysis=NO_RERUNS)
    script.play()
    assert [(r.state, r.attempts) for r in script.run.searched[:2]] == [
        ("complete", 1),
        ("complete", 2),
    ]


def test_optuna_prunes_a_bad_configuration_and_fails_a_broken_machine():
    def start(launch):
        kind = {1: FailureKind.CRASHED, 2: FailureKind.CLIENT_HUNG}.get(seats(launch))
        if kind:
            raise StepFailed(kind, "staged")
        return LAUNCH_SECONDS

    script = Script(by_seats, start, analysis=NO_RERUNS)
    script.play()
    states = [trial.state for trial in script.study.trials]
    assert states == [TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL, TrialState.COMPLETE]
    assert [seats(launch) for launch in script.launches] == [0, 1, 2, 2, 2, 3]


def test_a_lost_workers_trial_runs_elsewhere():
    def start(launch):
        if launch.worker == "b":
            raise StepFailed(FailureKind.WORKER_LOST, "its node is gone")
        return LAUNCH_SECONDS

    script = Script(by_seats, start, TWO)
    assert script.play().outcome == "better"
    assert [(r.state, r.worker) for r in script.run.searched] == [("complete", "a")] * 4


def test_with_no_worker_left_the_study_says_so_and_keeps_its_results():
    def start(launch):
        if launch.params:
            raise StepFailed(FailureKind.GPU_BUSY, "GPU 0 is held by process 7")
        return LAUNCH_SECONDS

    script = Script(by_seats, start, tune=tune(*range(1, 20)))
    with pytest.raises(OptiserveError, match=r"No worker is left.*held by process 7"):
        script.play()
    assert [result.state for result in script.run.searched] == ["complete", *["failed"] * 3]


@pytest.mark.parametrize("workers", [None, TWO], ids=["one-worker", "two-workers"])
@pytest.mark.parametrize("failing", [(1,), (4,), (1, 2, 4, 5)], ids=["first", "last", "most"])
def test_a_fault_of_the_machine_uses_up_no_trial(failing, workers):
    def start(launch):
        if seats(launch) in failing:
            raise StepFailed(FailureKind.GPU_BUSY, "GPU 0 is held by process 7")
        return LAUNCH_SECONDS

    limit = {"sampler": "grid", "trials": 4}
    script = Script(by_seats, start, workers, tune=tune(*range(1, 20)), optimization=limit)
    script.play()
    states = [result.state for result in script.run.searched[1:]]
    assert (states.count("complete"), states.count("failed")) == (4, len(failing))
    assert describe(script.run.state.search_end.reason) == "all 4 trials were used"


def test_a_machine_that_keeps_failing_ends_the_study_and_leaves_it_all_of_its_trials():
    def start(launch):
        if launch.params and broken:
            raise StepFailed(FailureKind.GPU_BUSY, "GPU 0 is held by process 7")
        return LAUNCH_SECONDS

    broken, limit = True, {"sampler": "random", "trials": 4}
    script = Script(by_seats, start, tune=tune(*range(1, 99)), optimization=limit)
    with pytest.raises(OptiserveError, match="No worker is left"):
        script.play()
    broken = False
    script.play()
    states = [result.state for result in script.run.searched[1:]]
    assert states == [*["failed"] * 3, *["complete"] * 4]


def test_a_breach_of_the_failure_policy_ends_the_trial_at_once():
    script = Script(lambda launch: level(99, errors=seats(launch) % 2), analysis=NO_RERUNS)
    script.play()
    assert [len(launch.seeds) for launch in script.launches] == [3, 1, 3, 1]


def test_a_trial_that_can_no_longer_attain_gets_no_more_repeats():
    script = Script(lambda launch: level(100, slow=50 * seats(launch)), tune=tune(1))
    assert script.play().outcome == "keep_baseline"
    assert [len(launch.seeds) for launch in script.launches] == [3, 1]


def test_adaptive_repeats_stop_a_poor_trial_early_and_still_rank_it():
    script = Script(
        lambda launch: 50 if seats(launch) == 1 else 100,
        benchmark={"repeats": 4, "min_repeats": 2, "adaptive_repeats": {}},
        tune=tune(1, 2),
        analysis=NO_RERUNS,
    )
    script.play()
    outcomes = [(result.state, len(result.scores)) for result in script.run.searched]
    assert outcomes == [("complete", 4), ("complete", 2), ("complete", 4)]


def test_warm_ups_are_not_scored():
    script = Script(
        lambda launch: 10 if len(launch.seeds) == 1 else 100,
        benchmark={"warmup_repeats": 1},
        analysis=NO_RERUNS,
    )
    script.play()
    assert script.run.searched[0].scores == [10.0] * 3


@pytest.mark.parametrize(("budget", "finalists"), [(3000, 2), (1000, 1), (500, 0)])
def test_a_budget_holds_with_time_kept_for_the_finalists(budget, finalists):
    optimization = {"sampler": "random", "budget": budget}
    space = tune(*range(1, 99))
    script = Script(by_seats, tune=space, optimization=optimization, analysis=BOTH_TWICE)
    verdict = script.play()
    assert 0.7 * budget < script.clock.now() <= budget
    assert len({rerun.number for rerun in script.run.reruns} - {0}) == finalists
    assert verdict.outcome == ("better" if finalists else "inconclusive")


def slow_start(seconds, *numbers):
    """Those launches, counted from 1, take this long to start."""
    count = iter(range(1, 1000))
    return lambda launch: seconds if next(count) in numbers else LAUNCH_SECONDS


def test_a_trial_that_would_overrun_the_budget_is_cut_and_blames_nothing():
    script = Script(by_seats, slow_start(355, 2), optimization={"budget": 500})
    verdict = script.play()
    cut = script.run.searched[1]
    assert script.clock.now() <= 500
    assert (cut.state, cut.failure.kind, cut.attempts) == ("failed", FailureKind.OUT_OF_TIME, 1)
    assert script.study.trials[1].state == TrialState.FAIL
    assert verdict.summary == "Keep the baseline: no tuned trial ended inside the budget."


def test_a_baseline_is_measured_whole_however_short_the_budget_and_names_one_that_would_do():
    script = Script(by_seats, optimization={"budget": 60})
    verdict = script.play()
    assert [len(result.scores) for result in script.run.searched] == [3]
    assert "no time for a tuned trial. Raise it to 15m or more" in verdict.worded(describe).notes[0]
    assert Script(by_seats, optimization={"budget": "15m"}).play().outcome == "better"


@pytest.mark.parametrize(("slow", "round_", "outcome"), [(4, 1, "inconclusive"), (6, 2, "better")])
def test_a_rerun_that_the_budget_cuts_does_not_count_against_its_finalist(slow, round_, outcome):
    seconds = 1000 - 130 * (slow - 1) - 15
    script = Script(
        by_seats, slow_start(seconds, slow), tune=tune(3), optimization={"budget": 1000}
    )
    verdict = script.play()
    assert script.clock.now() <= 1000
    assert script.run.reruns[-1].out_of_time
    assert (verdict.outcome, verdict.winner) == (outcome, 1)
    assert verdict.worded(describe).notes == [
        f"The budget ran out in round {round_} of the finalists."
    ]


def test_a_fixed_rate_that_the_baseline_serves_whole_earns_the_advice_to_search_the_load():
    verdict = Script(lambda launch: level(100, rate=10.0)).play()
    assert verdict.outcome == "keep_baseline"
    assert any("load: capacity" in note for note in verdict.worded(describe).notes)


def test_fault_22_six_points_four_workers_twenty_trials():
    script = Script(
        by_seats,
        workers={name: name for name in "0123"},
        tune=tune(1, 2, 3, 4, 5, 6),
        optimization={"sampler": "tpe", "trials": 20},
        analysis=NO_RERUNS,
    )
    script.play()
    assert sorted(map(seats, script.launches)) == [0, 1, 2, 3, 4, 5, 6]
    assert script.run.state.status == "completed"
    for one, other in combinations(script.launches, 2):
        assert one.worker != other.worker or not overlap(one, other)


def test_a_search_that_lost_its_only_large_worker_says_so_and_stays_open():
    def start(launch):
        if launch.worker == "large":
            raise StepFailed(FailureKind.GPU_BUSY, "GPU 1 is held by process 7")
        return LAUNCH_SECONDS

    layouts = {"tensor-parallel-size": {"values": [1, 2]}, **tune(1, 2, 3, 4, 5)}
    script = Script(by_seats, start, {"small": "0", "large": "12"}, tune=layouts)
    verdict = script.play()
    assert len(script.run.searched) < 11
    assert any("cut short" in note for note in verdict.worded(describe).notes)
    assert script.run.state.search_end is None


def test_a_latency_objective_earns_no_advice_to_search_the_load():
    latency = {"metric": "time_to_first_token_ms", "statistic": "p95", "maximize": False}
    optimization = {"objectives": [latency, "goodput"]}
    verdict = Script(lambda launch: level(100, rate=10.0), optimization=optimization).play()
    assert verdict.outcome == "keep_baseline"
    assert verdict.worded(describe).notes == []
