"""The driver's handle on one actor."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import ray

from optiserve.cluster.actor import Outcome
from optiserve.cluster.datasets import digest_of, local_files, relocate
from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.engine import Engine
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.machine import Slot
from optiserve.records.measurement import Backlog, Measurement
from optiserve.records.worker import T, Worker

_CHUNK_BYTES = 16 * 2**20
"""How much of a dataset one call carries to a worker."""


@dataclass(frozen=True)
class PlacedActor:
    """An `EngineActor` that hosts an engine on `slot`."""

    actor: Any
    slot: Slot


def kill_actor(actor: Any) -> None:
    """End an actor, unless the pool has closed: `ray.kill` would then start a default Ray."""
    if ray.is_initialized():
        ray.kill(actor)


class RayWorker(Worker[BenchmarkRun]):
    """A `Worker` whose engine lives in a Ray actor.

    `replace` blocks until it has a successor for a lost actor, or returns None. With `remote`,
    the actor may be on another machine, and datasets are sent to it.
    """

    def __init__(
        self, placed: PlacedActor, replace: Callable[[Slot], PlacedActor | None], *, remote: bool
    ) -> None:
        super().__init__(placed.slot)
        self._replace = replace
        self._remote = remote
        self._step_ids = itertools.count()
        self._adopt(placed)

    async def measure(
        self, run: BenchmarkRun, seed: int, give_up: Backlog | None = None
    ) -> Measurement:
        if self._remote:
            run = relocate(run, {path: await self._send(path) for path in local_files(run)})
        return await super().measure(run, seed, give_up)

    async def stop(self) -> None:
        try:
            await super().stop()
        except StepFailed as error:
            if error.failure.kind is not FailureKind.WORKER_LOST:
                raise

    async def revive(self) -> bool:
        await asyncio.to_thread(kill_actor, self.actor)
        placed = await asyncio.to_thread(self._replace, self.slot)
        if placed is not None:
            self._adopt(placed)
        return placed is not None

    def _adopt(self, placed: PlacedActor) -> None:
        self.actor, self.slot = placed.actor, placed.slot
        self._poll: Any = None
        self._outcomes: dict[int, Outcome] = {}
        self._sent: dict[str, str] = {}

    async def _call(self, step: Callable[[Engine[BenchmarkRun]], T]) -> T:
        step_id, actor = next(self._step_ids), self.actor
        await self._receive(actor.begin.remote(step_id, step))
        while step_id not in self._outcomes:
            if actor is not self.actor:
                raise self._lost("it was replaced")
            await self._receive()
        outcome = self._outcomes.pop(step_id)
        if outcome.error is not None:
            raise outcome.error
        return cast(T, outcome.value)

    async def _receive(self, after: Any = None) -> None:
        """Deliver one batch of the actor's events and outcomes, once the call `after` has returned.

        Overlapping steps share one poll, and the first to wake delivers it. So the order holds, and
        a cancelled step loses nothing.
        """
        if self._poll is None:
            self._poll = self.actor.poll.remote()
        poll = self._poll
        try:
            if after is not None:
                await self._get(after)
            updates = await self._get(poll)
        except StepFailed:
            self._poll = None if self._poll is poll else self._poll
            raise
        if self._poll is poll:
            self._poll = None
            for item in updates:
                if isinstance(item, Outcome):
                    self._outcomes[item.step_id] = item
                else:
                    self.listener(item)

    async def _send(self, path: str) -> str:
        """Return where the worker has the file at `path`, after sending it if need be."""
        if path not in self._sent:
            digest = await asyncio.to_thread(digest_of, path)
            there = await self._get(self.actor.find_file.remote(path, digest))
            if there is None:
                with Path(path).open("rb") as file:
                    for offset in range(0, Path(path).stat().st_size + 1, _CHUNK_BYTES):
                        chunk = await asyncio.to_thread(file.read, _CHUNK_BYTES)
                        await self._get(self.actor.receive_file.remote(path, digest, offset, chunk))
                there = await self._get(self.actor.find_file.remote(path, digest))
            if there is None:
                raise StepFailed(FailureKind.BROKEN_MACHINE, f"{path} changed while it was sent")
            self._sent[path] = there
        return self._sent[path]

    async def _get(self, reference: Any) -> Any:
        try:
            return await reference
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OSError):
                raise StepFailed(FailureKind.BROKEN_MACHINE, str(error.cause)) from None
            raise
        except ray.exceptions.RayError as error:
            node_died = "node has died" in str(error) or "node was terminated" in str(error)
            cause = "its node is gone" if node_died else "its process died or cannot be reached"
            raise self._lost(cause) from None

    def _lost(self, cause: str) -> StepFailed:
        place = f" on {self.slot.node}" if self.slot.node else ""
        return StepFailed(FailureKind.WORKER_LOST, f"{self.slot.name}{place} was lost: {cause}")
