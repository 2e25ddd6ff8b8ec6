"""A worker in the driver's own process, for engines whose steps return at once."""

import os
from contextlib import AbstractContextManager, nullcontext

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.records.candidate import Launch
from optiserve.records.engine import EngineFactory
from optiserve.records.events import Emit
from optiserve.records.machine import Machine, Slot
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts


class LocalWorker:
    def __init__(self, slot: Slot, factory: EngineFactory[BenchmarkRun]) -> None:
        self.slot = slot
        self.listener: Emit = lambda event: None
        self._engine = factory(slot, os.environ, lambda event: self.listener(event))

    async def prepare(self) -> Machine:
        return self._engine.prepare()

    async def launch(self, launch: Launch, seed: int) -> ServerFacts:
        return self._engine.launch(launch, seed)

    async def measure(
        self, run: BenchmarkRun, seed: int, give_up: Backlog | None = None
    ) -> Measurement:
        return self._engine.measure(run, seed, give_up)

    async def complete(self, prompts: list[str], max_tokens: int) -> list[Completion]:
        return self._engine.complete(prompts, max_tokens)

    async def evaluate(self) -> Evaluation:
        return self._engine.evaluate()

    async def stop(self) -> None:
        self._engine.stop()

    async def revive(self) -> bool:
        return False


def local_workers(
    config: StudyConfig, slots: list[Slot], factory: EngineFactory[BenchmarkRun]
) -> AbstractContextManager[list[LocalWorker]]:
    """Return a pool of workers that needs no Ray."""
    return nullcontext([LocalWorker(slot, factory) for slot in slots])
