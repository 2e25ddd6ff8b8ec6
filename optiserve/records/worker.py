"""The driver's view of a worker: the steps of one engine, as coroutines."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from optiserve.records.candidate import Launch
from optiserve.records.engine import Engine, RunT
from optiserve.records.events import Emit
from optiserve.records.machine import Machine, Slot
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts

T = TypeVar("T")


class Worker(ABC, Generic[RunT]):
    """Forwards each step to an `Engine`. A subclass says where that engine runs.

    A step raises its engine's errors, and `StepFailed(WORKER_LOST)` if the worker dies. All its
    events reach `listener`, on the event loop, before it returns or raises.
    """

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.listener: Emit = lambda event: None

    async def prepare(self) -> Machine:
        return await self._call(lambda engine: engine.prepare())

    async def launch(self, launch: Launch, seed: int) -> ServerFacts:
        return await self._call(lambda engine: engine.launch(launch, seed))

    async def measure(self, run: RunT, seed: int, give_up: Backlog | None = None) -> Measurement:
        return await self._call(lambda engine: engine.measure(run, seed, give_up))

    async def complete(self, prompts: list[str], max_tokens: int) -> list[Completion]:
        return await self._call(lambda engine: engine.complete(prompts, max_tokens))

    async def evaluate(self) -> Evaluation:
        return await self._call(lambda engine: engine.evaluate())

    async def stop(self) -> None:
        """End the server, even while another step is running. A lost worker raises nothing."""
        await self._call(lambda engine: engine.stop())

    async def revive(self) -> bool:
        """Replace a lost worker and return whether that worked. The new one must `prepare`."""
        return False

    @abstractmethod
    async def _call(self, step: Callable[[Engine[RunT]], T]) -> T:
        """Apply `step` to the engine and return its result."""
