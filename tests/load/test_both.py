"""What must hold through either load generator. GuideLLM is real; the server is the stand-in."""

import json
import statistics
import threading

import pytest

from optiserve.records.events import Progress
from optiserve.records.failure import FailureKind
from optiserve.scoring.metrics import summarize
from optiserve.scoring.policy import check_failures
from tests.load.driver import KEY, serve, statuses, workload


def test_goodput_and_tpot_agree_with_the_tool(either, standin):
    # Two seats for sixteen streams: the first requests meet the TTFT limit and the rest do not.
    with serve(standin, "--max-num-seqs", "2", STANDIN_TPOT="0.01") as url:
        result = either.run(url, workload(16, requests=16, output_tokens=8))
    (level,) = result.levels
    metrics = summarize([level], either.config.slo)
    own = level.reported
    assert (level.concurrency, level.rate, metrics.succeeded) == (16, None, 16)
    assert metrics.met < 16
    assert metrics.goodput == pytest.approx(own["request_goodput"], rel=0.02)
    tpot = own.get("inter_token_latency_ms") or own["mean_tpot_ms"]
    assert metrics.tpot.mean == pytest.approx(tpot, rel=0.02)
    assert {(r.prompt_tokens, r.output_tokens) for r in level.requests} == {(64, 8)}
    assert Progress("measuring", 16, 16) in either.events


def test_the_key_is_sent_and_kept_nowhere(either, standin):
    with serve(standin, "--api-key", KEY) as url:
        refused = either.run(url, workload())
        result = either.run(url, {**workload(), "temperature": 0.5}, api_key=KEY)
    assert statuses(refused.levels[0]) == {"error": 8}
    assert "Unauthorized" in refused.levels[0].requests[0].error
    assert statuses(result.levels[0]) == {"ok": 8}
    assert {(r["model"], r["temperature"]) for r in standin.requests()} == {("served", 0.5)}
    (raw,) = result.files.values()
    assert json.loads(raw)
    assert len(raw) < 150_000
    assert KEY not in raw + either.log + str(standin.events("bench"))


def test_fault_13_a_new_seed_misses_the_cache_and_a_shared_prefix_hits(either, standin):
    def sent(seed, **fields):
        before = len(standin.requests())
        either.run(url, workload(prompt_tokens=96, **fields), seed)
        requests = standin.requests()[before:]
        return {r["prompt"] for r in requests}, sorted(r["cached_tokens"] for r in requests)

    with serve(standin) as url:
        first, cold = sent(1)
        second, still_cold = sent(2)
        again, warm = sent(1)
        prefixed, shared = sent(3, shared_prefix_tokens=64)
    assert len(first | second) == 16
    assert cold == still_cold == [0] * 8
    assert again == first
    assert min(warm) > 0
    assert shared == [0] + [64] * 7
    assert {len(prompt) for prompt in prefixed} == {96}


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ("stream_errors", 2),
        ("stream_errors", 3),
        pytest.param("broken_streams", 3, marks=pytest.mark.slow),
    ],
)
def test_fault_14_broken_streams_are_errors_and_never_goodput(either, standin, fault, failed):
    with serve(standin, "--max-num-seqs", "16", STANDIN_FAULTS=f"{fault}={failed}") as url:
        levels = either.run(url, workload(16, requests=100)).levels
    assert statuses(levels[0]) == {"ok": 100 - failed, "error": failed}
    assert summarize(levels, None).met == 100 - failed
    assert (check_failures(levels, 2) is None) == (failed == 2)


def test_fault_16_tpot_leaves_out_the_first_token(either, standin):
    with serve(standin, STANDIN_TTFT="1", STANDIN_TPOT="0.01", STANDIN_CROWDING="0") as url:
        (level,) = either.run(url, workload(requests=4, output_tokens=11)).levels
    assert min(request.ttft for request in level.requests) >= 1
    # With the first token it would be 100 ms. The margin is for a busy machine.
    assert statistics.median(r.tpot for r in level.requests) == pytest.approx(0.01, abs=0.01)


def test_fault_17_a_run_in_which_all_failed_is_a_result_with_no_score(either, standin):
    with serve(standin, STANDIN_FAULTS="fail_requests") as url:
        levels = either.run(url, workload()).levels
    assert statuses(levels[0]) == {"error": 8}
    assert summarize(levels, either.config.slo).goodput == 0
    failure = check_failures(levels, 100)
    assert failure.kind == FailureKind.FAILED_REQUESTS
    assert "Internal Server Error" in failure.message


@pytest.mark.slow
def test_a_server_that_dies_gives_errors_and_the_client_is_not_blamed(either, standin):
    with serve(standin, STANDIN_FAULTS="die_under_load=3") as url:
        (level,) = either.run(url, workload(1)).levels
    assert statuses(level) == {"ok": 2, "error": 6}


def test_requests_are_spread_over_the_adapters(either, standin):
    with serve(standin, "--lora-modules", "sql=a", "chat=b") as url:
        (level,) = either.run(url, workload(adapters=["sql", "chat"])).levels
    assert statuses(level) == {"ok": 8}
    assert sorted(r["model"] for r in standin.requests()) == ["chat"] * 4 + ["sql"] * 4


@pytest.mark.slow
def test_a_short_dataset_is_sent_as_written_and_then_never_twice(either, standin, tmp_path):
    rows = [
        {"prompt": f"{n} is the number of this question", "output_tokens": n} for n in (2, 3, 4)
    ]
    dataset = tmp_path / "prompts.jsonl"
    dataset.write_text("\n".join(map(json.dumps, rows)))
    with serve(standin) as url:
        (level,) = either.run(url, workload(1, dataset=str(dataset))).levels
        either.run(url, workload(dataset=str(dataset)), seed=2, cache_is_reset=False)
    sent = standin.requests()
    assert statuses(level) == {"ok": 8}
    assert {(r["prompt"], r["max_tokens"]) for r in sent[:3]} == {tuple(r.values()) for r in rows}
    assert [r["cached_tokens"] for r in sent] == [0] * 16


def test_an_abandoned_run_returns_and_the_next_one_is_whole(either, standin):
    def abandon():
        standin.wait_for("request", 6)
        either.generator.abandon()

    thread = threading.Thread(target=abandon)
    with serve(standin, STANDIN_FAULTS="stall_under_load=3") as url:
        thread.start()
        assert either.run(url, workload(requests=100)).abandoned
    thread.join()
    with serve(standin) as url:
        either.generator.abandon()
        result = either.run(url, workload())
    assert not result.abandoned
    assert statuses(result.levels[0]) == {"ok": 8}


@pytest.mark.slow
def test_the_working_directory_is_neither_read_nor_written(either, standin, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / ".env").write_text("GUIDELLM__MAX_CONCURRENCY=0\n")
    monkeypatch.chdir(folder)
    with serve(standin) as url:
        (level,) = either.run(url, workload(rate=200)).levels
    assert (level.rate, level.concurrency, statuses(level)) == (200, None, {"ok": 8})
    assert [path.name for path in folder.iterdir()] == [".env"]
