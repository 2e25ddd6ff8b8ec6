"""Servers that misbehave, as real processes. No limit here is short enough to end a wait: a
failure that went unnoticed would run into the test's own timeout."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from optiserve.processes.process import Process
from optiserve.records.candidate import Candidate
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.machine import Slot
from optiserve.records.measurement import Backlog
from tests.engines.vllm.rig import rig, study_of
from tests.standin.harness import StandIn

PATIENT = {"startup": "15m", "benchmark": "15m"}


def failure_of(step, *arguments):
    with pytest.raises(StepFailed) as caught:
        step(*arguments)
    return caught.value.failure


def test_fault_01_a_dead_servers_engine_is_ended_and_a_stranger_is_not(standin, tmp_path):
    stranger = StandIn(tmp_path / "stranger")
    with stranger.serve(), rig(study_of(standin, "stubborn_engine")) as r:
        r.launch()
        os.kill(standin.launches()[0]["pid"], signal.SIGKILL)
        failure = failure_of(r.engine.measure, r.run, 0)
        assert failure.kind is FailureKind.CRASHED
        assert "signal 9" in failure.message
        assert standin.survivors() == []
        r.launch(seed=1)
        assert len(stranger.survivors()) == 2


def test_a_server_that_ignores_sigterm_is_gone_when_stop_returns(standin):
    with rig(study_of(standin, "stubborn_server; stubborn_engine")) as r:
        r.launch()
        assert len(standin.survivors()) == 2
        r.engine.stop()
        assert standin.survivors() == []


def test_fault_04_a_stranger_on_the_port_gets_no_load_and_no_signal(standin, tmp_path):
    stranger = StandIn(tmp_path / "stranger")
    with stranger.serve() as url:
        taken = int(url.rpartition(":")[2])
        with rig(study_of(standin), Slot("w", ports=(taken, 0))) as r:
            assert r.launch().port != taken
            r.engine.measure(r.run, 0)
        with rig(study_of(standin, server={"port": taken})) as r:
            failure = failure_of(r.launch)
        assert failure.kind is FailureKind.PORT_IN_USE
        assert str(taken) in failure.message
        assert stranger.events("request") == []
        assert len(stranger.survivors()) == 2


def test_fault_04_a_stranger_that_takes_the_port_during_the_start_is_sent_nothing(standin):
    with rig(study_of(standin, "slow_start=1.5")) as r, ThreadPoolExecutor() as pool:
        launch = pool.submit(failure_of, r.launch)
        port = standin.wait_for("launch")["port"]
        with socket.create_server(("127.0.0.1", port)) as stranger:
            stranger.settimeout(0.1)
            received = []
            while not launch.done():
                try:
                    with stranger.accept()[0] as connection:
                        received.append(connection.recv(1024))
                except TimeoutError:
                    pass
    assert set(received) == {b""}
    assert launch.result().kind is FailureKind.PORT_IN_USE
    assert str(port) in launch.result().message


def test_fault_05_a_lost_port_race_blames_the_machine_and_the_next_launch_works(standin):
    with rig(study_of(standin, "address_in_use once")) as r:
        failure = failure_of(r.launch)
        assert failure.kind is FailureKind.PORT_IN_USE
        assert failure.kind.blames_machine
        assert r.launch().kv_cache_tokens == 65536


@pytest.mark.parametrize(
    ("fault", "settings", "kind", "quote"),
    [
        ("crash=KeyError: 'lm_head'", {}, FailureKind.CRASHED, "KeyError: 'lm_head'"),
        ("oom_at_start", {}, FailureKind.OUT_OF_MEMORY, "No available memory"),
        (
            "",
            {"max-num-seqs": 64, "max-num-batched-tokens": 32},
            FailureKind.INVALID_ARGUMENT,
            "max_num_batched_tokens (32)",
        ),
    ],
)
def test_fault_08_an_early_exit_quotes_its_cause(standin, fault, settings, kind, quote):
    with rig(study_of(standin, fault, timeouts=PATIENT)) as r:
        failure = failure_of(r.launch, Candidate(settings))
        assert standin.survivors() == []
    assert (failure.kind, quote in failure.message) == (kind, True)


def test_fault_08_an_exit_in_mid_benchmark_quotes_its_cause(standin):
    with rig(study_of(standin, "crash_under_load=5", timeouts=PATIENT)) as r:
        r.launch()
        failure = failure_of(r.engine.measure, r.run, 0)
    assert failure.kind is FailureKind.CRASHED
    assert "illegal memory access" in failure.message


def test_fault_08_a_death_is_noticed_even_if_the_client_never_returns(standin):
    with rig(study_of(standin, "hung_bench", timeouts=PATIENT)) as r, ThreadPoolExecutor() as pool:
        r.launch()
        measure = pool.submit(failure_of, r.engine.measure, r.run, 0)
        standin.wait_for("child")
        os.kill(standin.launches()[0]["pid"], signal.SIGKILL)
        assert measure.result().kind is FailureKind.CRASHED


def test_fault_09_a_healthy_server_that_generates_nothing_gets_no_benchmark(standin):
    with rig(study_of(standin, "no_generation", timeouts={"startup": 4})) as r:
        assert failure_of(r.launch).kind is FailureKind.NO_GENERATION
    assert [request["max_tokens"] for request in standin.events("request")] == [1]
    assert standin.events("bench") == []


def test_fault_10_running_out_of_memory_under_load_gives_no_measurement(standin):
    with rig(study_of(standin, "oom_under_load=8")) as r:
        r.launch()
        failure = failure_of(r.engine.measure, r.run, 0)
    assert failure.kind is FailureKind.OUT_OF_MEMORY
    assert "CUDA out of memory" in failure.message


@pytest.mark.parametrize("server", [{}, {"disable-log-stats": True}])
def test_fault_13_the_same_prompts_again_meet_a_cold_cache(standin, server):
    with rig(study_of(standin, server=server)) as r:
        r.launch()
        measurements = [r.engine.measure(r.run, 7) for _ in range(2)]
    requests = standin.requests()
    assert (len(requests), len({request["prompt"] for request in requests})) == (16, 8)
    assert {request["cached_tokens"] for request in requests} == {0}
    assert [m.counters and m.counters.prefix_hits for m in measurements] == [
        None if server else 0
    ] * 2


def test_fault_13_a_prefix_shared_inside_one_run_still_hits(standin):
    workload = {"prompt_tokens": 96, "shared_prefix_tokens": 64, "output_tokens": 4, "requests": 8}
    with rig(study_of(standin, workload={**workload, "load": {"concurrency": 2}})) as r:
        r.launch()
        hits = [r.engine.measure(r.run, 7).counters.prefix_hits for _ in range(2)]
    assert hits == [7 * 64, 7 * 64]


@pytest.mark.parametrize(
    ("fault", "quote"), [("stuck_cache", "reset its prefix cache"), ("never_drains", "drain_grace")]
)
def test_a_server_that_cannot_be_made_cold_is_not_measured(standin, fault, quote):
    with rig(study_of(standin, fault, execution={"drain_grace": 0.2})) as r:
        r.launch()
        failure = failure_of(r.engine.measure, r.run, 0)
    assert (failure.kind, quote in failure.message) == (FailureKind.STALLED, True)
    assert standin.requests() == []


@pytest.mark.slow
@pytest.mark.parametrize("server", [{}, {"disable-log-stats": True}])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [("hung_bench", FailureKind.CLIENT_HUNG), ("stall_under_load", FailureKind.STALLED)],
)
def test_a_timeout_is_blamed_on_whoever_hung(standin, server, fault, kind):
    with rig(study_of(standin, fault, server=server, timeouts={"benchmark": 4})) as r:
        r.launch()
        assert failure_of(r.engine.measure, r.run, 0).kind is kind


@pytest.mark.slow
@pytest.mark.parametrize("server", [{}, {"disable-log-stats": True}])
def test_a_timeout_on_a_server_that_is_merely_slow_says_so(standin, server):
    workload = {
        "prompt_tokens": 8,
        "output_tokens": 64,
        "requests": 900,
        "load": {"concurrency": 2},
    }
    with rig(study_of(standin, server=server, workload=workload, timeouts={"benchmark": 4})) as r:
        r.launch()
        failure = failure_of(r.engine.measure, r.run, 0)
    assert (failure.kind, "timeouts.benchmark" in failure.message) == (FailureKind.STALLED, True)


def test_a_start_that_takes_too_long_is_ended(standin):
    with rig(study_of(standin, "slow_start", timeouts={"startup": 0.5})) as r:
        assert failure_of(r.launch).kind is FailureKind.STARTUP_TIMEOUT
        assert standin.survivors() == []


def test_a_hopeless_probe_ends_early_and_the_server_serves_the_next(standin):
    flood = {
        "prompt_tokens": 8,
        "output_tokens": 999,
        "requests": 5000,
        "load": {"concurrency": 32},
    }
    with rig(study_of(standin, timeouts=PATIENT)) as r:
        r.launch()
        run = study_of(standin, workload=flood).benchmark.runs[0]
        probe = r.engine.measure(run, 0, Backlog(waiting=8))
        assert probe.abandoned
        assert probe.counters.waiting_peak > 8
        after = r.engine.measure(r.run, 1, Backlog(waiting=8))
    assert not after.abandoned
    assert [request.status for request in after.levels[0].requests] == ["ok"] * 8


@pytest.mark.parametrize(("fault", "event"), [("slow_start", "engine"), ("hung_bench", "child")])
def test_stop_ends_a_running_step_without_blaming_the_configuration(standin, fault, event):
    with rig(study_of(standin, fault, timeouts=PATIENT)) as r:
        stopper = threading.Thread(target=lambda: (standin.wait_for(event), r.engine.stop()))
        stopper.start()
        failure = failure_of(lambda: (r.launch(), r.engine.measure(r.run, 0)))
        stopper.join()
        assert failure.kind.blames_machine
        assert not psutil.pid_exists(standin.launches()[0]["pid"])


def test_with_a_stop_command_a_stranger_on_the_port_still_gets_nothing(standin, tmp_path):
    stranger = StandIn(tmp_path / "stranger")
    config = study_of(
        standin, "slow_start", execution={"stop_command": ["true"]}, timeouts={"startup": 4}
    )
    with rig(config) as r, ThreadPoolExecutor() as pool:
        launch = pool.submit(failure_of, r.launch)
        port = standin.wait_for("launch")["port"]
        with stranger.serve("--port", str(port), "--served-model-name", str(standin.model)):
            assert launch.result().kind is FailureKind.PORT_IN_USE
            assert stranger.events("request") == []


def test_a_silent_server_outside_the_wrappers_tree_is_known_by_its_arguments(standin, tmp_path):
    """As in a container: the wrapper only has another program start the server."""
    order, wrapper = tmp_path / "order", tmp_path / "wrapper"
    os.mkfifo(order)
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *--port*) echo "$@" > {order}; exec sleep 900;; esac\n'
        f'exec {standin.program} "$@"\n'
    )
    wrapper.chmod(0o755)
    daemon = ["sh", "-c", f"exec {standin.program} $(cat {order})"]
    execution = {"vllm_command": [str(wrapper)], "stop_command": ["true"]}
    with Process(daemon, os.environ, grace=0), rig(study_of(standin, execution=execution)) as r:
        assert r.launch().kv_cache_tokens == 65536
