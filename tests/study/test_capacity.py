"""Whole simulated studies that are scored at a capacity."""

import re

import pytest

from optiserve.commands.validate import preview
from optiserve.records.failure import FailureKind
from optiserve.records.notices import StopReason
from optiserve.study.loading import parse_config
from tests.studies import result_of, run_here, simulated_study

NO_RERUNS = {"finalist_validation": False}


def capacity_study(folder, **sections):
    """Long prompts stall the answers unless the token budget is small."""
    study = simulated_study(folder, **sections)
    if "server" not in sections:
        study["server"] = {"model": "Qwen/Qwen3-8B"}
    if "workload" not in sections:
        study["workload"] = {"prompt_tokens": 2500, "output_tokens": 24}
    return study | {"slo": sections.get("slo", {"ttft": "1s", "tpot": "25ms"})}


def tuned(run):
    return [r for r in run.searched if r.launched and not r.trial.is_baseline]


def scored(result):
    return [repeat for repeat in result.repeats if repeat.kind == "scored"]


SPACE = {
    "max-num-batched-tokens": [128, 256, 512, 1024, 2048, 4096],
    "gpu-memory-utilization": [0.5, 0.7],
}


@pytest.fixture(scope="module")
def guided(tmp_path_factory):
    study = capacity_study(tmp_path_factory.mktemp("g"), tune=SPACE, optimization={"budget": "1h"})
    return study, run_here(study)


def test_the_simulator_finds_the_peak_and_a_setting_that_gains_nothing_is_left_alone(guided):
    _, run = guided

    assert tuned(run)[0].candidate.params == {"max-num-batched-tokens": 512}
    assert len(tuned(run)) <= 3
    assert run.state.search_end.reason.kind is StopReason.NOTHING_TO_GAIN
    assert (run.state.verdict.outcome, run.state.verdict.winner) == ("better", tuned(run)[0].number)


def test_each_rerun_is_loaded_near_the_capacity_that_it_states(guided):
    _, run = guided

    assert len(run.reruns) >= 4
    for rerun in run.reruns:
        rate = scored(rerun)[-1].levels[0].rate
        assert rate == pytest.approx(rerun.capacity["workload"], rel=0.13)
        assert rerun.score == pytest.approx(0.95 * rerun.capacity["workload"])
        assert rerun.score_error == rerun.estimates["workload"].error > 0


def test_the_price_up_front_is_about_what_the_study_took(guided):
    study, run = guided

    spent = result_of(study)["gpu_seconds"]

    assert spent == pytest.approx(sum(each.seconds for each in (*run.searched, *run.reruns)))
    assert 1 / 1.5 < 60 * preview(parse_config(study)).estimated_gpu_minutes / spent < 1.5


def test_a_warm_start_takes_over_the_fit(guided, tmp_path, monkeypatch):
    """The card is truly slower than its datasheet, so only a fit predicts the first load."""

    def slower(self, step, settings):
        return lambda *work: 1.25 * step.seconds(*work)

    def first_error(name, **optimization):
        study = capacity_study(
            tmp_path / name,
            tune={"block-size": [16]},
            optimization=optimization,
            analysis=NO_RERUNS,
        )
        run = run_here(study)
        agreement = run.baseline.estimates["workload"].agreement
        first = next(each for each in agreement if each.latency == "tpot")
        return run, abs(first.predicted / first.measured - 1)

    monkeypatch.setattr("optiserve.engines.simulated.engine.SimulatedEngine.step_cost", slower)
    cold, cold_error = first_error("cold")
    _, warm_error = first_error("warm", warm_start=str(cold.layout.folder))

    assert warm_error < 0.05 < 0.15 < cold_error


def test_a_study_gets_the_trials_repeats_and_requests_that_it_names(tmp_path):
    study = capacity_study(
        tmp_path,
        tune=SPACE,
        optimization={"trials": 4},
        benchmark={"repeats": 2},
        analysis=NO_RERUNS,
    )
    study["workload"]["requests"] = 70

    run = run_here(study)

    assert len(tuned(run)) == 4
    for result in run.searched:
        assert len(scored(result)) == len(result.scores) == 2
        assert {len(run.levels(result, each)[0].requests) for each in scored(result)} == {70}


def test_latencies_are_compared_at_one_load(tmp_path):
    """Two seats answer fastest, but only because they carry so little."""
    study = capacity_study(
        tmp_path,
        tune={"max-num-seqs": [1, 64]},
        optimization={"objectives": ["end_to_end_latency_ms"]},
        slo={"ttft": "1s", "tpot": "80ms"},
        analysis=NO_RERUNS,
    )

    run = run_here(study)

    rates = {each.levels[0].rate for result in run.searched for each in scored(result)}
    assert rates == {0.8 * run.baseline.capacity["workload"]}
    assert tuned(run)[0].failure.kind is FailureKind.MISSED_SLO
    assert tuned(run)[1].state == "complete"


@pytest.mark.parametrize(("most", "failure"), [("700ms", None), ("50ms", "broke_constraint")])
def test_a_constraint_is_part_of_the_capacity(tmp_path, most, failure):
    limit = {"metric": "end_to_end_latency_ms", "statistic": "p99", "max": most}
    study = capacity_study(
        tmp_path,
        tune={"max-num-seqs": [64]},
        optimization={"constraints": [limit]},
        slo={"ttft": "2s"},
        analysis=NO_RERUNS,
    )

    for result in run_here(study).searched:
        assert (result.failure and result.failure.kind) == failure
        if failure:
            assert "even on an idle server" in result.failure.message
        else:
            assert -0.1 < result.violations["end_to_end_latency_ms.p99"] <= 0


def test_a_rate_far_out_of_reach_still_shows_the_capacity(guided, tmp_path):
    study = capacity_study(tmp_path, tune={"max-num-seqs": [512]}, analysis=NO_RERUNS)
    study["workload"] |= {"requests": 400, "load": {"rate": 60}}

    run = run_here(study)

    carried = float(re.search(r"carries about ([\d.]+) of the 60", run.state.verdict.summary)[1])
    assert carried == pytest.approx(guided[1].baseline.capacity["workload"], rel=0.15)
    assert not run.baseline.capacity


def test_an_slo_that_an_idle_server_misses_ends_the_search_after_a_few_trials(tmp_path):
    slo, search = {"tpot": "2ms"}, {"budget": "10h"}
    run = run_here(capacity_study(tmp_path, slo=slo, tune=SPACE, optimization=search))

    assert run.state.verdict.outcome == "no_result"
    assert len(tuned(run)) == 3


def test_the_price_counts_only_layouts_that_a_worker_can_hold(tmp_path):
    def price(**tune):
        engine = {"kind": "simulated", "gpu": "H100", "count": 2}
        return preview(parse_config(capacity_study(tmp_path, engine=engine, tune=tune))).price

    layouts = {"tensor-parallel-size": [1, 2], "data-parallel-size": [1, 2]}

    assert price(**layouts).launches == price(**{"max-num-seqs": [8, 16]}).launches
