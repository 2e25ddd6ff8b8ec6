"""Hands trials to workers as they free up, and copes with workers that break."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.candidate import Candidate
from optiserve.records.errors import OptiserveError
from optiserve.records.failure import Failure, FailureKind, StepFailed
from optiserve.records.machine import Machine
from optiserve.records.notices import (
    StudyNotice,
)
from optiserve.records.trial import Trial, TrialResult
from optiserve.records.worker import Worker
from optiserve.search.racing import EarlyStop
from optiserve.study.context import Context
from optiserve.study.trial import TrialRunner

Fits: TypeAlias = Callable[[Candidate], bool]
"""It says whether one worker has the GPUs for a candidate."""
Supply: TypeAlias = Callable[[Fits], Awaitable[Trial | None]]
"""It gives the next trial for a worker that has become free, if there is one."""
Racing: TypeAlias = Callable[[Trial, Sequence[float], int], Awaitable[EarlyStop | None]]
"""It takes a trial, its scores so far and the number of its neighbours."""

MOST_FAULTS_IN_A_ROW = 3
"""A worker gets no more trials once its machine has failed so many in a row."""


@dataclass(eq=False)
class _WorkerState:
    """A worker, and what the driver knows of it."""

    worker: Worker[BenchmarkRun]
    machine: Machine
    faults_in_a_row: int = 0
    neighbours: int = 0
    stopping: asyncio.Task[None] | None = None

    async def settle(self) -> None:
        """Wait until its last server is gone."""
        if self.stopping is not None:
            await asyncio.shield(self.stopping)
            self.stopping = None


class Dispatcher:
    """Runs trials on a study's workers, with retries, and stores each result."""

    def __init__(
        self, context: Context, workers: Sequence[Worker[BenchmarkRun]], machines: Sequence[Machine]
    ) -> None:
        self._context = context
        self._all = [_WorkerState(*pair) for pair in zip(workers, machines, strict=True)]
        self._active = list(self._all)
        self._running: dict[asyncio.Task[TrialResult | None], tuple[_WorkerState, Trial]] = {}
        self._last_loss = ""

    def __len__(self) -> int:
        return len(self._active)

    @property
    def lost_largest(self) -> bool:
        """Whether a worker was given up that had more GPUs than any that is left."""
        sizes = {state: len(state.worker.slot.devices) for state in self._all}
        return max((sizes[state] for state in self._active), default=0) < max(sizes.values())

    async def run_alone(self, trial: Trial, field: Sequence[TrialResult] = ()) -> TrialResult:
        """Run one trial with all other workers idle. A `field` of finalists shares a worker."""
        company = [trial.candidate, *(rival.candidate for rival in field)]
        while True:
            for state in self._all:
                await state.settle()
            able = [s for s in self._active if all(self._fits(s, one) for one in company)]
            if not able:
                raise self._no_worker(trial)
            state = max(able, key=lambda s: sum(r.worker == s.worker.slot.name for r in field))
            state.neighbours = 0
            if trial.round is not None:
                await self._warm_compile_cache(state, trial)
            if result := await self._run(state, trial, None):
                return result

    async def run(
        self, waiting: list[Trial], supply: Supply, racing: Racing
    ) -> AsyncIterator[TrialResult]:
        """Run the `waiting` trials and then those of `supply`, and yield each stored result."""
        while True:
            busy = {state for state, _ in self._running.values()}
            idle = [state for state in self._active if state not in busy]
            # The smallest choose first, so that a large worker is left for what only it can run.
            for state in sorted(idle, key=lambda state: len(state.worker.slot.devices)):
                fits = partial(self._fits, state)
                if trial := next((trial for trial in waiting if fits(trial.candidate)), None):
                    waiting.remove(trial)
                elif not (trial := await supply(fits)):
                    continue
                self._start(state, trial, racing)
            if not self._running:
                if waiting or not self._active:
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
        await asyncio.gather(*(state.settle() for state in self._all), return_exceptions=True)

    def _fits(self, state: _WorkerState, candidate: Candidate) -> bool:
        devices = state.worker.slot.devices
        return not devices or self._context.config.launch(candidate).gpus <= len(devices)

    async def _warm_compile_cache(self, state: _WorkerState, trial: Trial) -> None:
        """A launch that compiles can end with less KV cache, so it must not be the judged one.

        A node's workers share one cache, which is cold for a finalist that another node found.
        """
        context, worker = self._context, state.worker
        earlier = (r for r in (*context.run.searched, *context.run.reruns) if r.server)
        beside = {s.worker.slot.name for s in self._all if s.worker.slot.node == worker.slot.node}
        warm = any(r.number == trial.number and r.worker in beside for r in earlier)
        launch = context.config.launch(trial.candidate)
        if warm or launch.settings.get("enforce-eager"):
            return
        context.notify(StudyNotice.WARMING_COMPILE_CACHE(trial=trial.number))
        worker.listener = partial(context.observer.event, worker.slot.name)
        try:
            with suppress(StepFailed):  # the judged launch will meet the same fault, and report it
                server = await context.clock.wait(worker.launch(launch, seed=0))
                await context.clock.elapse(server.seconds)
        finally:
            state.stopping = asyncio.create_task(context.clock.wait(worker.stop()))

    def _start(self, state: _WorkerState, trial: Trial, racing: Racing) -> None:
        node = state.worker.slot.node
        others = [other for other, _ in self._running.values() if other.worker.slot.node == node]
        state.neighbours = len(others)
        for other in others:
            other.neighbours = max(other.neighbours, len(others))
        self._running[asyncio.create_task(self._run(state, trial, racing))] = state, trial

    async def _run(
        self, state: _WorkerState, trial: Trial, racing: Racing | None
    ) -> TrialResult | None:
        """Try until there is a result, and store it. Return None if the worker is lost for good."""
        context, worker = self._context, state.worker

        async def race(trial: Trial, scores: Sequence[float]) -> EarlyStop | None:
            return await racing(trial, scores, state.neighbours) if racing else None

        await state.settle()
        launch = context.config.launch(trial.candidate)
        started, attempts = context.clock.now(), 0
        while True:
            attempts += 1
            context.observer.started(worker.slot.name, trial)
            runner = TrialRunner(context, trial, launch, worker, race)
            try:
                failure = await runner.run()
            finally:
                # Not awaited here: the result is stored and the next candidate chosen meanwhile.
                state.stopping = asyncio.create_task(context.clock.wait(worker.stop()))
            if failure and failure.kind is FailureKind.WORKER_LOST:
                await state.settle()
                if not await self._revive(state):
                    self._retire(state, failure)
                    return None
            if failure is None or attempts >= self._most_attempts(failure):
                break
            context.notify(StudyNotice.RETRYING(trial=trial, failure=failure))
            await state.settle()

        state.faults_in_a_row = (
            state.faults_in_a_row + 1 if failure and failure.kind.blames_machine else 0
        )
        if failure and state.faults_in_a_row >= MOST_FAULTS_IN_A_ROW:
            self._retire(state, failure)
        return context.record(
            runner.evidence(state.machine.card, state.neighbours, attempts, started)
        )

    def _most_attempts(self, failure: Failure) -> int:
        """A slow start is most often the configuration's doing, so it is retried only if asked."""
        retry = self._context.config.execution.retry
        slow = failure.kind in (FailureKind.STARTUP_TIMEOUT, FailureKind.STALLED)
        asked = "max_attempts" in retry.model_fields_set
        passing = failure.kind.blames_machine and not failure.lasting
        return retry.max_attempts if passing or (slow and asked) else 1

    async def _revive(self, state: _WorkerState) -> bool:
        """Replace a lost worker. Only one with the same card and vLLM gives comparable trials."""
        wait = self._context.clock.wait
        try:
            if not await wait(state.worker.revive()):
                return False
            machine = await wait(state.worker.prepare())
        except (StepFailed, OptiserveError):
            return False
        before = state.machine
        return (machine.card, machine.versions) == (before.card, before.versions)

    def _retire(self, state: _WorkerState, failure: Failure) -> None:
        self._active.remove(state)
        self._last_loss = f"worker {state.worker.slot.name} was given up after {failure}"
        self._context.notify(
            StudyNotice.WORKER_RETIRED(worker=state.worker.slot.name, failure=failure)
        )

    def _no_worker(self, trial: Trial | None) -> OptiserveError:
        cause = self._last_loss or "none has enough GPUs"
        return OptiserveError(
            f"No worker is left for {trial or 'the search'}: {cause}\n"
            "Finished trials are saved. Mend the machine, then run the same command to go on."
        )
