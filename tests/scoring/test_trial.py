import pytest

from optiserve.records.candidate import Candidate
from optiserve.records.errors import InputError
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.measurement import GpuUsage, Measurement
from optiserve.records.trial import Evidence, SentLoad, Trial
from optiserve.scoring.trial import score_trial
from tests.scoring.samples import config_with, level

WORKLOAD = {"prompt_tokens": 20, "output_tokens": 11, "load": {"concurrency": 4}}
TWO_RUNS = {
    "workload": None,
    "benchmark": {"runs": [{"name": name, "workload": WORKLOAD} for name in "ab"]},
}


def judged(runs, gpus=1, watts=None, failure=None, **sections):
    """`runs` gives each run's repeats, and a repeat is its list of levels."""
    loads = [
        SentLoad(name, "scored", index, index, Measurement(levels, 1.0, gpu=GpuUsage(watts=watts)))
        for name, repeats in runs.items()
        for index, levels in enumerate(repeats)
    ]
    trial = Trial(1, Candidate({"tensor-parallel-size": gpus}))
    return score_trial(config_with(**sections), Evidence(trial, failure, loads=loads))


def test_a_run_scores_its_best_level_that_attains():
    result = judged({"a": [[level(50), level(100), level(300, slow=100)]] * 2})
    assert (result.score, result.scores) == (10.0, [10.0, 10.0])
    assert result.metrics["a"].succeeded == 200


def test_attainment_is_judged_over_the_repeats_together():
    assert judged({"a": [[level(92, slow=8)], [level(100)]]}).scores == [9.2, 10.0]


def test_goodput_over_runs_is_geometric_and_other_metrics_arithmetic():
    runs = {"a": [[level(10)]], "b": [[level(1000)]]}
    assert judged(runs, **TWO_RUNS).score == pytest.approx(10)
    throughput = {"maximize": "requests_per_second"}
    assert judged(runs, optimization=throughput, **TWO_RUNS).score == pytest.approx(50.5)


def test_a_missed_slo_has_no_score_and_names_the_limit():
    result = judged({"a": [[level(60, slow=40), level(80, slow=20)]]})
    assert (result.state, result.score) == ("pruned", None)
    assert "80.0% of requests" in result.failure.message
    assert "slo.ttft (500 ms)" in result.failure.message
    assert result.violations["slo"] == pytest.approx(0.15)


def test_a_broken_constraint_prunes_but_keeps_the_score():
    limit = {"metric": "time_to_first_token_ms", "statistic": "p99", "max": "200ms"}
    result = judged({"a": [[level(97, slow=3)]]}, optimization={"constraints": [limit]})
    assert (result.failure.kind, result.score) == (FailureKind.BROKE_CONSTRAINT, 9.7)
    assert result.violations["time_to_first_token_ms.p99"] == pytest.approx(4.0)


def test_a_crash_after_good_repeats_leaves_no_partial_score():
    result = judged({"a": [[level(100)]]}, failure=Failure(FailureKind.OUT_OF_MEMORY, "CUDA"))
    assert (result.values, result.scores, len(result.repeats)) == ([], [], 1)


def test_profiles_that_choose_their_own_levels_are_scored_by_each_repeats_best():
    first = [level(50, concurrency=2), level(90, concurrency=4)]
    second = [*first[:1], level(110, concurrency=5), level(100, slow=90, concurrency=8)]
    assert judged({"a": [first, second]}).scores == [9.0, 11.0]


def test_goodput_per_gpu_and_per_watt():
    runs = {"a": [[level(100)]]}
    assert judged(runs, gpus=4, optimization={"maximize": "goodput_per_gpu"}).score == 2.5
    assert judged(runs, watts=500, optimization={"maximize": "goodput_per_watt"}).score == 0.02
    with pytest.raises(InputError, match="power draw"):
        judged(runs, optimization={"maximize": "goodput_per_watt"})


def test_a_load_generators_own_figure_can_be_the_objective():
    runs = {"a": [[level(10, reported={"output_throughput": 123.0})]]}
    sections = {"optimization": {"maximize": "output_throughput"}, "benchmark": {"engine": "vllm"}}
    assert judged(runs, **sections).score == 123.0
