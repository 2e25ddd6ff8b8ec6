"""The Ray actor that hosts one engine and returns its events and results in order."""

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import psutil
import ray

from optiserve.cluster.datasets import Inbox
from optiserve.cluster.slots import usable_cores
from optiserve.config.benchmark import BenchmarkRun
from optiserve.gpus.nvml import find_gpus
from optiserve.records.engine import Engine, EngineFactory
from optiserve.records.errors import OptiserveError
from optiserve.records.events import Event
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.machine import Gpu, Slot

_POLL_SECONDS = 0.25
"""How long `poll` gathers events, and so the longest that a `stop` waits behind it."""
_SET_BY_RAY = ("RAY_", "SPT_NOENV", "_RAY_")


@dataclass(frozen=True)
class Outcome:
    """The result of one step, or the error that ended it."""

    step_id: int
    value: object = None
    error: Exception | None = None


@dataclass(frozen=True)
class Allocation:
    """The GPUs that Ray reserved for an actor, and the cores of their node."""

    devices: tuple[str, ...]
    positions: tuple[int, ...]
    """The position of each device among its node's GPUs."""
    gpus: tuple[Gpu, ...]
    cores: tuple[int, ...]


class EngineActor:
    """Hosts an engine. Ray calls one method at a time, so each step runs in its own thread."""

    _engine: Engine[BenchmarkRun]

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Event | Outcome] = queue.SimpleQueue()
        self._inbox = Inbox()
        # Servers inherit the low priority that Ray gives a worker. Only root can take it back.
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()))
        threading.Thread(target=self._follow_node, args=(os.getppid(),), daemon=True).start()

    def allocation(self) -> Allocation:
        devices = tuple(str(device) for device in ray.get_gpu_ids())
        listed = _node_environment().get("CUDA_VISIBLE_DEVICES", "").split(",")
        positions = tuple(listed.index(d) if d in listed else int(d) for d in devices)
        return Allocation(devices, positions, tuple(find_gpus(devices)), usable_cores())

    def host(
        self,
        factory: EngineFactory[BenchmarkRun],
        slot: Slot,
        environment: Mapping[str, str] | None,
    ) -> None:
        """Build the engine, with the user's `environment` or else the one the node started in."""
        environment = _node_environment() if environment is None else environment
        self._engine = factory(slot, environment, self._queue.put)

    def find_file(self, path: str, digest: str) -> str | None:
        return self._inbox.find(path, digest)

    def receive_file(self, path: str, digest: str, offset: int, chunk: bytes) -> None:
        self._inbox.receive(path, digest, offset, chunk)

    def begin(self, step_id: int, step: Callable[[Engine[BenchmarkRun]], object]) -> None:
        threading.Thread(target=self._run, args=(step_id, step), daemon=True).start()

    def poll(self) -> list[Event | Outcome]:
        """Return the events since the last call, up to and including the next `Outcome`.

        Events are gathered for a moment: a call for each log line would take the server's CPU.
        """
        updates: list[Event | Outcome] = []
        deadline = time.monotonic() + _POLL_SECONDS
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                updates.append(self._queue.get(timeout=left))
                if isinstance(updates[-1], Outcome):
                    break
        return updates

    def close(self) -> None:
        try:
            self._engine.close()
        finally:
            self._inbox.close()

    def _follow_node(self, raylet: int) -> None:
        """Exit with the node, to free its GPUs. Ray mistakes an unreaped raylet for a live one."""
        while os.getppid() == raylet:
            time.sleep(_POLL_SECONDS)
        self._inbox.close()
        os._exit(1)

    def _run(self, step_id: int, step: Callable[[Engine[BenchmarkRun]], object]) -> None:
        try:
            outcome = Outcome(step_id, value=step(self._engine))
        except (StepFailed, OptiserveError) as error:
            outcome = Outcome(step_id, error=error)
        except OSError as error:
            outcome = Outcome(step_id, error=StepFailed(FailureKind.BROKEN_MACHINE, str(error)))
        except Exception:
            # This is our bug. It goes as text, since tracebacks and some exceptions do not pickle.
            outcome = Outcome(step_id, error=RuntimeError(traceback.format_exc()))
        self._queue.put(outcome)


def _node_environment() -> dict[str, str]:
    """Return the environment that `ray start` had, before Ray changed `os.environ`."""
    original = psutil.Process().environ() or os.environ
    environment = {k: v for k, v in original.items() if not k.startswith(_SET_BY_RAY)}
    if "ray/core/libjemalloc" in environment.get("LD_PRELOAD", ""):
        del environment["LD_PRELOAD"]
    return environment
