"""One launch of one candidate, stepped by the driver: launch, find the load, measure, check."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.limits import amount
from optiserve.flags.equality import changed
from optiserve.records.candidate import Launch
from optiserve.records.errors import OptiserveError
from optiserve.records.events import Event, LogText
from optiserve.records.failure import Failure, FailureKind, StepFailed
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts
from optiserve.records.notices import (
    Notice,
)
from optiserve.records.request import LoadLevel
from optiserve.records.trial import Evidence, Repeat, RepeatKind, SentLoad, Trial, TrialResult
from optiserve.records.worker import Worker
from optiserve.scoring.capacity import LoadSearch, Probe
from optiserve.scoring.policy import check_failures
from optiserve.scoring.probe import steady
from optiserve.scoring.quality import lossy_differences
from optiserve.scoring.refusals import diagnose
from optiserve.scoring.trial import Scorecard, score_load
from optiserve.search.racing import EarlyStop
from optiserve.study.context import Context
from optiserve.study.traffic import paced_runs
from optiserve.traffic.source import TYPICAL_PACE

Race: TypeAlias = Callable[[Trial, Sequence[float]], Awaitable[EarlyStop | None]]
"""Given a trial's scores so far, it says whether to stop measuring the trial."""

Step = TypeVar("Step", ServerFacts, Measurement)


class TrialRunner:
    """Makes one attempt at a trial, and gathers its evidence.

    It leaves the server running, so that the caller can store the result while the server stops.
    """

    def __init__(
        self,
        context: Context,
        trial: Trial,
        launch: Launch,
        worker: Worker[BenchmarkRun],
        race: Race,
    ) -> None:
        self._context = context
        self._config = context.config
        self._trial = trial
        self._launch = launch
        self._worker = worker
        self._slot = worker.slot
        self._race = race
        self._runs = paced_runs(self._config, context.traffic)
        """Each benchmark run, at the rate that its load search has found, if it has one."""
        self._searches: dict[str, LoadSearch] = {}
        self._restarts = dict.fromkeys(self._runs, 0)
        """How often each run's loads were given up, after which they take new seeds."""
        self._loads: list[tuple[SentLoad, Repeat]] = []
        self._warnings: list[Notice] = []
        self._server: ServerFacts | None = None
        self._completions: list[Completion] = []
        self._evaluation: Evaluation | None = None
        self._failure: Failure | None = None
        # All trials of the search meet the same seeds, and so do all launches of one round.
        self._stage = None if trial.round is None else (len(context.run.searched), trial.round)

    async def run(self) -> Failure | None:
        """Launch the server and load it. Return the failure that ended the attempt, if any."""
        self._context.run.begin(self._trial)
        self._worker.listener = self._forward
        try:
            seed = self._context.seed("launch", self._stage, self._trial.number)
            self._server = await self._step(self._worker.launch(self._launch, seed))
            self._warnings += self._server.warnings
            for run in self._config.benchmark.runs:
                await self._find_load(run)
                for _ in range(self._config.benchmark.warmup_repeats):
                    await self._repeat(run.name, "warmup")
            await self._measure_repeats()
            await self._sample_output()
        except StepFailed as error:
            self._failure = error.failure
        return self._failure

    def evidence(
        self, card: str | None, neighbours: int, attempts: int, started: float
    ) -> Evidence:
        """Return all that `run` saw, with the circumstances that only the caller knows."""
        workloads = {name: self._runs[name].workload for name in self._searches}
        return Evidence(
            self._trial,
            self._failure,
            loads=[load for load, _ in self._loads],
            capacity={name: each.rate for name, each in workloads.items() if each and each.rate},
            server=self._server,
            predicted_kv_tokens=self._context.predictor.kv_tokens(self._launch),
            completions=self._completions,
            evaluation=self._evaluation,
            worker=self._slot.name,
            devices=list(self._slot.devices[: self._launch.gpus]),
            card=card,
            neighbours=neighbours,
            attempts=attempts,
            started=started,
            seconds=self._context.clock.now() - started,
            warnings=list(dict.fromkeys(self._warnings)),
        )

    async def _find_load(self, run: BenchmarkRun) -> None:
        if run.workload is None or not run.workload.capacity or self._config.slo is None:
            return
        seconds = self._context.run.state.load_seconds
        search = LoadSearch(run.workload, self._config.slo, self._first_guess(run), seconds)
        self._searches[run.name] = search
        levels: list[LoadLevel] = []
        found = None
        while (probe := search.next()) is not None:
            at_rate = run.at_rate(probe.rate, probe.requests)
            measurement = await self._measure(at_rate, "probe", probe.give_up)
            self._add(run.name, "probe", measurement, holds=search.tell(probe, measurement))
            levels = measurement.levels
            found = diagnose(levels, self._context_length)
            if found and found.is_refusal and found.share == 1:
                self._apply_failure_policy(levels)
        self._warnings += search.warnings
        # Where errors alone made the last probe miss, they are the reason to give.
        if search.result() is None and found and found.share > 1 - self._config.slo.attainment:
            self._apply_failure_policy(levels)
        self._set_load(run.name, search.result())

    async def _measure_repeats(self) -> None:
        """Send a repeat of every run, then the next, so that each pass gives a score to race on."""
        validation = self._config.analysis.finalist_validation
        planned = self._config.benchmark.repeats
        if self._trial.round is not None and validation is not None:
            planned = validation.repeats
        for done in range(1, planned + 1):
            for name in self._runs:
                await self._repeat_until(name, done, planned)
            scorecard = Scorecard(self._config, self._loads)
            if done == planned or not all(scorecard.can_attain(run, planned) for run in self._runs):
                return
            if (scores := scorecard.by_repeat()) and (
                stop := await self._race(self._trial, scores)
            ):
                if stop.lost:
                    raise StepFailed(FailureKind.LOST_RACE, stop.lost)
                for name in self._searches:
                    await self._repeat_until(name, done, done)
                return

    async def _repeat_until(self, name: str, done: int, planned: int) -> None:
        """Bring a run up to `done` repeats. If its searched rate is too high, start over lower."""
        while True:
            while self._count(name, "scored") < done:
                await self._repeat(name, "scored")
            scorecard = Scorecard(self._config, self._loads)
            if name not in self._searches or scorecard.can_attain(name, planned):
                return
            # What was sent at that rate now serves as probes that did not hold.
            for place, (load, _) in enumerate(self._loads):
                if (load.run, load.kind) == (name, "scored"):
                    probe = replace(
                        load, kind="probe", index=self._count(name, "probe"), holds=False
                    )
                    self._loads[place] = probe, score_load(self._config, self._launch.gpus, probe)
            self._restarts[name] += 1
            self._set_load(name, self._searches[name].back_off())

    async def _sample_output(self) -> None:
        """Check the text of a lossy finalist and of the baseline, once their timing is done."""
        config, trial, wait = self._config, self._trial, self._context.clock.wait
        if trial.round is None or not config.engine.capabilities.measures:
            return
        if not trial.is_baseline and not lossy_differences(config, trial.candidate):
            return
        quality, reruns = config.quality, self._context.run.reruns
        if quality.prompts:
            prompts = list(quality.prompts)
            self._completions = await wait(self._worker.complete(prompts, quality.max_tokens))
        evaluated = any(rerun.number == trial.number and rerun.evaluation for rerun in reruns)
        if quality.command and not trial.is_baseline and not evaluated:
            self._evaluation = await wait(self._worker.evaluate())

    async def _repeat(self, name: str, kind: RepeatKind) -> None:
        measurement = await self._measure(self._runs[name], kind)
        self._add(name, kind, measurement)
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
        return self._server.max_model_len if self._server else None

    def _count(self, name: str, kind: RepeatKind) -> int:
        return sum((load.run, load.kind) == (name, kind) for load, _ in self._loads)

    def _next_seed(self, name: str, kind: RepeatKind) -> int:
        index = self._count(name, kind)
        return self._context.seed(kind, self._stage, name, index, self._restarts[name])

    async def _measure(
        self, load: BenchmarkRun, kind: RepeatKind, give_up: Backlog | None = None
    ) -> Measurement:
        """Send a load. If the client delays it, it is sent once more, and then the trial ends."""
        for is_last in (False, True):
            self._keep_to_budget(load)
            seed = self._next_seed(load.name, kind)
            found = await self._step(self._worker.measure(self._drawn(load, seed), seed, give_up))
            # A probe with no backlog is only a first guess, and an abandoned one filled the server.
            is_judged = kind == "scored" or (give_up is not None and not found.abandoned)
            if not (found.delayed and is_judged):
                break
            if is_last:
                raise StepFailed(FailureKind.CLIENT_DELAYED, found.delayed)
            self._restarts[load.name] += 1
        if load.name not in self._searches:
            return found
        return replace(found, levels=[steady(level) for level in found.levels])

    def _drawn(self, run: BenchmarkRun, seed: int) -> BenchmarkRun:
        """Attach a workload's requests, with the past that this server's cache would hold."""
        traffic, server = self._context.traffic.get(run.name), self._server
        if traffic is None or run.workload is None or server is None:
            return run
        cache_tokens = 0 if server.prefix_caching is False else server.kv_cache_tokens or 0
        cache_tokens *= int(amount(self._launch.settings.get("data-parallel-size"))) or 1
        load = traffic.draw(run.workload, seed, cache_tokens, self._pace(run.name))
        return run.with_value("drawn", load)

    def _pace(self, name: str) -> float:
        """Return the seconds that replies took for each token in the last probe that held."""
        held = [load for load, _ in self._loads if load.run == name and load.holds]
        requests = held[-1].measurement.levels[0].requests if held else []
        tokens = sum(request.output_tokens for request in requests)
        return sum(request.latency for request in requests) / tokens if tokens else TYPICAL_PACE

    def _keep_to_budget(self, load: BenchmarkRun) -> None:
        """End the trial if this load would pass the budget, unless the study has no result yet."""
        budget, context = self._config.optimization.budget, self._context
        if budget is None:
            return
        lengths = [repeat.seconds for _, repeat in self._loads if repeat.run == load.name][-1:]
        if (workload := load.workload) and workload.rate and workload.requests:
            lengths.append(workload.requests / workload.rate)
        late = context.clock.now() + max(lengths, default=0.0) > budget
        if late and any(result.state == "complete" for result in context.run.searched):
            raise StepFailed(FailureKind.OUT_OF_TIME, "its next load would end after the budget")

    def _add(
        self, name: str, kind: RepeatKind, measurement: Measurement, holds: bool | None = None
    ) -> None:
        index, seed = self._count(name, kind), self._next_seed(name, kind)
        load = SentLoad(name, kind, index, seed, measurement, holds)
        self._context.run.keep(self._trial, load)
        limit = self._config.benchmark.max_failure_percentage
        ranked = kind == "scored" and not check_failures(measurement.levels, limit)
        repeat = score_load(self._config, self._launch.gpus, load, ranked)
        self._loads.append((load, repeat))
        if kind == "scored":
            self._warnings += measurement.warnings
        self._context.observer.measured(self._slot.name, self._trial, repeat)

    def _set_load(self, name: str, found: Probe | None) -> None:
        if found is None:
            raise StepFailed(FailureKind.MISSED_SLO, self._searches[name].missed)
        self._runs[name] = self._runs[name].at_rate(found.rate, found.requests)

    def _first_guess(self, run: BenchmarkRun) -> float | None:
        """Return the nearest trial's capacity, scaled by the predicted difference from ours."""
        ours, predictor = self._trial.candidate, self._context.predictor

        def distance(other: TrialResult) -> int:
            theirs = other.candidate
            return len(changed(ours.params | ours.env, theirs.params | theirs.env))

        known = [r for r in reversed(self._context.run.searched) if run.name in r.capacity]
        expected = predictor.capacity(self._launch, run)
        if not known:
            return expected
        nearest = min(known, key=distance)
        expected_there = predictor.capacity(self._config.launch(nearest.candidate), run)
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

    def _forward(self, event: Event) -> None:
        if isinstance(event, LogText):
            self._context.run.log(self._trial, event)
        self._context.observer.event(self._worker.slot.name, event)
