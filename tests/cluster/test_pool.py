"""Workers on the private Ray, with the stand-in as their server."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from optiserve.cluster.pool import ray_workers
from optiserve.cluster.slots import local_slots
from optiserve.engines.vllm.engine import VllmEngine
from optiserve.records.candidate import Candidate
from optiserve.records.events import LogText, Progress
from optiserve.records.failure import FailureKind, StepFailed
from tests.engines.vllm.rig import study_of
from tests.studies import ROOT, two_workers

DRIVER = """
import asyncio, signal, sys, time
from tests.cluster.test_pool import pool_of, study_of
from tests.standin.harness import StandIn

told = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: told.append(True))
config = study_of(StandIn(sys.argv[1]), "stubborn_server; stubborn_engine")
with pool_of(config) as (worker,):
    asyncio.run(worker.launch(config.launch(), 0))
    for _ in range(3):
        print("waiting", flush=True)
        while not told:
            time.sleep(0.02)
        told.clear()
        print(len(asyncio.run(worker.complete(["a"], 2))[0].tokens), flush=True)
"""


def pool_of(config):
    slots, _ = local_slots(config, [])
    return ray_workers(config, slots, functools.partial(VllmEngine, config), print)


def living(processes, within=0):
    deadline = time.monotonic() + within
    while True:
        left = []
        for process in processes:
            try:
                left += [process] * (process.is_running() and process.status() != "zombie")
            except psutil.Error:
                continue
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


def ray_of(driver):
    """The processes of a driver's private Ray, and its folder."""
    (head,) = [p for p in driver.children() if any("head.py" in word for word in p.cmdline())]
    return [head, *head.children(recursive=True)], Path(head.cmdline()[-2])


def test_two_workers_serve_at_once_and_share_no_device_or_port(standin, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    config = study_of(
        standin,
        server={"tensor-parallel-size": 2},
        env={"OPTISERVE_CACHE_DIR": ""},
        execution=two_workers((0, 1), (2, 3)),
    )
    monkeypatch.setenv("HOME", str(standin.program.parent))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook

    async def trial(worker, seats):
        events = []
        worker.listener = events.append
        await worker.launch(config.launch(Candidate({"max-num-seqs": seats})), 0)
        assert events[0] == Progress("launching")
        assert any(isinstance(e, LogText) and "KV cache size" in e.text for e in events)
        return await worker.measure(config.benchmark.runs[0], 0)

    async def both(workers):
        return await asyncio.gather(*map(trial, workers, (4, 5)))

    with pool_of(config) as workers:
        assert (dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook) == before
        measurements = asyncio.run(both(workers))
        priorities = [psutil.Process(pid).nice() for pid in standin.survivors()]
        assert priorities == [psutil.Process().nice()] * 4
        processes, folder = ray_of(psutil.Process())
        sockets = [socket for process in processes for socket in process.net_connections()]
    assert [len(m.levels[0].requests) for m in measurements] == [8, 8]
    assert (standin.survivors(), living(processes), folder.exists()) == ([], [], False)
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    first, second = sorted(standin.launches(), key=lambda launch: launch["devices"])
    assert (first["devices"], second["devices"]) == (["0", "1"], ["2", "3"])
    assert first["port"] != second["port"]
    assert abs(int(first["env"]["VLLM_PORT"]) - int(second["env"]["VLLM_PORT"])) >= 64
    assert first["env"]["VLLM_CACHE_ROOT"] == second["env"]["VLLM_CACHE_ROOT"]
    # The user's home and threads, and not Ray's.
    assert first["env"]["HOME"] == os.environ["HOME"]
    assert "OMP_NUM_THREADS" not in first["env"]
    assert not (Path(os.environ["HOME"]) / ".ray").exists()


@pytest.mark.slow
def test_fault_02_a_killed_actor_takes_its_server_along_and_is_replaced(standin):
    config = study_of(standin, "stubborn_server; stubborn_engine; hung_bench once")
    run = config.benchmark.runs[0]

    async def trial(worker):
        await worker.launch(config.launch(), 0)
        measuring = asyncio.ensure_future(worker.measure(run, 0))
        await asyncio.to_thread(standin.wait_for, "child")
        (actor,) = [p for p in ray_of(psutil.Process())[0] if "EngineActor" in p.cmdline()[0]]
        actor.kill()
        with pytest.raises(StepFailed) as caught:
            await measuring
        assert caught.value.failure.kind is FailureKind.WORKER_LOST
        assert standin.survivors(within=30) == []
        await worker.stop()
        assert await worker.revive()
        await worker.launch(config.launch(), 0)
        assert len((await worker.measure(run, 0)).levels[0].requests) == 8

    with pool_of(config) as (worker,):
        asyncio.run(trial(worker))


@pytest.mark.slow
def test_a_step_can_be_stopped_or_cancelled_from_a_thread_with_a_long_temp_path(
    standin, tmp_path, monkeypatch
):
    (long := tmp_path / ("x" * 90)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    config = study_of(standin, "slow_start if launch<3")

    async def trials(worker):
        launching = asyncio.ensure_future(worker.launch(config.launch(), 0))
        await asyncio.to_thread(standin.wait_for, "engine")
        await worker.stop()
        with pytest.raises(StepFailed):
            await launching
        launching = asyncio.ensure_future(worker.launch(config.launch(), 0))
        await asyncio.to_thread(standin.wait_for, "engine", 2)
        launching.cancel()
        await worker.stop()
        assert standin.survivors() == []
        return await worker.launch(config.launch(), 0)

    def study():
        with pool_of(config) as (worker,):
            return asyncio.run(trials(worker))

    with ThreadPoolExecutor() as threads:
        assert threads.submit(study).result().kv_cache_tokens == 65536


def start_driver(folder):
    driver = subprocess.Popen(
        [sys.executable, "-c", DRIVER, str(folder)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    assert driver.stdout.readline() == "waiting\n"
    return driver


@pytest.mark.slow
def test_fault_02_a_killed_driver_leaves_no_server_no_ray_and_no_folder(standin, tmp_path):
    with start_driver(tmp_path) as driver:
        processes, folder = ray_of(psutil.Process(driver.pid))
        assert len(standin.survivors()) == 2
        driver.kill()
    assert standin.survivors(within=30) == []
    assert (living(processes, within=15), folder.exists()) == ([], False)


@pytest.mark.slow
def test_signals_to_the_terminals_group_reach_the_driver_alone_and_ray_says_nothing(
    standin, tmp_path
):
    with start_driver(tmp_path) as driver:
        try:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                os.killpg(driver.pid, number)
                assert driver.stdout.readline() == "2\n"
                assert driver.stdout.readline() == ("" if number == signal.SIGHUP else "waiting\n")
            assert driver.wait() == 0
        finally:
            driver.kill()
    assert standin.survivors() == []
