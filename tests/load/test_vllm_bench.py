"""`vllm bench serve`, played by the stand-in."""

import itertools
import json
import sys

import pytest

from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.load import Tokenizer
from optiserve.study.traffic import study_traffic, traffic_notices
from optiserve.traffic.workload import load_of
from tests.load.driver import Driver, serve, statuses, workload
from tests.traffic.datasets.reading import chat, lines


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


def test_burstiness_reaches_the_tool(bench, standin):
    with serve(standin) as url:
        (level,) = bench.run(url, workload(rate=200, burstiness=0.25)).levels
    assert options_given(standin)["--burstiness"] == ["0.25"]
    assert statuses(level) == {"ok": 8}


@pytest.mark.slow
def test_lengths_that_vary_are_sent_as_drawn(bench, standin):
    sizes = {"prompt_tokens": {"median": 90, "p95": 300}, "output_tokens": {"mean": 6, "stdev": 3}}
    options = workload(1, shared_prefix_tokens=32, **sizes)
    with serve(standin) as url:
        (level,) = bench.run(url, options, seed=5).levels
    drawn = load_of(BenchmarkRun(name="test", **options), 5)
    lengths = [
        (each.turns[0].prompt_tokens, each.turns[0].output_tokens) for each in drawn.sessions
    ]
    assert len(set(lengths)) == 8
    assert [(r.prompt_tokens, r.output_tokens) for r in level.requests] == lengths
    assert [request["cached_tokens"] for request in standin.requests()] == [0] + [32] * 7


def test_of_conversations_the_first_turns_are_sent_and_a_notice_says_so(standin, tmp_path):
    rows = ({"messages": chat(f"Why {n}?", "Because.", "Go on", system="Be brief.")} for n in "abc")
    (path := tmp_path / "talks.jsonl").write_text(lines(*rows))
    options = workload(dataset=str(path), requests=3)
    with Driver("vllm", standin, study=options) as bench, serve(standin) as url:
        bench.run(url, options)
    sent = sorted(request["prompt"] for request in standin.requests())
    assert sent == [f"Be brief.\nWhy {n}?" for n in "abc"]
    (notice,) = traffic_notices(study_traffic(bench.config))
    assert "3 requests used" in notice
    assert "Conversations of which only the first turn is sent: 3." in notice


def test_conversations_that_open_alike_are_not_cut_to_one_prompt(standin, tmp_path):
    rows = ({"messages": chat("Hello", "Hi.", f"Why {n}?")} for n in "abc")
    (path := tmp_path / "talks.jsonl").write_text(lines(*rows))
    bench = Driver("vllm", standin, study=workload(dataset=str(path), output_tokens=4))
    with pytest.raises(InputError, match=r"(?s)cannot send sessions.* 2 of its 3 rows.*guidellm"):
        study_traffic(bench.config)


def test_a_vllm_that_cannot_read_a_file_of_prompts_is_found_before_any_load(standin):
    script = "import sys; 'custom' in sys.argv and sys.exit('ImportError: install vllm[bench]')"
    study, tokenizer = workload(dataset=__file__), Tokenizer(str(standin.model))
    with Driver("vllm", standin, study=study) as whole:
        whole.generator.check(tokenizer)
    lacking = Driver("vllm", standin, command=[sys.executable, "-c", script], study=study)
    with lacking, pytest.raises(InputError, match=r"needs vllm\[bench\] to send a dataset"):
        lacking.generator.check(tokenizer)


SIZES = {"prompt_tokens": 64, "output_tokens": 4}


@pytest.mark.parametrize(
    ("keys", "key", "what"),
    [
        ({"trace": __file__}, "trace", "replay a trace"),
        ({"mix": [{"name": "a", "share": 1, **SIZES}]}, "mix", "send a mix"),
        ({**SIZES, "turns": {"mean": 3, "stdev": 1}}, "turns", "send sessions"),
        ({"dataset": __file__, "think_time": "2s"}, "think_time", "send sessions"),
        ({**SIZES, "shared_prefix_tokens": 8, "prefix_groups": 2}, "prefix_groups", "warm"),
    ],
)
def test_what_the_tool_cannot_send_is_refused_by_name(standin, keys, key, what):
    with pytest.raises(InputError, match=rf"workload\.{key}.*cannot {what}.*engine to guidellm"):
        Driver("vllm", standin, study={"workload": {**keys, "load": {"rate": 1}}})
