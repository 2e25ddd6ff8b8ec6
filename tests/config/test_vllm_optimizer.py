"""Files that were written for vllm-optimizer."""

import json

import pytest

from optiserve.flags.rendering import render_flags
from tests.config.files import load, refusal, study

EVERY_KEY = """
schema_version: 1
experiment: {name: all_keys-1, output_dir: out, seed: 7}
server: {config: conf/vllm.yaml, max_num_seqs: 8, disable-log-requests: false, dtype: null}
tune:
  attention-backend: {values: [FLASH_ATTN, null]}
  watermark: {min: 1e-3, max: 3e-3, step: 1e-3}
env: {VLLM_LOG_STATS_INTERVAL: 5, SOME_SWITCH: true}
tune_env:
  WORKER_COUNT: {min: 1, max: 4, step: 1}
slo:
benchmark:
  engine: guidellm
  warmup_repeats: 1
  accept_any_request_failures: true
  max_failure_percentage: 400
  adaptive_repeats: {minimum_relative_score: 0.5}
  runs:
    - name: chat
      request_format: /v1/chat/completions
      temperature: "0.5"
      profile: {kind: concurrent, streams: [1, 8]}
      constraints: [{kind: max_duration, seconds: 2m}, {kind: max_errors, count: 3}]
      data: [{kind: synthetic_text, prompt_tokens: 256, output_tokens: 64}]
baseline: {enabled: true}
optimization:
  maximize: tokens_per_second
  sampler: tpe
  trials: 99
  constraints:
    - {metric: time_per_output_token_ms, statistic: p95, max: 0.07 s}
    - {metric: requests_per_second, min: 2 req/s}
analysis:
  drift_threshold: 0.1
  finalist_validation: {top_k: 3, repeats: 6}
  llm_summary: {base_url: "https://llm.example", model: m, api_key_env: KEY}
timeouts: {startup: 15 M, benchmark: null}
logging: {level: debug}
execution:
  mode: local_parallel
  host: localhost
  health_path: /health
  shutdown_grace: 5
  drain_grace: 2.5
  retry: {max_attempts: 2, backoff: 3}
  max_parallel_trials: 2
  gpu_allocation:
    strategy: explicit
    allow_sharing: false
    workers: [{name: w0, devices: [0, 1]}, {name: w1, devices: [2, 3]}]
  ports: {min: 8100, max: 8101}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "conf/weights").mkdir(parents=True)
    native = "model: weights\ntensor_parallel_size: 2\nmax-num-seqs: 99\n"
    (tmp_path / "conf/vllm.yaml").write_text(native)
    return load(tmp_path, EVERY_KEY)


def test_every_key_keeps_its_meaning(config, tmp_path):
    assert config.model == str(tmp_path / "conf/weights")
    assert render_flags(config.server) == ["--max-num-seqs", "8", "--tensor-parallel-size", "2"]
    assert config.env == {"VLLM_LOG_STATS_INTERVAL": "5", "SOME_SWITCH": "True"}
    assert config.space_size == 24 and config.tune["watermark"].value(2) == 0.003
    benchmark = config.benchmark
    assert (benchmark.repeats, benchmark.min_repeats, benchmark.max_failure_percentage) == (
        4,
        2,
        100,
    )
    assert benchmark.runs[0].constraints[0] == {"kind": "max_duration", "seconds": 120.0}
    assert [(each.label, each.min, each.max) for each in config.optimization.constraints] == [
        ("time_per_output_token_ms.p95", None, 70.0),
        ("requests_per_second", 2.0, None),
    ]
    assert (config.timeouts.startup, config.logging.level) == (900, "DEBUG")
    assert config.execution.gpu_allocation.workers[1].devices == ("2", "3")


@pytest.mark.parametrize(
    "words",
    ["nothing is sent", "cold prefix cache", "leaves out the first token", "cut off", "24 points"],
)
def test_a_meaning_that_differs_gets_a_notice(config, words):
    assert sum(words in notice for notice in config.notices) == 1


def test_our_own_files_get_none_of_those_notices():
    assert study(tune={"max-num-seqs": [1, 2]}, optimization={"maximize": "goodput"}).notices == ()


def test_a_latency_is_maximised_if_asked_and_minimised_as_an_objective():
    maximised = study(optimization={"maximize": "time_to_first_token_ms"})
    assert maximised.objectives[0].maximize and "slowest" in maximised.notices[-1]
    objective = {"metric": "time_to_first_token_ms", "percentile": 95}
    (aim,) = study(optimization={"objective": objective}).objectives
    assert (aim.statistic, aim.maximize) == ("p95", False)


def test_parallel_keys_are_not_examined_in_sequential_mode():
    config = study(execution={"ports": {"min": 9, "max": 1}, "max_parallel_trials": "x"})
    assert config.execution.ports is None
    assert "no effect" in config.notices[0]


@pytest.mark.parametrize("metric", ["output_throughput", "request_goodput", "p99.9_ttft_ms"])
def test_raw_metrics_of_vllm_bench_pass(metric):
    config = study(benchmark={"engine": "vllm"}, optimization={"maximize": metric})
    assert config.objectives[0].label == metric


def bench(args):
    return f"benchmark:\n  engine: vllm\n  runs:\n    - name: r\n      args: {json.dumps(args)}"


def test_bench_options_are_brought_to_one_spelling(tmp_path):
    args = {"--num_prompts": 8, "ignore-eos": False, "request-rate=2": True, "goodput": ["ttft:5"]}
    args |= {"extra-body": '{"gone": 1}', "extra_body.a.top_k": "2k", "extra-body.stop+": "x,y"}
    assert load(tmp_path, bench(args)).benchmark.runs[0].args == {
        "num-prompts": 8,
        "request-rate": "2",
        "goodput": ["ttft:5"],
        "extra-body": '{"a": {"top_k": 2000}, "stop": ["x", "y"]}',
    }


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"base_url": "x"}, "set by optiserve"),
        ({"num-prompts": 1, "num_prompts": 2}, "repeats num-prompts"),
        ({"extra-body": "[1]"}, "JSON object"),
        ({"extra-body.n": 2}, "temperature above 0"),
        ({"temperature": 3}, "from 0 to 2"),
    ],
)
def test_bench_options_that_cannot_work_are_refused(tmp_path, args, words):
    assert words in refusal(tmp_path, bench(args))


def test_auto_mode_is_tune_auto_with_three_runs_inside_the_context():
    optimization = {"mode": "auto", "calibration": {"max_concurrency": 16}}
    config = study(
        server={"max-model-len": 1024}, workload=None, slo=None, optimization=optimization
    )
    assert config.auto_tune and config.benchmark.engine == "vllm"
    assert (config.optimization.sampler, config.optimization.trials) == ("tpe", 20)
    assert [
        (r.name, r.workload.prompt_tokens, r.workload.concurrency) for r in config.benchmark.runs
    ] == [
        ("small", 128, 16),
        ("medium", 512, 16),
        ("large", 896, 16),
    ]
