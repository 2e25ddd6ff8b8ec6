"""A worker in the driver's own process, for engines whose steps return at once."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.records.engine import Engine, EngineFactory
from optiserve.records.machine import Slot
from optiserve.records.worker import T, Worker


class LocalWorker(Worker[BenchmarkRun]):
    def __init__(self, slot: Slot, factory: EngineFactory[BenchmarkRun]) -> None:
        super().__init__(slot)
        self._engine = factory(slot, os.environ, lambda event: self.listener(event))

    async def _call(self, step: Callable[[Engine[BenchmarkRun]], T]) -> T:
        return step(self._engine)


def local_workers(
    config: StudyConfig, slots: list[Slot], factory: EngineFactory[BenchmarkRun]
) -> AbstractContextManager[list[LocalWorker]]:
    """Return a pool of workers that needs no Ray."""
    return nullcontext([LocalWorker(slot, factory) for slot in slots])
