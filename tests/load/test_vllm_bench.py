"""`vllm bench serve`, played by the stand-in."""

import itertools
import json

import pytest

from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind, StepFailed
from tests.load.driver import Driver, serve, statuses, workload


def options_given(standin):
    argv = standin.events("bench")[-1]["argv"]
    flags = itertools.accumulate(argv, lambda flag, word: word if word[:2] == "--" else flag)
    groups = itertools.groupby(zip(flags, argv, strict=True), key=lambda pair: pair[0])
    return {flag: [word for _, word in pairs][1:] for flag, pairs in groups}


def test_the_run_s_own_options_pass_through_and_win(bench, standin):
    args = {
        "num_prompts": 3,
        "random-input-len=20": True,
        "random-output-len": 2,
        "ignore-eos": True,
        "disable-shuffle": False,
        "goodput": ["ttft:900", "e2el:2000"],
        "extra-body.top_k": "5",
        "seed": 100,
    }
    with serve(standin) as url:
        (level,) = bench.run(url, {"args": args}, seed=2**32 + 7).levels
    given = options_given(standin)
    assert statuses(level) == {"ok": 3}
    assert given["--random-input-len"] == ["20"]
    assert given["--ignore-eos"] == []
    assert "--disable-shuffle" not in given
    assert given["--goodput"] == ["ttft:900", "e2el:2000"]
    assert json.loads(*given["--extra-body"]) == {"top_k": 5}
    assert given["--temperature"] == ["0.0"]
    assert given["--seed"] == ["107"]


def test_a_reply_that_the_options_allow_to_be_short_is_no_error(bench, standin):
    args = {"num-prompts": 2, "random-output-len": 8, "extra-body.max_tokens": 2}
    with serve(standin) as url:
        (level,) = bench.run(url, {"args": args}).levels
    assert [(r.status, r.output_tokens) for r in level.requests] == [("ok", 2)] * 2


def test_a_percentile_that_the_study_names_is_reported(standin):
    study = {"optimization": {"constraints": [{"metric": "p90_ttft_ms", "max": 500}]}}
    with Driver("vllm", standin, study=study) as bench, serve(standin) as url:
        (level,) = bench.run(url, workload()).levels
    assert 0 < level.reported["p90_ttft_ms"] <= level.reported["p99_ttft_ms"]


def test_an_unknown_option_is_bad_input(bench, standin):
    with serve(standin) as url, pytest.raises(InputError, match="--num-promts"):
        bench.run(url, {"args": {"num-promts": 3}})


def test_fault_11_a_hung_bench_is_ended_with_its_child_and_blamed(standin):
    with Driver("vllm", standin, STANDIN_FAULTS="hung_bench once") as bench, serve(standin) as url:
        with pytest.raises(StepFailed) as failed:
            bench.run(url, workload(), timeout=2)
        hung = {standin.wait_for(event)["pid"] for event in ("bench", "child")}
        assert not hung & set(standin.survivors())
        assert statuses(bench.run(url, workload()).levels[0]) == {"ok": 8}
    assert failed.value.failure.kind == FailureKind.CLIENT_HUNG


def test_a_crash_is_blamed_on_the_client_with_its_cause(standin):
    bench = Driver("vllm", standin, STANDIN_FAULTS="crashed_bench")
    with bench, serve(standin) as url, pytest.raises(StepFailed, match="told to crash") as failed:
        bench.run(url, workload())
    assert failed.value.failure.kind == FailureKind.CLIENT_FAILED


@pytest.mark.slow
def test_a_dataset_in_the_hub_s_layout_is_loaded_by_its_library(standin, tmp_path):
    folder = tmp_path / "questions"
    folder.mkdir()
    (folder / "train.jsonl").write_text('{"question": "Why is the sky blue?"}\n')
    bench = Driver("vllm", standin, HF_HOME=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")
    with bench, serve(standin) as url:
        bench.run(url, workload(dataset=str(folder), output_tokens=2, requests=1))
        with pytest.raises(InputError, match="Cannot load the dataset nobody/nothing"):
            bench.run(url, workload(dataset="nobody/nothing", output_tokens=2))
    assert [request["prompt"] for request in standin.requests()] == ["Why is the sky blue?"]
