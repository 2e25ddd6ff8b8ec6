"""What runs on a worker's node: one engine, whose steps and events go back as one ordered feed."""

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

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
"""The longest that `news` keeps a `stop` waiting behind it."""
_SET_BY_RAY = ("RAY_", "SPT_NOENV", "_RAY_")


@dataclass(frozen=True)
class Outcome:
    """The end of the step that `ticket` began."""

    ticket: int
    value: object = None
    error: Exception | None = None


News: TypeAlias = list[Event | Outcome]


@dataclass(frozen=True)
class Site:
    """Where Ray put an actor, and what it reserved there."""

    devices: tuple[str, ...]
    positions: tuple[int, ...]
    """Of each device among its node's GPUs."""
    gpus: tuple[Gpu, ...]
    cores: tuple[int, ...]
    """All of the node's."""


class EngineActor:
    """Ray calls its methods one at a time and in order, so steps run in threads of their own."""

    _engine: Engine[BenchmarkRun]

    def __init__(self) -> None:
        self._feed: queue.SimpleQueue[Event | Outcome] = queue.SimpleQueue()
        self._inbox = Inbox()
        # Servers inherit the low priority that Ray gives a worker. Only root can take it back.
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()))
        threading.Thread(target=self._follow_node, args=(os.getppid(),), daemon=True).start()

    def site(self) -> Site:
        devices = tuple(str(device) for device in ray.get_gpu_ids())
        listed = _node_environment().get("CUDA_VISIBLE_DEVICES", "").split(",")
        positions = tuple(listed.index(d) if d in listed else int(d) for d in devices)
        return Site(devices, positions, tuple(find_gpus(devices)), usable_cores())

    def host(
        self,
        factory: EngineFactory[BenchmarkRun],
        slot: Slot,
        environment: Mapping[str, str] | None,
    ) -> None:
        """Build the engine, with the user's `environment` or else the one the node started in."""
        environment = _node_environment() if environment is None else environment
        self._engine = factory(slot, environment, self._feed.put)

    def find_file(self, path: str, digest: str) -> str | None:
        return self._inbox.find(path, digest)

    def receive_file(self, path: str, digest: str, offset: int, chunk: bytes) -> None:
        self._inbox.receive(path, digest, offset, chunk)

    def begin(self, ticket: int, step: Callable[[Engine[BenchmarkRun]], object]) -> None:
        threading.Thread(target=self._run, args=(ticket, step), daemon=True).start()

    def news(self) -> News:
        """What has happened since the last call, up to the end of a step.

        Events are gathered for a moment: a call for each log line would take the server's CPU.
        """
        news: News = []
        deadline = time.monotonic() + _POLL_SECONDS
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                news.append(self._feed.get(timeout=left))
                if isinstance(news[-1], Outcome):
                    break
        return news

    def close(self) -> None:
        try:
            self._engine.close()
        finally:
            self._inbox.close()

    def _follow_node(self, raylet: int) -> None:
        """End with the node, and so free its GPUs. Ray takes an unreaped raylet for a live one."""
        while os.getppid() == raylet:
            time.sleep(_POLL_SECONDS)
        self._inbox.close()
        os._exit(1)

    def _run(self, ticket: int, step: Callable[[Engine[BenchmarkRun]], object]) -> None:
        try:
            outcome = Outcome(ticket, value=step(self._engine))
        except (StepFailed, OptiserveError) as error:
            outcome = Outcome(ticket, error=error)
        except OSError as error:
            outcome = Outcome(ticket, error=StepFailed(FailureKind.BROKEN_MACHINE, str(error)))
        except Exception:
            # A defect of ours. As text, because tracebacks and some exceptions do not pickle.
            outcome = Outcome(ticket, error=RuntimeError(traceback.format_exc()))
        self._feed.put(outcome)


def _node_environment() -> dict[str, str]:
    """The environment of `ray start`. Ray has since changed `os.environ`, but not the original."""
    original = psutil.Process().environ() or os.environ
    environment = {k: v for k, v in original.items() if not k.startswith(_SET_BY_RAY)}
    if "ray/core/libjemalloc" in environment.get("LD_PRELOAD", ""):
        del environment["LD_PRELOAD"]
    return environment
