"""A trial's repeats, and the score that they add up to."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from optiserve.config.optimization import Constraint, Objective
from optiserve.config.study import StudyConfig
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.measurement import Measurement
from optiserve.records.request import LoadLevel
from optiserve.records.trial import LevelResult, Repeat, TrialResult
from optiserve.scoring.figures import figure, is_goodput
from optiserve.scoring.metrics import summarize
from optiserve.scoring.policy import check_failures


@dataclass
class _Demand:
    """One load level of one run, through its repeats."""

    results: list[LevelResult] = field(default_factory=list)
    levels: list[LoadLevel] = field(default_factory=list)

    @property
    def judged(self) -> int:
        return sum(result.metrics.judged for result in self.results)

    @property
    def attainment(self) -> float:
        return sum(result.metrics.met for result in self.results) / max(1, self.judged)

    @property
    def goodput(self) -> float:
        return fmean(result.metrics.goodput for result in self.results)

    def series(self, label: str) -> list[float]:
        return [result.figures[label] for result in self.results]


class Tally:
    """Collects one launch's measurements. The study and a later rescoring both score through it."""

    def __init__(self, config: StudyConfig, gpus: int) -> None:
        self._config = config
        self._gpus = gpus
        self._target = config.slo.attainment if config.slo else 0.0
        self._scored: dict[str, list[tuple[Repeat, list[LoadLevel]]]] = {}
        self.repeats: list[Repeat] = []
        self.breach: Failure | None = None
        """The first break of the failure policy."""

    def add(self, repeat: Repeat, measurement: Measurement) -> Repeat:
        """Fill in `repeat`, which names the run, index, seed and kind, from its measurement."""
        if repeat.kind != "probe" and self.breach is None:
            limit = self._config.benchmark.max_failure_percentage
            self.breach = check_failures(measurement.levels, limit)
        scored = repeat.kind == "scored" and self.breach is None
        watts = measurement.gpu.watts if measurement.gpu else None
        repeat = replace(
            repeat,
            levels=[self._level_result(level, watts, scored) for level in measurement.levels],
            seconds=measurement.seconds,
            counters=measurement.counters,
            gpu=measurement.gpu,
        )
        self.repeats.append(repeat)
        if scored:
            self._scored.setdefault(repeat.run, []).append((repeat, measurement.levels))
        return repeat

    def count(self, run: str, kind: str = "scored") -> int:
        return sum(repeat.run == run and repeat.kind == kind for repeat in self.repeats)

    def withdraw(self, run: str) -> None:
        """Make probes of a run's scored repeats, whose rate proved too high."""
        for repeat, _ in self._scored.pop(run, []):
            probe = replace(repeat, kind="probe", index=self.count(run, "probe"), holds=False)
            self.repeats[self.repeats.index(repeat)] = probe

    def attains(self, run: str) -> bool:
        return bool(self._attaining(run))

    def can_attain(self, run: str, repeats: int) -> bool:
        """Whether some level would attain if every request of its remaining repeats were good."""
        share_done = len(self._scored[run]) / repeats
        return any(
            (1 - demand.attainment) * share_done <= 1 - self._target + 1e-9
            for demand in self._demands(run)
        )

    def scores(self) -> list[float]:
        """The first objective for each repeat so far; none while a run misses the SLO."""
        if not all(self.attains(run) for run in self._scored):
            return []
        objective = self._config.objectives[0]
        by_run = [self._series(run, objective) for run in self._scored]
        return [_combine(repeat, objective) for repeat in zip(*by_run, strict=False)]

    def judge(self, result: TrialResult) -> TrialResult:
        """`result` with its repeats, metrics, score and any reason to prune it."""
        result = replace(result, repeats=list(self.repeats))
        failure = result.failure or self.breach
        # What a broken server or benchmark measured beforehand is no partial score.
        if not self._scored or (failure and failure.kind is not FailureKind.LOST_RACE):
            return replace(result, failure=failure)

        judged_by = {run: self._judged_by(run) for run in self._scored}
        slo = self._config.slo
        metrics = {run: summarize(demand.levels, slo) for run, demand in judged_by.items()}
        worst = min(judged_by, key=lambda run: judged_by[run].attainment)
        violations = {"slo": self._target - judged_by[worst].attainment} if slo else {}
        if not self.attains(worst):
            missed = Failure(FailureKind.MISSED_SLO, self._miss(worst, judged_by[worst]))
            return replace(result, failure=missed, metrics=metrics, violations=violations)

        for constraint in self._config.optimization.constraints:
            excess, value = self._worst_excess(constraint)
            violations[constraint.label] = max(excess, violations.get(constraint.label, excess))
            if excess > 0 and failure is None:
                failure = _broken(constraint, value)
        values = [
            _combine([fmean(self._series(run, objective)) for run in self._scored], objective)
            for objective in self._config.objectives
        ]
        return replace(
            result,
            failure=failure,
            values=values,
            scores=self.scores(),
            violations=violations,
            metrics=metrics,
        )

    def _level_result(self, level: LoadLevel, watts: float | None, scored: bool) -> LevelResult:
        metrics = summarize([level], self._config.slo)
        wanted: list[Objective | Constraint] = []
        if scored:
            wanted = [*self._config.objectives, *self._config.optimization.constraints]
        figures = {one.label: figure(one, level, metrics, self._gpus, watts) for one in wanted}
        return LevelResult(metrics, level.concurrency, level.rate, figures)

    def _demands(self, run: str) -> list[_Demand]:
        """Levels match by position, unless the profile chose other levels in each repeat."""
        repeats = [list(zip(r.levels, raw, strict=True)) for r, raw in self._scored[run]]
        if len({tuple(result.concurrency for result, _ in pairs) for pairs in repeats}) > 1:
            repeats = [[max(pairs, key=lambda pair: self._merit(pair[0]))] for pairs in repeats]
        return [
            _Demand([result for result, _ in column], [level for _, level in column])
            for column in zip(*repeats, strict=True)
        ]

    def _merit(self, result: LevelResult) -> tuple[float, float]:
        return min(result.metrics.attainment, self._target), result.metrics.goodput

    def _attaining(self, run: str) -> list[_Demand]:
        return [demand for demand in self._demands(run) if demand.attainment >= self._target]

    def _judged_by(self, run: str) -> _Demand:
        """The best level that attains, or else the closest."""
        return max(self._demands(run), key=lambda d: (min(d.attainment, self._target), d.goodput))

    def _series(self, run: str, objective: Objective) -> list[float]:
        if is_goodput(objective):
            return self._judged_by(run).series(objective.label)
        by_level = [demand.series(objective.label) for demand in self._attaining(run)]
        return [fmean(repeat) for repeat in zip(*by_level, strict=True)]

    def _worst_excess(self, constraint: Constraint) -> tuple[float, float]:
        """The excess as a share of the bound, and the value, at the level that fares worst."""
        values = [
            fmean(demand.series(constraint.label))
            for run in self._scored
            for demand in self._attaining(run)
        ]
        if constraint.max is not None:
            return (max(values) - constraint.max) / max(1.0, constraint.max), max(values)
        bound = constraint.min or 0.0
        return (bound - min(values)) / max(1.0, bound), min(values)

    def _miss(self, run: str, demand: _Demand) -> str:
        misses: Counter[str] = sum((Counter(r.metrics.misses) for r in demand.results), Counter())
        limit, count = misses.most_common(1)[0]
        cause = "failed"
        if limit != "errors":
            cause = f"were past slo.{limit} ({1000 * getattr(self._config.slo, limit):g} ms)"
        where = f" in {run}" if len(self._config.benchmark.runs) > 1 else ""
        return (
            f"{demand.attainment:.1%} of requests met it{where}, {self._target:.1%} must; "
            f"{count} of {demand.judged} {cause}"
        )


def _combine(by_run: Sequence[float], objective: Objective) -> float:
    """Goodput's mean is geometric, so that the run with the shortest requests does not decide."""
    if is_goodput(objective):
        return math.pow(math.prod(by_run), 1 / len(by_run))
    return fmean(by_run)


def _broken(constraint: Constraint, value: float) -> Failure:
    bound = f"under {constraint.min:g}" if constraint.max is None else f"over {constraint.max:g}"
    return Failure(FailureKind.BROKE_CONSTRAINT, f"{constraint.label} was {value:.4g}, {bound}")
