"""Which stored launches speak for the baseline, and which for the best tuned trial."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from optiserve.flags.parallelism import gpus_needed
from optiserve.records.candidate import Settings
from optiserve.records.metrics import Metrics
from optiserve.records.trial import Repeat, TrialResult
from optiserve.scoring.verdict import best_of
from optiserve.store.stored import StoredRun


@dataclass(frozen=True)
class Side:
    """One configuration, with the launches that its figures are taken from."""

    result: TrialResult
    """Its trial in the search."""
    launches: list[TrialResult]
    settings: Settings

    @property
    def name(self) -> str:
        return str(self.result.trial)

    @property
    def phrase(self) -> str:
        """Its name inside a sentence."""
        return "the baseline" if self.result.trial.is_baseline else self.name

    @property
    def gpus(self) -> int:
        return gpus_needed(self.settings)

    @property
    def fresh(self) -> bool:
        return self.launches[0].trial.round is not None

    def metrics(self, run: str) -> list[Metrics]:
        return [launch.metrics[run] for launch in self.launches if run in launch.metrics]

    def mean(self, run: str, figure: Callable[[Metrics], float | None]) -> float | None:
        return mean(figure(metrics) for metrics in self.metrics(run))

    def capacity(self, run: str) -> float | None:
        return mean(launch.capacity.get(run) for launch in self.launches)

    def repeats(self, run: str, kind: str = "scored") -> list[Repeat]:
        every = (repeat for launch in self.launches for repeat in launch.repeats)
        return [repeat for repeat in every if repeat.run == run and repeat.kind == kind]


@dataclass(frozen=True)
class Comparison:
    baseline: Side | None
    tuned: Side | None
    """The winner if that is a tuned trial, or else the one that came closest."""
    chosen: Side | None
    """The one to deploy: the verdict's winner, or before a verdict the best so far."""

    @property
    def sides(self) -> list[Side]:
        return [side for side in (self.baseline, self.tuned) if side]


def compare(stored: StoredRun) -> Comparison:
    """Fresh reruns are used only if both sides have them, so that like stands beside like."""
    chosen = chosen_trial(stored)
    tuned = chosen if chosen and not chosen.trial.is_baseline else _runner_up(stored)
    results = [result for result in (stored.baseline, tuned) if result]
    again = {
        result.number: [r for r in stored.reruns if r.number == result.number and r.metrics]
        for result in results
    }
    fresh = all(again[result.number] for result in results if result.metrics)

    def side(result: TrialResult | None) -> Side | None:
        if result is None:
            return None
        launches = again[result.number] if fresh else []
        return Side(result, launches or [result], stored.config.launch(result.candidate).settings)

    return Comparison(side(stored.baseline), side(tuned), side(chosen))


def chosen_trial(stored: StoredRun) -> TrialResult | None:
    verdict = stored.state.verdict
    if verdict is None:
        return best_of(stored.config, stored.searched)
    return next((result for result in stored.searched if result.number == verdict.winner), None)


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are known."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _runner_up(stored: StoredRun) -> TrialResult | None:
    tuned = [result for result in stored.searched if not result.trial.is_baseline]
    scores: dict[int, list[float]] = {}
    for rerun in stored.reruns:
        if rerun.state == "complete" and rerun.values[0] > 0:
            scores.setdefault(rerun.number, []).append(rerun.values[0])
    out = {rerun.number for rerun in stored.reruns if rerun.state == "pruned"}
    if finalists := [result for result in tuned if result.number in scores.keys() - out]:
        pick = max if stored.config.objectives[0].maximize else min
        return pick(finalists, key=lambda result: geometric_mean(scores[result.number]))
    near = [result for result in tuned if result.metrics]
    return best_of(stored.config, tuned) or min(near, key=lambda r: r.excess, default=None)
