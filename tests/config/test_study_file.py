from pathlib import Path

import pytest

from optiserve.config.dimension import Dimension
from optiserve.config.dump import dump_config, load_stored
from optiserve.config.gpu_fit import gpu_counts
from optiserve.config.identity import study_identity
from optiserve.load.registry import benchmark_timeout
from optiserve.records.candidate import Candidate
from tests.config.files import load, refusal, study


def points(dimension):
    return [dimension.value(index) for index in range(dimension.size)]


def test_the_shortest_study_resolves_every_default(tmp_path):
    config = load(tmp_path, "tune: auto")
    assert (config.experiment.name, config.experiment.seed) == ("chat", None)
    assert config.experiment.output_dir == Path.cwd() / "runs"
    assert (config.slo.ttft, config.slo.attainment) == (0.5, 0.95)
    assert config.benchmark.runs[0].workload.capacity
    assert [each.label for each in config.objectives] == ["goodput"]
    assert (config.optimization.sampler, config.optimization.trials) == ("auto", 30)
    assert config.auto_tune and config.benchmark.racing
    assert config.execution.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("written", "repeats", "least"),
    [
        ({}, 3, 3),
        ({"repeats": 2}, 2, 2),
        ({"min_repeats": 5}, 5, 5),
        ({"adaptive_repeats": {}}, 4, 2),
    ],
)
def test_repeats_and_finalists_follow_each_other(written, repeats, least):
    config = study(benchmark=written)
    assert (config.benchmark.repeats, config.benchmark.min_repeats) == (repeats, least)
    assert config.analysis.finalist_validation.repeats == repeats


@pytest.mark.parametrize(
    ("written", "rounds", "drops"),
    [
        ({}, (2, 4), True),
        ({"rounds": 2}, (2, None), True),
        ({"top_k": 2}, (2, 4), False),
        ({"rounds": 3, "max_rounds": 6}, (3, 6), True),
    ],
)
def test_named_rounds_and_finalists_are_fixed_and_stay_so_when_stored(
    tmp_path, written, rounds, drops
):
    config = study(analysis={"finalist_validation": written})
    (tmp_path / "study.yaml").write_text(dump_config(config))
    for each in (config, load_stored(tmp_path / "study.yaml")):
        reruns = each.analysis.finalist_validation
        assert ((reruns.rounds, reruns.max_rounds), reruns.drop_trailing) == (rounds, drops)


def test_max_rounds_is_at_least_rounds(tmp_path):
    text = "analysis: {finalist_validation: {rounds: 3, max_rounds: 2}}"
    assert "less than `rounds`, which is 3" in refusal(tmp_path, text)


def test_fault_20_a_decimal_range_is_exact_and_inclusive():
    dimension = Dimension(min=0.8, max=0.95, step=0.05)
    assert points(dimension) == [0.8, 0.85, 0.9, 0.95]
    assert (dimension.index(0.85), dimension.index(0.8500000000000001)) == (1, None)


def test_numbers_ascend_and_other_values_keep_their_order_and_type():
    assert points(Dimension(values=[64, 8, 64, 16])) == [8, 16, 64]
    mixed = Dimension(values=[1, 1.0, True, "1", 1])
    assert [mixed.index(value) for value in (1, 1.0, True, "1")] == [0, 1, 2, 3]
    assert not mixed.ordered
    assert points(Dimension(min=16, max=100, log=True)) == [16, 32, 64, 100]


def test_a_trillion_points_are_counted_and_not_listed():
    tune = {f"flag-{n}": {"min": 1, "max": 1000, "step": 1} for n in range(4)}
    assert study(tune=tune, optimization={"trials": 5}).space_size == 10**12


def test_auto_keeps_the_users_entries_and_goes_per_gpu_once_the_count_is_tuned():
    config = study(tune={"auto": True, "max-num-seqs": [1, 2]})
    proposed = {
        "max-num-seqs": Dimension(values=[9]),
        "tensor-parallel-size": Dimension(values=[1, 2]),
    }
    resolved = config.with_tune(proposed)
    assert points(resolved.tune["max-num-seqs"]) == [1, 2]
    assert (config.objectives[0].metric, resolved.objectives[0].metric) == (
        "goodput",
        "goodput_per_gpu",
    )
    assert not resolved.auto_tune


def test_a_run_takes_a_workload_or_its_short_keys(tmp_path):
    config = load(
        tmp_path,
        """
        benchmark:
          runs:
            - {name: a, prompt_tokens: 8, output_tokens: 4, load: capacity}
            - {name: b, workload: {prompt_tokens: 8, output_tokens: 4, load: {concurrency: 64}}}
        """,
    )
    first, second = config.benchmark.runs
    assert first.workload.capacity and second.workload.request_count == 512
    probe = first.at_rate(2.5, 40).workload
    assert (probe.rate, probe.request_count, probe.prompt_tokens) == (2.5, 40, 8)


def test_several_objectives_take_their_natural_direction_and_stop_racing():
    objectives = ["goodput", "time_to_first_token_ms.p99"]
    config = study(optimization={"objectives": objectives, "trials": 9})
    assert [(each.label, each.maximize) for each in config.objectives] == list(
        zip(objectives, [True, False], strict=True)
    )
    assert not config.benchmark.racing


def test_a_json_flag_that_is_tuned_whole_replaces_its_fixed_fields():
    config = study(server={"sc.method": "ngram"}, tune={"speculative-config": [None]})
    assert config.launch(Candidate({"speculative-config": None})).settings == {
        "speculative-config": None
    }


@pytest.mark.parametrize(
    ("profile", "seconds", "expected"),
    [
        ({"kind": "constant", "rate": [1, 2, 3]}, "60s", 180),
        ({"kind": "concurrent", "streams": [1, 8]}, "2m", 240),
        ({"kind": "sweep"}, 60, 600),
        ({"kind": "concurrent", "streams": [1, 8]}, [10, "1m"], 70),
    ],
)
def test_fault_12_the_derived_timeout_covers_all_levels_and_the_start(profile, seconds, expected):
    run = {"name": "r", "profile": profile, "data": [{"kind": "synthetic_text"}]}
    run["constraints"] = [{"kind": "max_duration", "seconds": seconds}]
    config = study(workload=None, benchmark={"runs": [run]})
    assert expected + 90 < benchmark_timeout(config, config.benchmark.runs[0]) < 2 * expected + 200


def test_a_slow_rate_lengthens_the_timeout_and_an_explicit_one_stands():
    config = study()
    assert benchmark_timeout(config, config.benchmark.runs[0].at_rate(0.01, 200)) > 20_000
    assert (
        benchmark_timeout(study(timeouts={"benchmark": "1h30m"}), config.benchmark.runs[0]) == 5400
    )


WORKERS = "execution: {mode: local_parallel, gpu_allocation: {workers: [%s]}}"
TWO_GPUS = WORKERS % "{name: gpu-a, devices: [0, 1]}, {name: gpu-b, devices: [2]}"


def test_a_tuned_size_that_fits_no_worker_is_named_with_its_line(tmp_path):
    assert refusal(tmp_path, f"{TWO_GPUS}\ntune:\n  tp: {{values: [1, 2, 4]}}") == (
        "chat.yaml:3: tensor-parallel-size 4 needs 4 GPUs, but the largest worker (gpu-a) has 2.\n"
        "Give a worker more devices, or remove 4 from the values."
    )


def test_sizes_that_fail_only_together_are_left_out_with_a_notice(tmp_path):
    config = load(tmp_path, f"{TWO_GPUS}\ntune: {{tp: [1, 2], pp: [1, 2]}}")
    assert gpu_counts(config) == {1, 2, 4}
    assert "needs 4 GPUs" in config.notices[0]
    conditional = "tune: {tp: [1, 2], pp: {values: [1, 2], when: {tp: 1}}}"
    assert gpu_counts(load(tmp_path, f"{TWO_GPUS}\n{conditional}")) == {1, 2}


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("optimisation: {trials: 3}", 1, "Did you mean optimization?"),
        ("benchmark:\n  repeats: 2\n  repeets: 3", 3, "Did you mean repeats?"),
        (
            "workload:\n  prompt_tokens: 8\n  output_token: 8",
            3,
            "workload.output_token: unknown key",
        ),
        ("workload:\n  prompt_tokens: 8\n  output_tokens: 8\n  load: peak", 4, "and capacity"),
        ("slo:\n  ttft: 500", 2, "Write 500ms or 500s"),
        ("slo: {ttft: 1s, attainment: 95}", 1, "less than or equal to 1"),
        ("slo:\nworkload: {prompt_tokens: 8, output_tokens: 8, load: capacity}", 2, "Add `slo`"),
        ("optimization:\n  maximize: output_tokens_per_secnd", 2, "mean output_tokens_per_second?"),
        ("optimization:\n  maximize: output_throughput", 2, "benchmark.engine: vllm"),
        ("optimization: {sampler: tpe}", 1, "needs `trials`"),
        ("optimization: {sampler: tep, trials: 3}", 1, "Did you mean tpe?"),
        ("optimization: {trials: true}", 1, "not a number"),
        ("optimization: {objective: {metric: goodput, percentile: 95}}", 1, "no percentiles"),
        ("server:\n  model: org/m\n  tp: 1\n  tensor_parallel_size: 2", 4, "same flag as tp"),
        ("server:\n  model: ./nowhere", 2, "does not exist"),
        ("server:\n  model: org/m\n  gpu-memory-utilization: 90", 3, "such as 0.9"),
        ("server: {model: org/m, max-model-len: 64}", 2, "80 tokens does not fit"),
        ("tune:\n  model: {values: [a, b]}", 2, "cannot be tuned"),
        ("tune:\n  max-num-seqs: 64", 2, "needs `values"),
        ("tune:\n  max-num-seqs: {min: 1, max: 9}", 2, "lacks step"),
        ("tune:\n  max-num-seqs:\n    min: 9\n    max: 1\n    step: 1", 3, "Swap them"),
        ("tune:\n  a: {min: 0, max: 1, step: 1e-9}", 2, "1,000,000 points"),
        ("tune:\n  a: &r {min: 1, max: 999, step: 1}\n  b: *r", 1, "grid of 998,001 points"),
        ("tune:\n  a: [1, 2]\n  b: {values: [1], when: {a: 3}}", 3, "a is never 3"),
        ("tune:\n  a: {values: [1], when: {b: 1}}\n  b: {values: [1], when: {a: 1}}", 2, "circle"),
        ("env:\n  A: [1]", 2, "text or a number"),
        ("experiment: {name: ../../etc}", 1, "cannot name a folder"),
        ("experiment: {name: /tmp/x}", 1, "cannot name a folder"),
        ("experiment: {name: '..'}", 1, "cannot name a folder"),
        ("execution: {vllm_command: 'vllm | tee log'}", 1, "without a shell"),
        (
            "workload: {prompt_tokens: 8, output_tokens: 8, adapters: [sql]}",
            1,
            "no model named sql",
        ),
        (f"server: {{model: org/m, pp: 2}}\n{WORKERS % '{name: a, devices: [0]}'}", 1, "2 GPUs"),
        (f"server: {{model: org/m, pp: 2, dp: 2}}\n{TWO_GPUS}", 1, "4 GPUs"),
        (WORKERS % "{name: a, devices: [0]}, {name: b, devices: [0]}", 1, "also a's"),
        (f"{TWO_GPUS}\nenv: {{CUDA_VISIBLE_DEVICES: '0'}}", 2, "set for each worker"),
    ],
)
def test_a_mistake_is_told_with_its_line_and_remedy(tmp_path, text, line, words):
    message = refusal(tmp_path, text)
    assert message.startswith(f"chat.yaml:{line}: ")
    assert words in message
    assert message.count("chat.yaml") == 1


def test_identity_follows_what_is_measured_and_nothing_else(tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\n")

    def identity(key="first-key", **sections):
        workload = {"dataset": str(prompts)}
        return study_identity(study(server={"api-key": key}, workload=workload, **sections))

    before = identity()
    assert identity("rotated-key", optimization={"trials": 9}, logging={"level": "debug"}) == before
    prompts.write_text("two\n")
    after = identity(slo={"ttft": "2s"})
    assert {name for name in before if before[name] != after[name]} == {"workload", "slo"}
