from statistics import fmean

import pytest
from optuna.trial import TrialState

from optiserve.records.failure import Failure, FailureKind
from optiserve.report.notices import describe
from tests.search.rig import PLANE, Rules, anywhere, config_of, drive, hill, result_of, search_of

GP = pytest.param("gp", marks=pytest.mark.slow)
LEARNERS = ["auto", "tpe", "nsga2", GP]
SAMPLERS = [*LEARNERS, "random", "grid"]


def limit(sampler, trials):
    return None if sampler in ("grid", "one_at_a_time") else trials


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_six_points_and_four_workers_make_six_launches_and_a_clean_stop(sampler):
    config = config_of({"a": [1, 2, 3], "b": [True, False]}, sampler, limit(sampler, 20))
    search, study = search_of(config)
    search.tell(result_of(search.baseline(), 1.0))
    assert search.planned == 6
    launched = []
    while batch := [trial for _ in range(4) if (trial := search.ask(anywhere))]:
        launched += batch
        for trial in batch:
            search.tell(result_of(trial, float(trial.candidate.params["a"])))

    assert len({trial.candidate.key for trial in launched}) == 6
    assert [trial.number for trial in launched] == [1, 2, 3, 4, 5, 6]
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 7
    assert describe(search.stop_reason) == "every candidate in the space was tried"


def test_optuna_stores_real_names_and_exact_values(tmp_path):
    tune = {
        "gpu-memory-utilization": {"min": 0.8, "max": 0.95, "step": 0.05},
        "compilation-config": [{"mode": 3}],
        "odd": [True, 1],
    }
    config = config_of(tune, server={"gpu-memory-utilization": 0.97}, tune_env={"MY_VAR": [2]})
    search, study = search_of(config, f"sqlite:///{tmp_path}/study.db")
    results = drive(search, lambda params: 2.0, baseline=1.0)

    baseline, *tuned = study.trials
    assert baseline.params == {"gpu-memory-utilization": 0.97}
    assert {trial.params["gpu-memory-utilization"] for trial in tuned} == {0.8, 0.85, 0.9, 0.95}
    assert {trial.params["odd"] for trial in tuned} == {"true", "1"}
    assert tuned[0].params["compilation-config"] == '{"mode": 3}'
    assert results[0].candidate.params["compilation-config"] == {"mode": 3}
    assert results[0].candidate.env == {"MY_VAR": "2"}


@pytest.mark.parametrize("sampler", LEARNERS)
def test_fault_21_a_sampler_leaves_the_half_that_crashes(sampler):
    def formula(params):
        return FailureKind.OUT_OF_MEMORY if params["x"] > 10 else hill(params, top=(7, 6))

    shares = []
    for seed in range(1 if sampler in ("auto", "gp") else 3):
        search, study = search_of(config_of(PLANE, sampler, 30, seed))
        results = drive(search, formula)
        assert len({result.candidate.key for result in results}) == len(results)
        shares.append(fmean(result.state == "pruned" for result in results[10:]))
        for result in results:
            if result.state == "pruned":
                stored = study.trials[result.number]
                assert (stored.state, stored.values) == (TrialState.PRUNED, None)
                assert stored.user_attrs["reason"] == "out of memory: staged"
    assert fmean(shares) < 0.3, "chance gives 0.48"


def test_a_broken_machine_teaches_nothing():
    def second(kind):
        search, study = search_of(config_of(PLANE, "auto", 5))
        search.tell(result_of(search.baseline(), 50.0))
        search.tell(result_of(search.ask(anywhere), kind))
        return search._history.observations[1:], study.trials[1].state

    assert second(FailureKind.WORKER_LOST) == ([], TrialState.FAIL)
    assert second(FailureKind.CRASHED)[0][0].crashed


@pytest.mark.parametrize("sampler", ["auto", "tpe", GP])
def test_the_best_trial_keeps_a_constraint_that_the_optimum_breaks(sampler):
    def formula(params):
        excess = (params["x"] - 9) / 9
        failure = Failure(FailureKind.BROKE_CONSTRAINT, "slow") if excess > 0 else None
        return {"values": [hill(params)], "violations": {"ttft": excess}, "failure": failure}

    search, study = search_of(config_of(PLANE, sampler, 24))
    drive(search, formula)
    (best,) = search.finalists(1)
    assert best.candidate.params["x"] <= 9 and best.score > 94
    assert study.best_trial.value == best.score
    assert "ttft" in study.best_trial.constraints


@pytest.mark.parametrize("sampler", ["auto", "nsga2"])
def test_finalists_come_from_the_front_in_order_of_the_first_objective(sampler):
    objectives = {"objectives": ["output_tokens_per_second", "time_to_first_token_ms"]}
    search, study = search_of(config_of(PLANE, sampler, 20, optimization=objectives))
    results = drive(search, lambda p: [10.0 + p["x"], 10.0 + p["x"] + p["y"]])
    finalists = search.finalists(20)
    assert {one.number for one in finalists} == {trial.number for trial in study.best_trials}
    assert 1 < len(finalists) < len(results)
    assert finalists == sorted(finalists, key=lambda one: -one.score)
    assert search.race(results[0].trial, [0.1], 0) is None


def test_no_server_is_launched_twice_under_another_spelling():
    config = config_of({"seats": [None, 64, 128, 256], "eager": [None, False]})
    search, study = search_of(config, screen=Rules({"seats": 256, "eager": False}))
    results = drive(search, lambda params: 1.0, baseline=1.0)
    assert [result.candidate.params["seats"] for result in results] == [64, 128]
    assert len(study.trials) == 3


def test_with_no_baseline_its_settings_are_an_ordinary_candidate():
    config = config_of({"a": [1, 2]}, server={"a": 1}, baseline={"enabled": False})
    assert len(drive(search_of(config)[0], lambda params: 1.0)) == 2


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random"])
def test_refused_candidates_are_numbered_and_use_no_budget(sampler):
    screen = Rules(refuse=lambda params: params["x"] > 3)
    search, study = search_of(config_of(PLANE, sampler, 6), screen=screen)
    results = drive(search, hill, baseline=50.0)
    refused = search.turned_away()
    assert len(results) == 6 and all(one.candidate.params["x"] <= 3 for one in results)
    assert refused and not any(one.launched for one in refused)
    assert sorted(one.number for one in results + refused) == list(range(1, len(study.trials)))
    assert study.trials[refused[0].number].user_attrs["reason"] == "cannot fit: too large"
    assert search.turned_away() == []


@pytest.mark.parametrize("sampler", ["auto", "random", "grid"])
def test_a_candidate_too_large_for_one_worker_waits_for_another(sampler):
    search, _ = search_of(config_of({"size": [1, 2]}, sampler, limit(sampler, 5)))

    def small(candidate):
        return candidate.params["size"] == 1

    assert search.ask(small).candidate.params == {"size": 1}
    assert search.ask(small) is None and search.stop_reason is None
    assert search.ask(anywhere).candidate.params == {"size": 2}


@pytest.mark.parametrize("sampler", ["auto", "tpe", "nsga2", "random", "one_at_a_time"])
def test_a_huge_space_is_never_listed(sampler):
    tune = {name: {"min": 1, "max": 100_000, "step": 1} for name in "abcd"}
    search, _ = search_of(config_of(tune, sampler, limit(sampler, 12)))
    for _ in range(12):
        trial = search.ask(anywhere)
        search.tell(result_of(trial, float(trial.candidate.params["a"])))
    assert trial.number == 11 and search.planned >= 12


def test_a_huge_space_that_is_all_refused_ends_with_the_reason():
    tune = {name: {"min": 1, "max": 1000, "step": 1} for name in "abcd"}
    search, _ = search_of(config_of(tune, "random", 5), screen=Rules(refuse=lambda params: True))
    assert search.ask(anywhere) is None
    assert describe(search.stop_reason).endswith("could be launched: too large")


@pytest.mark.parametrize("sampler", ["auto", "tpe", "nsga2"])
def test_a_conditional_setting_is_tuned_only_where_it_applies(sampler):
    tune = {
        "mode": ["plain", "draft"],
        "depth": {"min": 1, "max": 8, "step": 1, "when": {"mode": "draft"}},
        "x": [1, 2, 3],
    }
    search, _ = search_of(config_of(tune, sampler, 16))
    results = drive(search, lambda p: 10.0 + p["x"] + p.get("depth", 0))
    for params in (result.candidate.params for result in results):
        assert ("depth" in params) == (params["mode"] == "draft")
    assert search.finalists(1)[0].score >= 19


def test_a_study_with_nothing_to_tune_only_measures_the_baseline():
    search, _ = search_of(config_of({}, "auto", 5))
    assert drive(search, hill, baseline=1.0) == []
    assert (search.planned, search.finalists(2)) == (0, [])


def test_one_at_a_time_sweeps_memory_then_seats_then_tokens_and_keeps_each_best():
    names = ("gpu-memory-utilization", "max-num-seqs", "max-num-batched-tokens")
    tune = dict(zip(names, ([0.8, 0.9], [16, 32, 64], [1024, 2048]), strict=True))
    server = dict(zip(names, (0.8, 16, 1024), strict=True))
    search, _ = search_of(config_of(tune, "one_at_a_time", server=server))
    results = drive(search, lambda p: 100 * p[names[0]] - abs(p[names[1]] - 32), baseline=64.0)
    swept = [tuple(result.candidate.params[name] for name in names) for result in results]
    assert swept == [(0.9, 16, 1024), (0.9, 32, 1024), (0.9, 64, 1024), (0.9, 32, 2048)]
    assert describe(search.stop_reason) == "every setting was swept"


def test_one_at_a_time_keeps_a_curve_clean_when_a_better_result_comes_late():
    config = config_of({"a": [1, 2], "b": [1, 2, 3]}, "one_at_a_time", server={"a": 1, "b": 1})
    search, _ = search_of(config)
    search.tell(result_of(search.baseline(), 1.0))
    slow, begun = search.ask(anywhere), search.ask(anywhere)
    search.tell(result_of(slow, 9.0))
    assert begun.candidate.params == {"a": 1, "b": 2}
    assert search.ask(anywhere).candidate.params == {"a": 1, "b": 3}
