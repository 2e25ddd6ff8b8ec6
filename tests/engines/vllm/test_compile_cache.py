"""One compile cache for all of a node's servers: the user's own."""

import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from optiserve.engines.vllm.environment import server_environment
from optiserve.records.candidate import Candidate
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.machine import Slot
from tests.engines.vllm.rig import rig, study_of

PLAIN = {"PATH": os.environ["PATH"]}
A, B = Slot("a", ("0",)), Slot("b", ("1",))


def root(slot, user, study=None):
    return server_environment(user, study or {}, {}, slot, (), "::1").get("VLLM_CACHE_ROOT")


def test_every_worker_uses_the_cache_that_the_users_own_servers_use(tmp_path):
    user = {"HOME": str(tmp_path)}
    assert root(A, user) is root(B, user) is None
    assert root(A, {**user, "VLLM_CACHE_ROOT": "/u"}) == "/u"
    assert root(A, user, {"VLLM_CACHE_ROOT": "/s"}) == "/s"


def test_a_home_that_cannot_be_written_gives_way_to_our_own_folder(tmp_path, monkeypatch):
    # Permissions do not bind root, who runs these tests in a container.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    user = {"HOME": "/home/u", "OPTISERVE_CACHE_DIR": str(tmp_path)}
    assert root(A, user) == root(B, user) == str(tmp_path / "vllm")


def start_together(standin, one, other, times=1):
    """For each time, whether the two servers were starting at the same moment."""
    config = study_of(standin, "slow_start=1")
    with rig(config, A, PLAIN) as a, rig(config, B, PLAIN) as b, ThreadPoolExecutor() as pool:
        a.engine.prepare(), b.engine.prepare()
        for _ in range(times):
            list(pool.map(lambda r, s: r.launch(Candidate(s)), (a, b), (one, other)))
            a.engine.stop(), b.engine.stop()
            began = max(event["time"] for event in standin.events("launch")[-2:])
            yield began < min(event["time"] for event in standin.events("ready")[-2:])


def test_fault_06_two_servers_never_compile_the_same_folder_at_once(standin):
    same_key = {"gpu-memory-utilization": 0.5}, {"gpu-memory-utilization": 0.6}
    assert list(start_together(standin, *same_key, times=2)) == [False, True]


def test_servers_that_compile_different_folders_start_together(standin):
    assert list(start_together(standin, {"max-num-seqs": 2}, {"max-num-seqs": 3})) == [True]


def test_a_waiting_launch_can_be_stopped_and_a_dead_server_frees_its_turn(standin):
    config = study_of(standin, "slow_start if launch=1")
    with rig(config, A, PLAIN) as a, rig(config, B, PLAIN) as b, ThreadPoolExecutor() as pool:
        hung = pool.submit(a.launch)
        standin.wait_for("engine")
        waiting = pool.submit(b.launch)
        while not any(getattr(e, "phase", "") == "waiting to compile" for e in b.events):
            assert waiting in wait([waiting], 0.05).not_done
        for r, launch in ((b, waiting), (a, hung)):
            r.engine.stop()
            with pytest.raises(StepFailed) as stopped:
                launch.result()
            assert stopped.value.failure.kind is FailureKind.WORKER_LOST
        b.launch()
    assert len(standin.launches()) == 2
