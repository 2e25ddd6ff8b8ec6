"""Hands trials to workers as they free up, and copes with workers that break."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from optiserve.flags.parallelism import gpus_needed
from optiserve.records.candidate import Candidate
from optiserve.records.errors import OptiserveError
from optiserve.records.failure import Failure, FailureKind, StepFailed
from optiserve.records.machine import Machine
from optiserve.records.trial import Trial, TrialResult
from optiserve.records.worker import Worker
from optiserve.study.context import Context
from optiserve.study.trial import Attempt

Fits: TypeAlias = Callable[[Candidate], bool]
Supply: TypeAlias = Callable[[Fits], Awaitable[Trial | None]]
Racing: TypeAlias = Callable[[Trial, Sequence[float], int], Awaitable[str | None]]

MOST_STRIKES = 3
"""Failed trials in a row after which a worker gets no more."""


@dataclass(eq=False)
class Station:
    """A worker, and what the driver knows of it."""

    worker: Worker
    machine: Machine
    strikes: int = 0
    neighbours: int = 0
    stopping: asyncio.Task[None] | None = None

    async def settle(self) -> None:
        """Wait until its last server is gone."""
        if self.stopping is not None:
            await asyncio.shield(self.stopping)
            self.stopping = None


class Crew:
    def __init__(
        self, context: Context, workers: Sequence[Worker], machines: Sequence[Machine]
    ) -> None:
        self._context = context
        self._all = [Station(*pair) for pair in zip(workers, machines, strict=True)]
        self._stations = list(self._all)
        self._running: dict[asyncio.Task[TrialResult | None], tuple[Station, Trial]] = {}
        self._last_loss = ""

    def __len__(self) -> int:
        return len(self._stations)

    async def run_alone(self, trial: Trial, field: Sequence[TrialResult] = ()) -> TrialResult:
        """On an otherwise idle crew. All of one `field` of finalists get the same worker."""
        company = [trial.candidate, *(rival.candidate for rival in field)]
        while True:
            for station in self._all:
                await station.settle()
            able = [s for s in self._stations if all(self._fits(s, one) for one in company)]
            if not able:
                raise self._no_worker(trial)
            station = max(able, key=lambda s: sum(r.worker == s.worker.slot.name for r in field))
            station.neighbours = 0
            if trial.round is not None:
                await self._warm_compile_cache(station, trial)
            if result := await self._run(station, trial, None):
                return result

    async def run(
        self, waiting: list[Trial], supply: Supply, racing: Racing
    ) -> AsyncIterator[TrialResult]:
        """The `waiting` trials and then those of `supply`, each result once it is stored."""
        while True:
            busy = {station for station, _ in self._running.values()}
            idle = [station for station in self._stations if station not in busy]
            # The smallest choose first, so that a large worker is left for what only it can run.
            for station in sorted(idle, key=lambda station: len(station.worker.slot.devices)):
                fits = partial(self._fits, station)
                if trial := next((trial for trial in waiting if fits(trial.candidate)), None):
                    waiting.remove(trial)
                elif not (trial := await supply(fits)):
                    continue
                self._start(station, trial, racing)
            if not self._running:
                if waiting or not self._stations:
                    raise self._no_worker(waiting[0] if waiting else None)
                return
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in self._running if task.done()]:
                _, trial = self._running.pop(task)
                if result := task.result():
                    yield result
                else:
                    waiting.append(trial)

    async def close(self) -> None:
        """Abandon what is running and stop every server."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._running.clear()
        await asyncio.gather(*(station.settle() for station in self._all), return_exceptions=True)

    def _fits(self, station: Station, candidate: Candidate) -> bool:
        devices = station.worker.slot.devices
        return not devices or gpus_needed(self._context.config.settings(candidate)) <= len(devices)

    async def _warm_compile_cache(self, station: Station, trial: Trial) -> None:
        """A launch that compiles can end with less KV cache, so it must not be the judged one.

        A node's workers share one cache, which is cold for a finalist that another node found.
        """
        context, worker = self._context, station.worker
        earlier = (r for r in (*context.run.searched, *context.run.reruns) if r.server)
        beside = {s.worker.slot.name for s in self._all if s.worker.slot.node == worker.slot.node}
        warm = any(r.number == trial.number and r.worker in beside for r in earlier)
        if warm or context.config.settings(trial.candidate).get("enforce-eager"):
            return
        context.observer.notice(f"Launching trial {trial.number} once, to warm its compile cache.")
        worker.listener = partial(context.observer.event, worker.slot.name)
        try:
            with suppress(StepFailed):  # the judged launch will meet the same fault, and report it
                server = await context.clock.wait(worker.launch(trial.candidate, seed=0))
                await context.clock.elapse(server.seconds)
        finally:
            station.stopping = asyncio.create_task(context.clock.wait(worker.stop()))

    def _start(self, station: Station, trial: Trial, racing: Racing) -> None:
        node = station.worker.slot.node
        others = [other for other, _ in self._running.values() if other.worker.slot.node == node]
        station.neighbours = len(others)
        for other in others:
            other.neighbours = max(other.neighbours, len(others))
        self._running[asyncio.create_task(self._run(station, trial, racing))] = station, trial

    async def _run(
        self, station: Station, trial: Trial, racing: Racing | None
    ) -> TrialResult | None:
        """Try until there is a result, and store it. None: the worker is gone, so another must."""
        context, worker = self._context, station.worker

        async def race(trial: Trial, scores: Sequence[float]) -> str | None:
            return await racing(trial, scores, station.neighbours) if racing else None

        await station.settle()
        started, attempts = context.clock.now(), 0
        while True:
            attempts += 1
            context.observer.started(worker.slot.name, trial)
            try:
                result = await Attempt(context, trial, worker, race).run()
            finally:
                # Not awaited here: the result is stored and the next candidate chosen meanwhile.
                station.stopping = asyncio.create_task(context.clock.wait(worker.stop()))
            failure = result.failure
            if failure and failure.kind is FailureKind.WORKER_LOST:
                await station.settle()
                if not await self._revive(station):
                    self._retire(station, failure)
                    return None
            if failure is None or attempts >= self._most_attempts(failure):
                break
            context.observer.notice(f"Trying {trial} again after {failure}")
            await station.settle()

        station.strikes = station.strikes + 1 if failure and failure.kind.blames_machine else 0
        if failure and station.strikes >= MOST_STRIKES:
            self._retire(station, failure)
        result = replace(
            result,
            card=station.machine.card,
            neighbours=station.neighbours,
            attempts=attempts,
            started=started,
            seconds=context.clock.now() - started,
        )
        context.record(result)
        return result

    def _most_attempts(self, failure: Failure) -> int:
        """A slow start is most often the configuration's doing, so it is retried only if asked."""
        retry = self._context.config.execution.retry
        slow = failure.kind in (FailureKind.STARTUP_TIMEOUT, FailureKind.STALLED)
        asked = "max_attempts" in retry.model_fields_set
        passing = failure.kind.blames_machine and not failure.lasting
        return retry.max_attempts if passing or (slow and asked) else 1

    async def _revive(self, station: Station) -> bool:
        """Only onto the same card and vLLM, or its trials could not be ranked with the others."""
        wait = self._context.clock.wait
        try:
            if not await wait(station.worker.revive()):
                return False
            machine = await wait(station.worker.prepare())
        except (StepFailed, OptiserveError):
            return False
        before = station.machine
        return (machine.card, machine.versions) == (before.card, before.versions)

    def _retire(self, station: Station, failure: Failure) -> None:
        self._stations.remove(station)
        self._last_loss = f"worker {station.worker.slot.name} was given up after {failure}"
        self._context.observer.notice(f"The study goes on without a worker: {self._last_loss}")

    def _no_worker(self, trial: Trial | None) -> OptiserveError:
        cause = self._last_loss or "none has enough GPUs"
        return OptiserveError(
            f"No worker is left for {trial or 'the search'}: {cause}\n"
            "Finished trials are saved. Mend the machine, then run the same command to go on."
        )
