"""Workers on a real Ray cluster of several nodes."""

import asyncio
import contextlib
import functools
import json
import socket
import time

import pytest
import ray

from optiserve.cluster.connection import existing_ray
from optiserve.cluster.datasets import local_files, relocate
from optiserve.cluster.placement import cluster_nodes
from optiserve.cluster.pool import ray_workers
from optiserve.config.workload import Workload
from optiserve.engines.vllm.engine import VllmEngine
from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.traffic.workload import Traffic
from tests.cluster.ray_cluster import ray_cluster
from tests.engines.vllm.rig import study_of


@pytest.fixture(scope="module")
def shared_cluster():
    with ray_cluster(head=(2, "L4"), second=(2, "L4"), odd=(1, "T4")) as made:
        yield made


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", shared_cluster.token)
    return shared_cluster


@contextlib.contextmanager
def joined(standin, address, notify=print, sections=None, **execution):
    execution |= {"mode": "cluster", "address": address}
    config = study_of(standin, execution=execution, **(sections or {}))
    with ray_workers(config, [], functools.partial(VllmEngine, config), notify) as workers:
        yield workers, config.benchmark.runs[0]


def refusal(standin, address, **execution):
    with pytest.raises(InputError) as caught, joined(standin, address, **execution):
        pass
    assert not ray.is_initialized()
    return str(caught.value)


def wait_until_free(cluster):
    """Ray releases an earlier test's GPUs a moment after that test has ended."""
    deadline = time.monotonic() + 60
    with existing_ray(cluster.address, "the test"):
        while any(node.free_gpus < node.gpus for node in cluster_nodes()):
            assert time.monotonic() < deadline, cluster_nodes()
            time.sleep(0.1)


def test_a_wrong_address_is_named(standin):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no Ray cluster answers at {address}" in refusal(standin, address)
        assert "Ray Client" in refusal(standin, f"ray://{address}")
    with standin.serve() as url:
        assert "another kind of server" in refusal(standin, url.removeprefix("http://"))
    assert "a host and a port" in refusal(standin, "localhost")


@pytest.mark.slow
def test_a_wrong_or_missing_token_is_named(standin, cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-token")
    assert "needs a token" in refusal(standin, cluster.address)
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "needs a token" in refusal(standin, cluster.address)


@pytest.mark.slow
def test_what_no_node_can_meet_is_refused_with_the_nodes(standin, cluster):
    message = refusal(standin, cluster.address, gpu_allocation={"gpus_per_trial": 3})
    assert "3 GPUs, but the largest node" in message
    workers = [{"name": name, "devices": [0], "node": name} for name in ("head", "odd")]
    message = refusal(standin, cluster.address, gpu_allocation={"workers": workers})
    assert "L4 on head, T4 on odd" in message


@pytest.mark.slow
def test_workers_reserve_like_gpus_and_get_their_nodes_environment(standin, cluster, monkeypatch):
    wait_until_free(cluster)
    monkeypatch.setenv("STANDIN_NODE", "driver")
    notices = []

    async def launch(workers):
        await asyncio.gather(*(worker.launch(study_of(standin).launch(), 0) for worker in workers))

    with joined(standin, cluster.address, notices.append, max_parallel_trials=3) as (workers, _):
        asyncio.run(launch(workers))
        assert {node.name: node.free_gpus for node in cluster_nodes()} == {
            "head": 0,
            "second": 1,
            "odd": 1,
        }
    one, other = (worker.slot for worker in workers if worker.slot.node == "head")
    assert {one.devices, other.devices} == {("0",), ("1",)}
    assert one.internal_port != other.internal_port
    assert one.cores
    assert notices == ["Left out, because their cards are of another kind: odd (T4)."]
    launches = standin.launches()
    assert len({launch["port"] for launch in launches}) == 3
    assert sorted(launch["env"]["STANDIN_NODE"] for launch in launches) == [
        "head",
        "head",
        "second",
    ]
    assert not any("OMP_NUM_THREADS" in launch["env"] for launch in launches)


@pytest.mark.slow
def test_a_dataset_reaches_a_worker_that_cannot_see_it(standin, cluster, tmp_path, monkeypatch):
    """A workload travels as the requests drawn from it, and a tool's own dataset as a file."""
    prompts = [f"question number {number}" for number in range(4)]
    (tmp_path / "d.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    workload = {"dataset": str(tmp_path / "d.jsonl"), "output_tokens": 4, "requests": 4}
    workload["load"] = {"concurrency": 2}
    args = {"dataset-name": "custom", "dataset-path": workload["dataset"], "custom-output-len": 4}
    runs = [{"name": "own", "args": {**args, "num-prompts": 4}}]
    sections = {"workload": None, "benchmark": {"engine": "vllm", "runs": runs}}
    traffic = Traffic(Workload(**workload))
    monkeypatch.setattr("optiserve.cluster.ray_worker._CHUNK_BYTES", 32)
    monkeypatch.chdir(tmp_path)

    async def trial(worker, run):
        await worker.launch(study_of(standin).launch(), 0)
        # A path that leads to the file in this process alone.
        run = relocate(run, dict.fromkeys(local_files(run), "/proc/self/cwd/d.jsonl"))
        assert local_files(run) == ["/proc/self/cwd/d.jsonl"]
        for seed in range(2):
            await worker.measure(run, seed)
        (tmp_path / "d.jsonl").unlink()
        run = run.with_value("args", {}).with_value("workload", traffic.workload)
        await worker.measure(run.with_value("drawn", traffic.draw(traffic.workload, 2)), 2)

    with joined(standin, cluster.address, print, sections, max_parallel_trials=1) as (workers, run):
        asyncio.run(trial(workers[0], run))
    assert sorted(request["prompt"] for request in standin.requests()) == sorted(prompts * 3)


@pytest.mark.slow
def test_a_lost_nodes_worker_comes_back_on_a_like_card_or_not_at_all(standin, monkeypatch):
    async def lose(worker, run):
        await worker.launch(study_of(standin).launch(), 0)
        cluster.kill_node(worker.slot.node)
        assert standin.survivors(within=60) == []
        with pytest.raises(StepFailed) as caught:
            await worker.measure(run, 0)
        assert caught.value.failure.kind is FailureKind.WORKER_LOST
        return await worker.revive()

    with ray_cluster(head=(1, "T4"), first=(1, "L4"), second=(1, "L4")) as cluster:
        monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
        with joined(standin, cluster.address, max_parallel_trials=1) as ((worker,), run):
            assert worker.slot.node == "first"
            assert asyncio.run(lose(worker, run))
            assert worker.slot.node == "second"
            assert not asyncio.run(lose(worker, run))
