"""The division of a machine into workers that share no GPU, core or port."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from optiserve.config.execution import DeclaredWorker
from optiserve.config.gpu_fit import check_gpu_fit, gpu_counts
from optiserve.config.study import StudyConfig
from optiserve.gpus.nvml import match_gpu
from optiserve.records.errors import InputError
from optiserve.records.machine import Gpu, Slot

_PORTS_PER_WORKER = 32
"""The most HTTP ports that one worker tries."""
_INTERNAL_PORTS = range(20000, 32768, 64)
"""Blocks for vLLM's own sockets, above Ray's ports and below Linux's ephemeral ones."""
_BLOCKS_PER_STUDY = 8
"""How many blocks apart two studies with consecutive process ids begin."""
_DRIVER_GIB = 2.0
"""A card with more memory in use is busy, since the driver and a desktop take less."""

DeviceGroup = tuple[str, tuple[str, ...]]
"""A worker's name and its devices."""


def local_slots(config: StudyConfig, gpus: Sequence[Gpu]) -> tuple[list[Slot], list[str]]:
    """Return this machine's slots, or none for a cluster, and notices for the user.

    `gpus` are the visible ones. Raises `InputError` if a trial would fit no worker.
    """
    execution, simulated = config.execution, not config.engine.capabilities.measures
    if execution.mode == "cluster" and not simulated:
        return [], []
    declared = execution.gpu_allocation.workers if execution.mode != "sequential" else ()
    notices: list[str] = []
    if declared:
        notices = [] if simulated else _check_declared(config, declared, gpus)
        groups = [(worker.name, worker.devices) for worker in declared]
    elif simulated:
        groups, notices = _split_devices(
            config, [str(index) for index in range(config.engine.count)]
        )
    elif gpus:
        usable, left_out = _usable(config, gpus)
        groups, notices = _split_devices(config, usable)
        notices = left_out + notices
    elif execution.mode == "sequential":
        groups = [("worker-0", ())]
    else:
        count = execution.max_parallel_trials or 1
        size = execution.gpu_allocation.gpus_per_trial or max(gpu_counts(config))
        groups, _ = _split_devices(config, [str(index) for index in range(count * size)])
        notices = [f"No GPU was found, so the devices of {count} worker(s) are only labels."]
    several = len(groups) > 1
    cores = usable_cores() if several and not simulated else ()
    total, slots = sum(len(devices) for _, devices in groups), []
    for index, (name, devices) in enumerate(groups):
        first = sum(len(earlier) for _, earlier in groups[:index])
        slots.append(
            Slot(
                name=name,
                devices=devices,
                ports=http_ports(config, index, len(groups)),
                internal_port=internal_port(config, index) if several else None,
                cores=cores_for_gpus(cores, range(first, first + len(devices)), total),
            )
        )
    return slots, notices


def worker_size(config: StudyConfig, available: int, worker: str) -> tuple[int, list[str]]:
    """Return how many GPUs each worker gets, and notices. `worker` has `available` GPUs."""
    size = config.execution.gpu_allocation.gpus_per_trial
    if size is None or config.execution.mode == "sequential":
        notices = check_gpu_fit(config, available, worker)
        return max((n for n in gpu_counts(config) if n <= available), default=1), notices
    if size > available:
        raise InputError(
            f"{config.where('execution.gpu_allocation.gpus_per_trial')}: a trial is to have {size} "
            f"GPUs, but {worker} has {available}.\nLower gpus_per_trial, or free more GPUs."
        )
    return size, check_gpu_fit(config, size, "by gpus_per_trial")


def card_name(gpu: Gpu) -> str:
    """Return a name that is equal for cards whose results may be ranked together."""
    return f"{gpu.name} ({gpu.memory_total_gib:.0f} GiB)"


def http_ports(config: StudyConfig, index: int, workers: int) -> tuple[int, ...]:
    """Return the ports of worker `index`: every `workers`th port of `execution.ports`."""
    ports = config.execution.ports
    if ports is None:
        return ()
    if ports.max - ports.min + 1 < workers:
        raise InputError(
            f"{config.where('execution.ports')}: there are {workers} workers, and each needs a "
            "port.\nWiden the range, or remove it to let the system choose."
        )
    return tuple(range(ports.min + index, ports.max + 1, workers)[:_PORTS_PER_WORKER])


def internal_port(config: StudyConfig, index: int) -> int:
    """Return a worker's `VLLM_PORT`. It depends on our process id, so studies seldom collide."""
    if (own := config.env.get("VLLM_PORT", "")).isdecimal():
        return int(own) + index * _INTERNAL_PORTS.step
    return _INTERNAL_PORTS[(os.getpid() * _BLOCKS_PER_STUDY + index) % len(_INTERNAL_PORTS)]


def usable_cores() -> tuple[int, ...]:
    """Return this process's CPUs by socket and core, so that a slice holds whole cores."""

    def place(cpu: int) -> tuple[int, ...]:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        with contextlib.suppress(OSError, ValueError):
            names = ("physical_package_id", "core_id")
            return (*(int((topology / name).read_text()) for name in names), cpu)
        return (0, cpu, cpu)

    return tuple(sorted(os.sched_getaffinity(0), key=place)) if sys.platform == "linux" else ()


def cores_for_gpus(cores: Sequence[int], positions: Sequence[int], gpus: int) -> tuple[int, ...]:
    """Return the cores of the GPUs at `positions`, when `gpus` GPUs share `cores` equally."""
    if not cores or not positions:
        return ()
    each = len(cores) // gpus
    if each == 0:
        return tuple(sorted({cores[position * len(cores) // gpus] for position in positions}))
    # An even number, so that no core's two threads go to different workers.
    each -= each % 2 if each > 1 else 0
    return tuple(sorted(c for p in positions for c in cores[p * each : (p + 1) * each]))


def _split_devices(
    config: StudyConfig, devices: Sequence[str]
) -> tuple[list[DeviceGroup], list[str]]:
    execution = config.execution
    size, notices = worker_size(config, len(devices), "this machine")
    possible = len(devices) // size
    wanted = 1 if execution.mode == "sequential" else execution.max_parallel_trials or possible
    count = min(possible, wanted)
    if execution.mode == "sequential" and possible > 1:
        idle = "may stay" if config.auto_tune else "stay"
        notices.append(
            f"{len(devices) - size} of {len(devices)} GPUs {idle} idle. With `execution: {{mode: "
            f"local_parallel}}`, {possible} trials would run at once."
        )
    elif count < wanted:
        notices.append(f"There are GPUs for {count} trials at once, not {wanted}.")
    if execution.mode == "sequential" and config.auto_tune:
        # The planner may yet propose a layout over all of them.
        size = len(devices)
    groups = [(f"worker-{i}", tuple(devices[i * size : (i + 1) * size])) for i in range(count)]
    return groups, notices


def _usable(config: StudyConfig, gpus: Sequence[Gpu]) -> tuple[list[str], list[str]]:
    """Return the largest set of like cards that are free, and why the others are left out."""
    if (listed := config.env.get("CUDA_VISIBLE_DEVICES")) is not None:
        named = [name.strip() for name in listed.split(",")]
        for name in named:
            _find(name, gpus, config.where("env.CUDA_VISIBLE_DEVICES"))
        return named, []
    notices = []
    free = [gpu for gpu in gpus if not _busy(gpu)]
    if len(free) < min(gpu_counts(config)) and config.execution.mode == "sequential":
        # A study may be meant to run beside a tenant; its launches then say so.
        free = sorted(gpus, key=lambda gpu: -gpu.memory_free_gib)[: max(gpu_counts(config))]
    if not free:
        raise InputError(
            f"Every visible GPU is in use ({_listed(gpus)}).\nFree some, or name the ones to "
            "share in execution.gpu_allocation.workers."
        )
    if busy := [gpu for gpu in gpus if gpu not in free and _busy(gpu)]:
        notices.append(f"Left out, because they are in use: {_listed(busy)}.")
    kinds = [[gpu for gpu in free if card_name(gpu) == card_name(each)] for each in free]
    alike = max(kinds, key=lambda kind: (len(kind), kind[0].memory_total_gib))
    if unlike := [gpu for gpu in free if gpu not in alike]:
        notices.append(
            f"Left out, because results on unlike cards cannot be ranked together: "
            f"{_listed(unlike)}. CUDA_VISIBLE_DEVICES chooses the cards."
        )
    return [gpu.uuid if gpu.uuid.startswith("MIG-") else str(gpu.index) for gpu in alike], notices


def _check_declared(
    config: StudyConfig, workers: Sequence[DeclaredWorker], gpus: Sequence[Gpu]
) -> list[str]:
    if not gpus:
        return ["No GPU was found, so the workers' devices are only labels."]
    owners: dict[Gpu, str] = {}
    for index, worker in enumerate(workers):
        where = config.where(f"execution.gpu_allocation.workers.{index}.devices")
        for device in worker.devices:
            gpu = _find(device, gpus, where)
            if gpu in owners:
                raise InputError(
                    f"{where}: {device} is GPU {gpu.index}, which {owners[gpu]} has already.\n"
                    "Give each worker GPUs of its own."
                )
            first = next(iter(owners), gpu)
            if card_name(gpu) != card_name(first):
                raise InputError(
                    f"{where}: results on unlike cards cannot be ranked together: "
                    f"{_listed([first, gpu])}.\nRun one study for each kind of card."
                )
            owners[gpu] = worker.name
    busy = [gpu for gpu in owners if _busy(gpu)]
    return [f"In use by another process, which disturbs timings: {_listed(busy)}."] * bool(busy)


def _find(device: str, gpus: Sequence[Gpu], where: str) -> Gpu:
    if (gpu := match_gpu(device, gpus)) is None:
        raise InputError(
            f"{where}: there is no visible GPU {device}; there are {_listed(gpus)}.\nUse the "
            "indices of `nvidia-smi`, among those that CUDA_VISIBLE_DEVICES leaves."
        )
    return gpu


def _busy(gpu: Gpu) -> bool:
    # A container sees the memory that other containers hold, but not their processes.
    return gpu.tenants > 0 or gpu.memory_total_gib - gpu.memory_free_gib > _DRIVER_GIB


def _listed(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"GPU {gpu.index}, {card_name(gpu)}" for gpu in gpus)
