"""Real GuideLLM against the stand-in."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy import stats

from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.report.notices import describe
from optiserve.scoring.metrics import measured, summarize
from optiserve.scoring.policy import check_failures
from tests.load.driver import Driver, serve, statuses, workload
from tests.processes.test_process import alive, eventually

TEXT = {"kind": "synthetic_text", "prompt_tokens": 48, "output_tokens": 4}


def passed(profile, data=TEXT, **limits):
    fields = {"max_requests": "count", "max_duration": "seconds", "max_errors": "count"}
    constraints = [{"kind": kind, fields[kind]: limit} for kind, limit in limits.items()]
    return {"profile": profile, "constraints": constraints, "data": [data]}


def child_of(driver):
    return driver.generator._child.process


def scheduled(level):
    """When each request was due. How late a busy machine sent it is another matter."""
    return np.sort([request.start - request.dispatch_delay for request in level.requests])


def assert_poisson(arrivals, rate):
    gaps = np.diff(arrivals)
    assert stats.kstest(gaps, "expon", args=(0, 1 / rate)).pvalue > 0.01
    # Senders that each draw the same gaps keep that distribution, but repeat every gap.
    assert abs(stats.spearmanr(gaps[:-1], gaps[1:]).statistic) < 0.2
    assert np.mean(np.diff(np.sort(gaps)) < 1e-6) < 0.2


def test_a_rate_is_one_poisson_stream_from_several_senders(guidellm, standin):
    with serve(standin, "--max-num-seqs", "64") as url:
        result = guidellm.run(url, workload(rate=100, requests=200, output_tokens=2))
    (level,) = result.levels
    (benchmark,) = json.loads(result.files["guidellm.json"])["benchmarks"]
    assert benchmark["scheduler_state"]["num_processes"] == 3
    assert statuses(level) == {"ok": 200}
    assert_poisson(scheduled(level), 100)
    began = benchmark["scheduler_state"]["start_time"]
    origin = benchmark["scheduler_metrics"]["request_start_time"]
    assert origin + scheduled(level)[-1] - began == pytest.approx(200 / 100, abs=1e-3)


@pytest.mark.slow
def test_guidellm_s_own_poisson_profile_is_mended_too(guidellm, standin):
    with serve(standin, "--max-num-seqs", "64") as url:
        options = passed({"kind": "poisson", "rate": 100}, max_requests=300)
        (level,) = guidellm.run(url, options).levels
    # Senders book arrivals ahead, so those near the end may be left unused by a sender that lags.
    assert_poisson(scheduled(level)[:150], 100)


def test_fault_15_requests_cancelled_at_the_deadline_are_cut_off(guidellm, standin):
    with serve(standin, "--max-num-seqs", "16", STANDIN_FAULTS="stall_under_load=21") as url:
        options = passed({"kind": "concurrent", "streams": 16}, max_duration=3)
        levels = guidellm.run(url, options).levels
    metrics = summarize(levels, None)
    assert (metrics.succeeded, metrics.failed, metrics.cut_off) == (20, 0, 16)
    assert metrics.seconds == pytest.approx(3)
    assert check_failures(levels, 0) is None


def test_each_level_has_its_own_prompts_and_a_window_without_warm_up(guidellm, standin):
    profile = {"kind": "concurrent", "streams": [1, 2], "warmup": 0.25, "cooldown": 0.25}
    with serve(standin) as url:
        levels = guidellm.run(url, passed(profile, max_requests=[12, 16])).levels
    assert [(lv.concurrency, len(lv.requests)) for lv in levels] == [(1, 12), (2, 16)]
    assert not any(request["cached_tokens"] for request in standin.requests())
    assert 0 < len(measured(levels[0])) <= 6
    for level in levels:
        assert 0 < level.window[0] < level.window[1] < max(r.end for r in level.requests)
        ours = summarize([level], None).requests_per_second
        assert ours == pytest.approx(level.reported["requests_per_second"], rel=0.02)


@pytest.mark.slow
def test_a_file_is_found_from_the_working_directory_and_is_cold_at_each_level(
    guidellm, standin, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("".join(f"{n} is the number of this line\n" for n in range(6)))
    data = {"kind": "text_file", "path": "prompts.txt"}
    with serve(standin) as url:
        levels = guidellm.run(url, passed({"kind": "concurrent", "streams": [1, 2]}, data)).levels
        guidellm.run(url, passed({"kind": "synchronous"}, data), seed=2)
    sent = standin.requests()
    assert [statuses(level) for level in levels] == [{"ok": 6}] * 2
    assert not any(request["cached_tokens"] for request in sent[:12])
    first, other = ([r["prompt"] for r in part] for part in (sent[:6], sent[12:]))
    assert first != other
    assert sorted(first) == sorted(other)


@pytest.mark.slow
def test_chat_requests_and_conversations_pass_through(guidellm, standin):
    options = passed({"kind": "synchronous"}, {**TEXT, "turns": 2}, max_requests=4)
    with serve(standin) as url:
        (level,) = guidellm.run(url, {**options, "request_format": "/v1/chat/completions"}).levels
    assert statuses(level) == {"ok": 4}
    assert {request["path"] for request in standin.requests()} == {"/v1/chat/completions"}
    assert [request.prompt_tokens for request in level.requests] == [48, 100, 48, 100]


@pytest.mark.slow
def test_think_time_does_not_count_as_sending_late(guidellm, standin):
    options = passed({"kind": "constant", "rate": 20}, {**TEXT, "turns": 2, "delay": 0.5})
    options["constraints"] = [{"kind": "max_duration", "seconds": 3}]
    with serve(standin) as url:
        (level,) = guidellm.run(url, options).levels
    later = [request for request in level.requests if request.prompt_tokens > 48]
    assert {request.dispatch_delay for request in later} == {0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "fewest"),
    [
        ({"kind": "throughput", "max_concurrency": 8}, 1),
        ({"kind": "constant", "rate": [20, 40]}, 2),
        ({"kind": "async", "rate": 40, "rampup_duration": 0.2}, 1),
        ({"kind": "sweep", "sweep_size": 4, "strategy_type": "poisson"}, 4),
        ({"kind": "goodput", "max_probes": 3}, 2),
        ({"kind": "knee", "initial_streams": [1, 2, 4, 8, 16]}, 5),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_every_profile_passes_through(guidellm, standin, profile, fewest):
    with serve(standin) as url:
        levels = guidellm.run(url, passed(profile, max_duration=0.7)).levels
    assert len(levels) >= fewest
    assert check_failures(levels, 0) is None


@pytest.mark.slow
def test_a_trace_is_replayed_at_its_own_times(guidellm, standin, tmp_path):
    rows = [{"timestamp": t, "input_length": 40, "output_length": 3} for t in (0, 0.2, 0.5)]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    data = {"kind": "trace_synthetic", "source": {"kind": "json_file", "path": str(trace)}}
    with serve(standin) as url:
        (level,) = guidellm.run(url, passed({"kind": "replay"}, data)).levels
    assert statuses(level) == {"ok": 3}
    assert np.diff(scheduled(level)) == pytest.approx([0.2, 0.3], abs=1e-3)


@pytest.mark.slow
def test_a_sweep_in_which_all_failed_is_a_result(guidellm, standin):
    with serve(standin, STANDIN_FAULTS="fail_requests") as url:
        levels = guidellm.run(url, passed({"kind": "sweep"}, max_requests=4)).levels
    assert [statuses(level) for level in levels] == [{"error": 4}] * 2


@pytest.mark.slow
def test_a_level_that_ends_before_its_first_request_is_a_result(guidellm, standin):
    with serve(standin) as url:
        options = passed({"kind": "constant", "rate": 0.01}, max_duration=0.2)
        levels = guidellm.run(url, options).levels
    assert "give the run more time" in check_failures(levels, 100).message


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (passed({"kind": "concurent", "streams": 2}, max_requests=2), "concurent"),
        (passed({"kind": "concurrent", "streams": 2, "wramup": 1}, max_requests=2), "wramup"),
        (passed({"kind": "synchronous"}, {"kind": "csv_file", "path": "absent.csv"}), "absent.csv"),
        (workload(dataset="/absent.jsonl"), "absent.jsonl"),
    ],
)
def test_a_refused_option_is_bad_input_and_the_child_stays_warm(guidellm, standin, options, named):
    guidellm.generator.warm()
    pid = child_of(guidellm).pid
    with serve(standin) as url, pytest.raises(InputError, match=named):
        guidellm.run(url, options)
    assert child_of(guidellm).pid == pid
    assert standin.requests() == []


def test_abandoning_keeps_the_records_and_the_warm_child(guidellm, standin):
    def abandon():
        standin.wait_for("request", 10)
        guidellm.generator.abandon()

    guidellm.generator.warm()
    pid = child_of(guidellm).pid
    thread = threading.Thread(target=abandon)
    with serve(standin, STANDIN_FAULTS="stall_under_load=7") as url:
        thread.start()
        result = guidellm.run(url, workload(requests=500))
    thread.join()
    assert result.abandoned
    assert statuses(result.levels[0]) == {"ok": 6, "cut_off": 4}
    assert child_of(guidellm).pid == pid


@pytest.mark.slow
def test_requests_sent_late_bring_a_warning(guidellm, standin):
    profile = {"kind": "constant", "rate": 200, "max_concurrency": 1}
    with serve(standin, STANDIN_TTFT="0.05") as url:
        warnings = guidellm.run(url, passed(profile, max_requests=10)).warnings
    assert any("ms late" in describe(warning) for warning in warnings)


def test_fault_11_a_hung_guidellm_is_ended_with_its_children_and_blamed(guidellm, standin):
    frozen = []

    def freeze():
        standin.wait_for("request")
        frozen.extend(child_of(guidellm).pids())
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)

    thread = threading.Thread(target=freeze)
    with serve(standin, STANDIN_FAULTS="stall_under_load") as url:
        thread.start()
        with pytest.raises(StepFailed) as failed:
            guidellm.run(url, workload(), timeout=4)
    thread.join()
    assert failed.value.failure.kind == FailureKind.CLIENT_HUNG
    assert len(frozen) > 3
    assert not any(map(alive, frozen))


@pytest.mark.slow
def test_the_last_record_survives_a_receiving_thread_that_is_held_up(standin, tmp_path):
    # What a busy machine does now and then, done every time.
    (tmp_path / "sitecustomize.py").write_text("""
import sys, time
if "guidellm.child" in str(sys.orig_argv):
    from guidellm.scheduler.worker_group import WorkerGroupState
    received = WorkerGroupState.received_callback
    def held_up(self, update):
        result = received(self, update)
        time.sleep(0.5 if self.shutdown_event.is_set() else 0)
        return result
    WorkerGroupState.received_callback = held_up
""")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    with Driver("guidellm", standin, environment) as driver, serve(standin) as url:
        options = passed({"kind": "concurrent", "streams": 4}, max_requests=8)
        (level,) = driver.run(url, options).levels
    assert statuses(level) == {"ok": 8}


@pytest.mark.slow
def test_a_killed_guidellm_is_blamed_and_replaced(guidellm, standin):
    def kill():
        standin.wait_for("request")
        os.kill(child_of(guidellm).pid, signal.SIGKILL)

    thread = threading.Thread(target=kill)
    with serve(standin, STANDIN_FAULTS="stall_under_load") as url:
        thread.start()
        with pytest.raises(StepFailed, match="exited with -9") as failed:
            guidellm.run(url, workload())
    thread.join()
    assert failed.value.failure.kind == FailureKind.CLIENT_FAILED
    with serve(standin) as url:
        assert statuses(guidellm.run(url, workload()).levels[0]) == {"ok": 8}


@pytest.mark.slow
def test_no_load_process_or_file_outlives_a_killed_worker(standin, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    worker_code = """
import sys
from tests.load.driver import Driver, workload
from tests.standin.harness import StandIn
with Driver("guidellm", StandIn(sys.argv[1])) as driver:
    print(driver.generator._child.process.pid, flush=True)
    driver.run(sys.argv[2], workload())
"""
    with serve(standin, STANDIN_FAULTS="stall_under_load") as url:
        argv = [sys.executable, "-c", worker_code, str(tmp_path_factory.mktemp("worker")), url]
        environment = {**os.environ, "TMPDIR": str(scratch)}
        root = Path(__file__).parents[2]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env=environment, cwd=root) as worker:
            child = psutil.Process(int(worker.stdout.readline()))
            standin.wait_for("request", 4)
            tree = [child.ppid(), child.pid, *(p.pid for p in child.children(recursive=True))]
            worker.kill()
    assert len(tree) > 4
    assert eventually(lambda: not any(map(alive, tree)))
    assert list(scratch.glob("pymp-*")) == []
