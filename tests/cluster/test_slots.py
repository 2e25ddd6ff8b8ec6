"""Who gets which GPU, core and port, on one machine and on a cluster."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.cluster.nodes import GpusReserved, Node, assign
from optiserve.cluster.slots import cores_for_gpus, local_slots
from optiserve.records.errors import InputError
from optiserve.records.machine import Gpu
from optiserve.study.loading import parse_config

PARALLEL = {"mode": "local_parallel"}


def study(execution=None, server=None, **sections):
    return parse_config(
        {
            "server": {"model": "org/model", **(server or {})},
            "workload": {"prompt_tokens": 8, "output_tokens": 8, "load": {"concurrency": 1}},
            "execution": execution or {},
            **sections,
        }
    )


def gpu(index, name="H100", total=80.0, used=0.5, tenants=0):
    return Gpu(index, f"GPU-{index}f", name, total, total - used, tenants)


def declared(*devices, **execution):
    workers = [{"name": f"w{i}", "devices": list(each)} for i, each in enumerate(devices)]
    return {**PARALLEL, "gpu_allocation": {"workers": workers}, **execution}


def cut(config, gpus):
    slots, notices = local_slots(config, gpus)
    return [slot.devices for slot in slots], " ".join(notices)


def test_workers_are_cut_from_the_free_gpus_for_the_largest_trial():
    gpus = [gpu(0), gpu(1, tenants=1), gpu(2), gpu(3), gpu(4, used=30), gpu(5), gpu(6)]
    devices, notices = cut(study(PARALLEL, tune={"tp": {"values": [1, 2]}}), gpus)
    assert devices == [("0", "2"), ("3", "5")]
    assert "in use: GPU 1, H100 (80 GiB), GPU 4" in notices


def test_a_sequential_study_says_that_it_leaves_gpus_idle():
    devices, notices = cut(study(), [gpu(4), gpu(5), gpu(6)])
    assert (devices, "2 of 3 GPUs stay idle" in notices) == ([("4",)], True)
    assert cut(study(), [gpu(0)]) == ([("0",)], "")
    assert cut(study(tune="auto"), [gpu(0), gpu(1)])[0] == [("0", "1")]
    assert cut(study(env={"CUDA_VISIBLE_DEVICES": "1"}), [gpu(0), gpu(1)]) == ([("1",)], "")


def test_busy_gpus_stop_a_parallel_study_but_not_a_sequential_one():
    gpus = [gpu(0, used=60), gpu(1, used=10)]
    assert cut(study(), gpus)[0] == [("1",)]
    with pytest.raises(InputError, match="Every visible GPU is in use"):
        cut(study(PARALLEL), gpus)


def test_unlike_cards_are_left_out_or_refused():
    gpus = [gpu(0, "A100", 40), gpu(1, "A100"), gpu(2, "A100")]
    devices, notices = cut(study(PARALLEL), gpus)
    assert (devices, "GPU 0, A100 (40 GiB)" in notices) == ([("1",), ("2",)], True)
    with pytest.raises(InputError, match="unlike cards"):
        cut(study(declared([0], [1])), gpus)


def test_fault_07_a_layout_that_fits_no_worker_is_refused():
    layout = {"tensor-parallel-size": 1, "pipeline-parallel-size": 2}
    with pytest.raises(InputError, match="needs 2 GPUs"):
        cut(study(declared([0], [1]), layout), [])
    with pytest.raises(InputError, match="needs 2 GPUs"):
        cut(study({**PARALLEL, "gpu_allocation": {"gpus_per_trial": 1}}, layout), [gpu(0), gpu(1)])
    with pytest.raises(InputError, match="needs 2 GPUs"):
        cut(study(server=layout), [gpu(0)])


def test_fault_07_one_gpu_under_two_names_is_not_given_to_two_workers():
    with pytest.raises(InputError, match="GPU 1, which w0 has already"):
        cut(study(declared([1], ["GPU-1f"])), [gpu(0), gpu(1)])


def test_a_declared_device_must_be_visible():
    with pytest.raises(InputError, match="no visible GPU 0; there are GPU 4"):
        cut(study(declared([0], [5])), [gpu(4), gpu(5)])


def test_with_no_driver_devices_are_labels():
    assert cut(study(), []) == ([()], "")
    devices, notices = cut(study(declared([0, 1], [2, 3])), [])
    assert (devices, "only labels" in notices) == ([("0", "1"), ("2", "3")], True)
    simulated = {"kind": "simulated", "gpu": "H100", "count": 3}
    assert cut(study(PARALLEL, engine=simulated), [gpu(7)])[0] == [("0",), ("1",), ("2",)]


def test_fault_05_workers_share_no_port_of_either_kind():
    config = study({**PARALLEL, "ports": {"min": 9000, "max": 9006}}, env={"VLLM_PORT": 25000})
    slots, _ = local_slots(config, [gpu(index) for index in range(3)])
    assert [slot.ports for slot in slots] == [(9000, 9003, 9006), (9001, 9004), (9002, 9005)]
    assert [slot.internal_port for slot in slots] == [25000, 25064, 25128]
    with pytest.raises(InputError, match="there are 8 workers"):
        local_slots(config, [gpu(index) for index in range(8)])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 200), st.integers(1, 16))
def test_each_gpu_gets_as_many_cores_and_none_is_shared_if_there_are_enough(cores, gpus):
    shares = [cores_for_gpus(range(cores), [position], gpus) for position in range(gpus)]
    used = [core for share in shares for core in share]
    assert len({len(share) for share in shares}) == 1
    assert len(set(used)) == min(len(used), cores) >= cores / 2


def node(name, gpus, free=None, card="L4"):
    return Node(name, name, frozenset({name}), gpus, gpus if free is None else free, card)


def seats(nodes, server=None, **execution):
    config = study({**execution, "mode": "cluster"}, server)
    return [(request.gpus, place.name) for request, place in assign(config, nodes)]


def test_a_trials_gpus_are_on_one_node_and_workers_spread_out():
    nodes = [node("a", 4), node("b", 4, free=3), node("c", 1), node("d", 4, card="T4")]
    assert seats(nodes, {"tp": 2}) == [(2, "a"), (2, "b"), (2, "a")]
    assert seats(nodes, {"tp": 2}, max_parallel_trials=2) == [(2, "a"), (2, "b")]


def test_declared_workers_are_packed_so_that_all_fit():
    workers = [{"name": "s", "devices": [0]}, {"name": "l", "devices": [1, 2, 3, 4]}]
    assert seats([node("a", 4), node("b", 1)], gpu_allocation={"workers": workers}) == [
        (1, "b"),
        (4, "a"),
    ]


@pytest.mark.parametrize(
    ("nodes", "server", "worker", "waits", "quote"),
    [
        ([node("a", 0)], {}, None, False, "no node of the cluster has a GPU"),
        ([node("a", 2), node("b", 2)], {"tp": 4}, None, False, "needs 4 GPUs"),
        ([node("a", 2, free=1)], {"tp": 2}, None, True, "a (1 of 2 GPUs free)"),
        ([node("a", 2)], {}, {"devices": [0], "node": "z"}, False, "no node z"),
        ([node("a", 1, free=0)], {}, {"devices": [0, 1]}, False, "needs 2 GPUs on one node"),
        ([node("a", 1, free=0)], {}, {"devices": [0]}, True, "a (0 of 1 GPUs free)"),
    ],
)
def test_a_request_that_no_node_can_meet_says_why(nodes, server, worker, waits, quote):
    workers = [{"name": "w", **worker}] if worker else []
    with pytest.raises(InputError) as caught:
        seats(nodes, server, gpu_allocation={"workers": workers})
    assert (quote in str(caught.value), isinstance(caught.value, GpusReserved)) == (True, waits)
