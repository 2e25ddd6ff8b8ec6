"""What a trial's GPUs did during a measurement, and whether their memory is free around it."""

import time
from collections.abc import Sequence
from statistics import fmean

from optiserve.gpus.nvml import Reading, find_gpus
from optiserve.records.machine import Gpu
from optiserve.records.measurement import GpuUsage

_SLACK_GIB = 0.25
"""Free memory may fall by this much: less than a CUDA context, more than a desktop varies by."""


def gpu_usage(samples: Sequence[tuple[float, Sequence[Reading]]]) -> GpuUsage | None:
    """Sum up readings of the same devices, each with its time in seconds."""
    samples = [(moment, readings) for moment, readings in samples if readings]
    if not samples:
        return None
    every = [reading for _, readings in samples for reading in readings]
    memory = [r.memory_used_gib for r in every if r.memory_used_gib is not None]
    utilization = [r.utilization for r in every if r.utilization is not None]
    seconds = samples[-1][0] - samples[0][0]
    first, last = (_total([r.energy_joules for r in samples[i][1]]) for i in (0, -1))
    if first is not None and last is not None and last > first and seconds > 0:
        watts: float | None = (last - first) / seconds
    else:
        # Cards before Volta have no energy counter.
        draws = [_total([r.watts for r in readings]) for _, readings in samples]
        known = [draw for draw in draws if draw is not None]
        watts = fmean(known) if known else None
    return GpuUsage(
        memory_peak_gib=max(memory, default=None),
        utilization_mean=fmean(utilization) if utilization else None,
        energy_joules=watts * seconds if watts is not None and seconds > 0 else None,
        watts=watts,
    )


def _total(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


class FreeMemory:
    """Holds each launch to the memory that was free when the study began.

    vLLM sizes its cache from what it finds free, so a leftover process would shrink the cache
    of one trial without any error.
    """

    def __init__(self) -> None:
        self._expected: dict[str, float] = {}

    def wait(self, devices: Sequence[str], seconds: float) -> str | None:
        """Wait for the memory of `devices` to be free; say what is still held, if any."""
        deadline = time.monotonic() + seconds
        while (held := self._held(find_gpus(devices))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return held

    def _held(self, gpus: Sequence[Gpu]) -> str | None:
        for gpu in gpus:
            expected = self._expected.setdefault(gpu.uuid, gpu.memory_free_gib)
            if gpu.memory_free_gib < expected - _SLACK_GIB:
                return (
                    f"GPU {gpu.index} has {gpu.memory_free_gib:.1f} GiB free, where it had "
                    f"{expected:.1f} GiB before; `nvidia-smi` shows what holds the rest"
                )
        return None
