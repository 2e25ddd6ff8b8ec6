"""One launch of one candidate, stepped by the driver: launch, find the load, measure, check."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, TypeAlias, TypeVar

from optiserve.config.benchmark import BenchmarkRun
from optiserve.flags.parallelism import gpus_needed
from optiserve.records.errors import OptiserveError
from optiserve.records.events import Event, LogText
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.measurement import Backlog, Measurement, ServerFacts
from optiserve.records.request import LoadLevel
from optiserve.records.trial import Repeat, Trial, TrialResult
from optiserve.records.worker import Worker
from optiserve.scoring.capacity import LoadSearch, Probe, steady
from optiserve.scoring.policy import check_failures
from optiserve.scoring.refusals import diagnose
from optiserve.scoring.tally import Tally
from optiserve.study.context import Context

Race: TypeAlias = Callable[[Trial, Sequence[float]], Awaitable[str | None]]
"""Given a trial's scores so far, the reason to stop measuring it, if there is one."""

Step = TypeVar("Step", ServerFacts, Measurement)


class Attempt:
    """Leaves the server running: the caller stops it, and stores the result meanwhile."""

    def __init__(self, context: Context, trial: Trial, worker: Worker, race: Race | None) -> None:
        config = context.config
        self._context = context
        self._config = config
        self._trial = trial
        self._worker = worker
        self._race = race
        gpus = gpus_needed(config.settings(trial.candidate))
        self._tally = Tally(config, gpus)
        self._searches: dict[str, LoadSearch] = {}
        self._loads = {run.name: run for run in config.benchmark.runs}
        self._back_offs = dict.fromkeys(self._loads, 0)
        self._warnings: list[str] = []
        self._result = TrialResult(
            trial,
            worker=worker.slot.name,
            devices=list(worker.slot.devices[:gpus]),
            predicted_kv_tokens=context.guide.kv_tokens(trial.candidate),
        )
        # All trials of the search meet the same seeds, and so do all launches of one round.
        self._stage = None if trial.round is None else (len(context.run.searched), trial.round)

    async def run(self) -> TrialResult:
        self._context.run.begin(self._trial)
        self._worker.listener = self._hear
        try:
            await self._launch()
            for run in self._config.benchmark.runs:
                await self._find_load(run)
                for _ in range(self._config.benchmark.warmup_repeats):
                    await self._repeat(run.name, "warmup")
            await self._score()
            await self._sample_output()
        except StepFailed as error:
            self._result = replace(self._result, failure=error.failure)
        capacity = {
            name: load.workload.rate
            for name, load in self._loads.items()
            if name in self._searches and load.workload and load.workload.rate
        }
        result = self._tally.judge(replace(self._result, warnings=[*dict.fromkeys(self._warnings)]))
        return replace(result, capacity=capacity if result.values else {})

    async def _launch(self) -> None:
        seed = self._context.seed("launch", self._stage, self._trial.number)
        server = await self._step(self._worker.launch(self._trial.candidate, seed))
        self._result = replace(self._result, server=server)
        self._warnings += server.warnings

    async def _find_load(self, run: BenchmarkRun) -> None:
        if run.workload is None or not run.workload.capacity or self._config.slo is None:
            return
        seconds = self._context.run.state.load_seconds
        search = LoadSearch(run.workload, self._config.slo, self._first_guess(run), seconds)
        self._searches[run.name] = search
        levels: list[LoadLevel] = []
        found = None
        while (probe := search.next()) is not None:
            repeat = self._next_repeat(run.name, "probe")
            load = run.at_rate(probe.rate, probe.requests)
            measurement = await self._measure(load, repeat.seed, probe.give_up)
            self._add(replace(repeat, holds=search.tell(probe, measurement)), measurement)
            levels = measurement.levels
            found = diagnose(levels, self._context_length)
            if found and found.is_refusal and found.share == 1:
                self._apply_failure_policy(levels)
        self._warnings += search.warnings
        # Where errors alone made the last probe miss, they are the reason to give.
        if search.result() is None and found and found.share > 1 - self._config.slo.attainment:
            self._apply_failure_policy(levels)
        self._set_load(run.name, search.result())

    async def _score(self) -> None:
        """A repeat of every run, then the next, so that each round gives a score to race on."""
        validation = self._config.analysis.finalist_validation
        planned = self._config.benchmark.repeats
        if self._trial.round is not None and validation is not None:
            planned = validation.repeats
        for done in range(1, planned + 1):
            for name in self._loads:
                await self._repeat_until(name, done, planned)
            if not all(self._tally.can_attain(name, planned) for name in self._loads):
                return
            if done < planned and await self._has_enough(done):
                for name in self._searches:
                    await self._repeat_until(name, done, done)
                return

    async def _repeat_until(self, name: str, done: int, planned: int) -> None:
        """A searched rate that turns out too high is lowered, and its repeats start over."""
        while True:
            while self._tally.count(name) < done:
                await self._repeat(name, "scored")
            if name not in self._searches or self._tally.can_attain(name, planned):
                return
            self._tally.withdraw(name)
            self._back_offs[name] += 1
            self._set_load(name, self._searches[name].back_off())

    async def _has_enough(self, done: int) -> bool:
        """Whether `adaptive_repeats` ends it here, ranked. A lost race ends it unranked."""
        scores = self._tally.scores()
        if self._trial.round is not None or self._trial.is_baseline or not scores:
            return False
        if self._race and (reason := await self._race(self._trial, scores)):
            raise StepFailed(FailureKind.LOST_RACE, reason)
        benchmark = self._config.benchmark
        if benchmark.adaptive_repeats is None or done < benchmark.min_repeats:
            return False
        baseline = next((r.score for r in self._context.run.searched if r.trial.is_baseline), None)
        if not baseline or fmean(scores) <= 0:
            return False
        ratio = fmean(scores) / baseline
        relative = ratio if self._config.objectives[0].maximize else 1 / ratio
        return relative < benchmark.adaptive_repeats.minimum_relative_score

    async def _sample_output(self) -> None:
        """After the timing, for a lossy finalist and the baseline that it is compared with."""
        if self._trial.round is None or self._config.engine.kind != "vllm":
            return
        quality, wait = self._config.quality, self._context.clock.wait
        if not self._trial.is_baseline and not self._context.guide.lossy(self._trial.candidate):
            return
        if quality.prompts:
            prompts = list(quality.prompts)
            completions = await wait(self._worker.complete(prompts, quality.max_tokens))
            self._result = replace(self._result, completions=completions)
        evaluated = any(r.number == self._trial.number and r.evaluation for r in self._reruns)
        if quality.command and not self._trial.is_baseline and not evaluated:
            self._result = replace(self._result, evaluation=await wait(self._worker.evaluate()))

    @property
    def _reruns(self) -> list[TrialResult]:
        return self._context.run.reruns

    async def _repeat(self, name: str, kind: Literal["scored", "warmup"]) -> None:
        repeat = self._next_repeat(name, kind)
        measurement = await self._measure(self._loads[name], repeat.seed)
        self._add(repeat, measurement)
        self._apply_failure_policy(measurement.levels)

    def _apply_failure_policy(self, levels: Sequence[LoadLevel]) -> None:
        """End the trial if too many requests failed, and the study if they would in any trial."""
        limit, length = self._config.benchmark.max_failure_percentage, self._context_length
        if (breach := check_failures(levels, limit, length)) is None:
            return
        breaking = [level for level in levels if check_failures([level], limit)][:1]
        found = diagnose(breaking, length)
        # A trial that got through shows that it is no property of the study.
        has_result = any(result.metrics for result in self._context.run.searched)
        if found and found.dooms(self._config) and not has_result:
            raise OptiserveError(
                f"The study stops, since no tuned setting can cure this. In {self._trial}, "
                f"{breach.message.removesuffix(found.remedy).strip()}\n{found.remedy}"
            )
        raise StepFailed(breach.kind, breach.message)

    @property
    def _context_length(self) -> int | None:
        return self._result.server.max_model_len if self._result.server else None

    def _next_repeat(self, name: str, kind: Literal["scored", "warmup", "probe"]) -> Repeat:
        index = self._tally.count(name, kind)
        seed = self._context.seed(kind, self._stage, name, index, self._back_offs[name])
        return Repeat(name, index, seed, levels=[], seconds=0.0, kind=kind)

    async def _measure(
        self, load: BenchmarkRun, seed: int, give_up: Backlog | None = None
    ) -> Measurement:
        self._keep_to_budget(load)
        measurement = await self._step(self._worker.measure(load, seed, give_up))
        if load.name not in self._searches:
            return measurement
        return replace(measurement, levels=[steady(level) for level in measurement.levels])

    def _keep_to_budget(self, load: BenchmarkRun) -> None:
        """A study that has no result yet goes on: a late answer is worth more than none."""
        budget, context = self._config.optimization.budget, self._context
        if budget is None:
            return
        lengths = [repeat.seconds for repeat in self._tally.repeats if repeat.run == load.name][-1:]
        if (workload := load.workload) and workload.rate and workload.requests:
            lengths.append(workload.requests / workload.rate)
        late = context.clock.now() + max(lengths, default=0.0) > budget
        if late and any(result.state == "complete" for result in context.run.searched):
            raise StepFailed(FailureKind.OUT_OF_TIME, "its next load would end after the budget")

    def _add(self, repeat: Repeat, measurement: Measurement) -> None:
        self._context.run.keep(self._trial, repeat, measurement)
        repeat = self._tally.add(repeat, measurement)
        if repeat.kind == "scored":
            self._warnings += measurement.warnings
        self._context.observer.measured(self._worker.slot.name, self._trial, repeat)

    def _set_load(self, name: str, found: Probe | None) -> None:
        if found is None:
            raise StepFailed(FailureKind.MISSED_SLO, self._searches[name].missed)
        self._loads[name] = self._loads[name].at_rate(found.rate, found.requests)

    def _first_guess(self, run: BenchmarkRun) -> float | None:
        """The nearest trial's capacity, scaled by how the model expects ours to differ from it."""
        ours = self._trial.candidate

        def distance(other: TrialResult) -> int:
            mine, theirs = ours.params | ours.env, other.candidate.params | other.candidate.env
            return sum(mine.get(name) != theirs.get(name) for name in mine.keys() | theirs.keys())

        known = [r for r in reversed(self._context.run.searched) if run.name in r.capacity]
        expected = self._context.guide.capacity(ours, run)
        if not known:
            return expected
        nearest = min(known, key=distance)
        expected_there = self._context.guide.capacity(nearest.candidate, run)
        scale = expected / expected_there if expected and expected_there else 1.0
        return nearest.capacity[run.name] * scale

    async def _step(self, work: Awaitable[Step]) -> Step:
        clock = self._context.clock
        try:
            outcome = await clock.wait(work)
        except StepFailed as error:
            await clock.elapse(error.seconds)
            raise
        await clock.elapse(outcome.seconds)
        return outcome

    def _hear(self, event: Event) -> None:
        if isinstance(event, LogText):
            self._context.run.log(self._trial, event)
        self._context.observer.event(self._worker.slot.name, event)
