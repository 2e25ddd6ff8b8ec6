"""The engine's side of `nvml.c`: a small file for each GPU says who holds it and how busy it is."""

import os
import struct
import time
from pathlib import Path

# Process id, bytes held, busy seconds in all, and the end of the last step.
_RECORD = struct.Struct("=qqdd")


class Devices:
    """The GPUs of one engine. They count as free again as soon as its process is gone."""

    def __init__(self, needed, rank):
        """Data-parallel engines take their `needed` GPUs in the order of their `rank`."""
        end = needed * (rank + 1)
        count = int(os.environ.get("EMULATED_GPUS", end))
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = listed.split(",") if listed else [str(index) for index in range(count)]
        # An emulated card's UUID ends in its index.
        indices = [index for name in names if (index := int(name.rpartition("-")[2])) < count]
        if len(indices) < end:
            raise ValueError(
                f"World size ({end}) is larger than the number of available GPUs ({len(indices)})."
            )
        folder = os.environ.get("EMULATED_GPU_FOLDER")
        self._files = [
            os.open(Path(folder) / str(index), os.O_WRONLY | os.O_CREAT, 0o644)
            for index in (indices[end - needed : end] if folder else ())
        ]
        self._held, self._busy, self._free_at = 0, 0.0, 0.0

    def hold(self, size):
        self._held = int(size)
        self._publish()

    def occupy(self, seconds):
        """Queue a step behind those before it, and return when it will end."""
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        self._busy += seconds
        self._publish()
        return self._free_at

    def _publish(self):
        record = _RECORD.pack(os.getpid(), self._held, self._busy, self._free_at)
        for file in self._files:
            os.pwrite(file, record, 0)
