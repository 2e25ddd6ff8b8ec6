"""The environment of a server: the user's own, and what a study needs on top of it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from optiserve.config.execution import is_loopback
from optiserve.records.candidate import Settings
from optiserve.records.machine import Slot

SILENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Without the first, vLLM finds its address by way of a public DNS server.
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_GIB = 2**30
_CPU_FRACTION = 0.92
"""Of all memory, which the CPU build takes by default and will not start without."""
_CPU_PROCESSES_GIB = 3
_CPU_CACHE_GIB = 4


def cache_folder(environment: Mapping[str, str]) -> Path:
    if chosen := environment.get("OPTISERVE_CACHE_DIR"):
        return Path(chosen)
    home = Path(environment.get("HOME") or Path.home())
    return Path(environment.get("XDG_CACHE_HOME") or home / ".cache") / "optiserve"


def server_environment(
    user: Mapping[str, str],
    study: Mapping[str, str],
    settings: Settings,
    slot: Slot,
    devices: Sequence[str],
    host: str,
) -> dict[str, str]:
    """Lowest first: our defaults, the `user`'s variables, the worker's share, the `study`'s."""
    given = {**user, **study}
    # By devices too, so that two studies on one machine do not meet in one folder.
    own = re.sub(r"[^\w.-]", "_", "-".join([slot.name, *(d[:12] for d in slot.devices)]))
    defaults = {
        **SILENT,
        "PYTHONUNBUFFERED": "1",
        "VLLM_CACHE_ROOT": str(cache_folder(given) / "compile" / own[:200]),
    }
    spans_nodes = settings.get("nnodes", 1) != 1 or "ray" in (
        settings.get("distributed-executor-backend"),
        settings.get("data-parallel-backend"),
    )
    if not spans_nodes:
        defaults |= _LOOPBACK
    if is_loopback(host):
        # It opens the route that resets the prefix cache, and others that run arbitrary calls.
        defaults["VLLM_SERVER_DEV_MODE"] = "1"
    share = {}
    if devices:
        share = {"CUDA_VISIBLE_DEVICES": ",".join(devices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    environment = {**defaults, **user, **share, **study}
    if slot.internal_port is not None:
        # Even over the study's own value, which every worker would otherwise share.
        environment["VLLM_PORT"] = str(slot.internal_port)
    return environment


def cpu_cache_gib(shares_machine: bool) -> int | None:
    """A KV cache size for the CPU build, or None if it can start with its own default."""
    memory = psutil.virtual_memory()
    spare = memory.available - _CPU_PROCESSES_GIB * _GIB
    if not shares_machine and spare > _CPU_FRACTION * memory.total:
        return None
    # From the total, so that a resumed study meets the same size.
    return max(1, min(_CPU_CACHE_GIB, int(memory.total / _GIB / 8)))


def sizes_cpu_cache(settings: Settings, environment: Mapping[str, str]) -> bool:
    flags = ("kv-cache-memory-bytes", "gpu-memory-utilization", "device-memory-utilization")
    return bool(environment.get("VLLM_CPU_KVCACHE_SPACE")) or any(
        settings.get(flag) is not None for flag in flags
    )
