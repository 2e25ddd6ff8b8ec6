"""Input past a stated limit is refused at once, with the limit."""

import os
import threading
from pathlib import Path

import pytest

from optiserve.config.dump import dump_config, load_stored
from optiserve.records.errors import InputError
from optiserve.study.loading import load_config
from tests.config.files import load, refusal, study
from tests.report.runs import command

SIZES = "prompt_tokens: 100, output_tokens: 10"
DATA = f"data: {{kind: synthetic_text, {SIZES}}}"


def guidellm(profile, constraints="{kind: max_requests, count: 10}", data=DATA):
    run = f"name: r, profile: {profile}, constraints: {constraints}, {data}"
    return f"benchmark: {{runs: [{{{run}}}]}}"


def bench(args):
    return f"benchmark: {{engine: vllm, runs: [{{name: r, args: {{{args}}}}}]}}"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (f"workload: {{{SIZES}, requests: 900000000}}", "1,000,000"),
        (f"workload: {{{SIZES}, requests: 1e15}}", "1,000,000"),
        (f"workload: {{{SIZES}, load: {{concurrency: 5000000}}}}", "100,000"),
        (f"workload: {{{SIZES}, requests: 8, load: {{rate: 1e8}}}}", "1,000,000"),
        (f"workload: {{{SIZES}, load: {{rate: 50000}}}}", "1,000,000"),
        (f"workload: {{{SIZES}, load: {{rate: 1e-7}}}}", "604,800"),
        ("workload: {prompt_tokens: 1e8, output_tokens: 1}", "20,000,000"),
        ("workload: {prompt_tokens: 1e5, output_tokens: 1, requests: 1e6}", "10,000,000,000"),
        (f"workload: {{{SIZES}, requests: 1e6}}\nbenchmark: {{repeats: 900}}", "20,000,000"),
        ("benchmark: {repeats: 1e6}", "1,000"),
        ("benchmark: {warmup_repeats: 1e12}", "1,000"),
        ("optimization: {trials: 1e8}", "100,000"),
        ("optimization: {budget: 20000h}", "31,536,000 s"),
        ("analysis: {finalist_validation: {rounds: 1e6}}", "100"),
        ("analysis: {finalist_validation: {top_k: 1e6}}", "100"),
        ("execution: {retry: {max_attempts: 1e6}}", "100"),
        ("timeouts: {startup: 1e12}", "2,000,000 s"),
        ("engine: {kind: simulated, gpu: H100, count: 1e5}", "4,096"),
        ("tune: {tp: [1, 1e7]}", "4,096"),
        (guidellm("{kind: concurrent, streams: [1, 1e7]}"), "100,000"),
        (guidellm("{kind: sweep, sweep_size: 1e6}"), "1,000"),
        (guidellm("{kind: synchronous}", "{kind: max_requests, count: 1e9}"), "1,000,000"),
        (guidellm("{kind: synchronous}", "{kind: max_duration, seconds: 9000h}"), "604,800"),
        (guidellm("{kind: poisson, rate: 1e5}", "{kind: max_duration, seconds: 1h}"), "1,000,000"),
        (guidellm("{kind: poisson, rate: 1e-6}"), "604,800"),
        (bench("num_prompts: '1000000000'"), "1,000,000"),
        (bench("random-input-len: 1e9"), "20,000,000"),
        (bench("request-rate: 0.000001"), "604,800"),
        ("server: {model: org/model, ? sc" + ".a" * 2000 + " : 1}", "32 levels"),
        ("server: {model: org/model, sc: '" + "[" * 5000 + "'}", "32 levels"),
        ("env: {LONG: '" + "${MANY}" * 200 + "'}", "10,000,000 characters"),
    ],
    ids=lambda value: value[:70],
)
def test_a_study_past_a_limit_is_refused_with_its_line(tmp_path, monkeypatch, text, limit):
    monkeypatch.setenv("MANY", "x" * 100_000)
    message = refusal(tmp_path, text)
    assert message.startswith("chat.yaml:1: ") and f"limit of {limit}" in message


@pytest.mark.parametrize(
    "text",
    [
        "workload: {prompt_tokens: 8000, output_tokens: 2000, requests: 1e6, load: {rate: 500}}",
        "workload: {prompt_tokens: 1e7, output_tokens: 1000, load: {concurrency: 4}}",
        "optimization: {trials: 100000, budget: 720h}\ntimeouts: {startup: .inf}",
        guidellm("{kind: constant, rate: 1e-6}", "{kind: max_duration, seconds: 10m}"),
        bench("request-rate: .inf, num-prompts: 100000"),
    ],
)
def test_the_heaviest_real_studies_pass(tmp_path, text):
    assert load(tmp_path, text).model == "org/model"


def test_a_stored_study_past_a_limit_still_opens(tmp_path):
    text = dump_config(study(benchmark={"repeats": 777})).replace("777", "777000")
    (tmp_path / "study.yaml").write_text(text)
    assert load_stored(tmp_path / "study.yaml").benchmark.repeats == 777_000


def test_a_mapping_that_holds_itself_is_refused():
    endless = {}
    endless["again"] = endless
    with pytest.raises(InputError, match="limit of 32 levels"):
        study(server={"hf-overrides": endless})


def test_a_device_is_no_dataset(tmp_path):
    assert "is a pipe or a device" in refusal(tmp_path, "workload: {dataset: /dev/zero}")


def test_a_pipe_is_read_if_it_ends_and_refused_if_it_does_not(tmp_path, monkeypatch):
    pipe = tmp_path / "pipe.yaml"
    os.mkfifo(pipe)
    text = f"server: {{model: org/piped}}\nworkload: {{{SIZES}}}\n"
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    assert load_config(pipe).model == "org/piped"
    monkeypatch.setattr("optiserve.config.bounded.MAX_PIPE_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"limit of 0\.2 s for a pipe"):
        load_config(pipe)


PLAN = ("plan", "--model", "Qwen/Qwen3-8B", "--gpu", "H100")
REPLAY = ("replay", "table.csv", "--maximize", "score", "--params", "size")


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ((*PLAN, "--prompt-tokens", 9, "--output-tokens", 9, "--concurrency", 10**7), "100,000"),
        ((*PLAN, "--set", "dp=1000000"), "4,096"),
        ((*PLAN, "--set", "sc=" + "[" * 5000), "32 levels"),
        (("plan", "--model", "endless", "--gpu", "H100"), "64,000,000 bytes"),
        ((*REPLAY, "--seeds", 10**9), "10,000"),
        ((*REPLAY, "--trials", 10**9), "100,000"),
        (("replay", "/dev/zero", "--maximize", "score"), "64,000,000 bytes"),
        (("init", "--model", "Qwen/Qwen3-8B", "--prompt-tokens", 10**12), "20,000,000"),
        (("init", "--from", "/dev/zero"), "1,000,000 bytes"),
        (("init", "--from", f"A={'x' * 900} vllm serve m {'$A ' * 900}"), "100,000 characters"),
        (("init", "--from", "docker run image " + "-c docker run " * 20), "8"),
        (("init", "--from", f"vllm serve m -sc '{'[' * 900}{']' * 900}'"), "32 levels"),
    ],
)
def test_a_command_past_a_limit_is_refused(tmp_path, monkeypatch, arguments, limit):
    monkeypatch.chdir(tmp_path)
    Path("table.csv").write_text("size,score\n1,2\n2,3\n")
    Path("endless").mkdir()
    Path("endless/config.json").symlink_to("/dev/zero")
    with pytest.raises(InputError, match=f"limit of {limit}"):
        command(*arguments)
