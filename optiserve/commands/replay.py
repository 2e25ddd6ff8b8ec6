"""The study loop over a table of measured rows, in virtual time."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from optiserve.cluster.local_worker import LocalWorker
from optiserve.config.dimension import Dimension
from optiserve.config.study import StudyConfig
from optiserve.engines.replay.engine import SCORE, Recording, ReplayEngine
from optiserve.engines.replay.sheet import plain
from optiserve.engines.replay.table import Row, Table
from optiserve.records.candidate import Candidate, FlagValue
from optiserve.records.errors import InputError
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.machine import Slot
from optiserve.records.trial import Trial, TrialResult
from optiserve.records.verdict import Verdict
from optiserve.report.notices import describe
from optiserve.search.priors import EarlierRun
from optiserve.search.samplers.one_at_a_time import SWEEP_ORDER
from optiserve.search.search import Search
from optiserve.store.database import create_study
from optiserve.store.memory import MemoryRun
from optiserve.store.mirror import OptunaMirror
from optiserve.study.clock import VirtualClock
from optiserve.study.context import Context
from optiserve.study.loading import parse_config
from optiserve.study.loop import run_loop
from optiserve.study.observer import Observer

DEFAULT_TRIALS = 30
"""The limit of a replay that is given none, unless its sampler ends by itself."""


@dataclass(frozen=True)
class ReplayedLaunch:
    row: Row
    repeats: int
    seconds: float
    finalist: bool


@dataclass(frozen=True)
class Replayed:
    """The course and the outcome of one seeded replay."""

    seed: int
    launches: list[ReplayedLaunch]
    """The baseline, the search's trials and the finalists' reruns, in that order."""
    winner: Row | None
    verdict: Verdict


class Replay:
    """A table as a study whose first row is the baseline and whose other rows are its space."""

    def __init__(
        self,
        table: Table,
        *,
        sampler: str = "auto",
        trials: int | None = None,
        budget: float | None = None,
        noise: float = 0.02,
        warm_start: Sequence[Table] = (),
    ) -> None:
        # A column may be called anything, and no flag's meaning may reach the search.
        self._flags = {
            name: plain(name) if plain(name) in SWEEP_ORDER else f"column-{position:04}"
            for position, name in enumerate(table.params)
        }
        baseline, *others = table.rows
        self._screen = _FirstRow(self._candidate(baseline))
        self._candidates = [self._candidate(row) for row in others]
        self._rows = {Candidate().key: baseline}
        self._rows |= {one.key: row for one, row in zip(self._candidates, others, strict=True)}
        self._recording = Recording(self._score_of(table), noise)
        self._priors = [self._prior(earlier) for earlier in warm_start]
        if trials is None and budget is None and sampler not in ("grid", "one_at_a_time"):
            trials = DEFAULT_TRIALS
        self._config = self._study(table, {"sampler": sampler, "trials": trials, "budget": budget})

    def run(
        self, seed: int, observer: Observer | None = None, speed: Callable[[], float] = lambda: 1.0
    ) -> Replayed:
        """`speed` is asked at each launch for a factor on its score, to stage a drift."""
        config = self._config.with_value("experiment.seed", seed)
        run, clock = MemoryRun.of(config, seed, describe), VirtualClock()
        study = create_study(config, None, "replay")
        mirror = OptunaMirror(study, config, self._screen.baseline.params)
        search = Search(
            config, mirror, screen=self._screen, priors=self._priors, rows=self._candidates
        )
        recording = replace(self._recording, speed=speed)
        worker = LocalWorker(Slot("replay"), partial(ReplayEngine, recording))
        context = Context(config, run, clock, observer or Observer())
        verdict = clock.run(run_loop(context, [worker], search))
        rows = {result.number: self.launch(result).row for result in run.searched}
        launches = [self.launch(result) for result in (*run.searched, *run.reruns)]
        winner = None if verdict.winner is None else rows[verdict.winner]
        return Replayed(seed, launches, winner, verdict)

    def launch(self, result: TrialResult) -> ReplayedLaunch:
        row = self._rows[result.candidate.key]
        return ReplayedLaunch(
            row, len(result.repeats), result.seconds, result.trial.round is not None
        )

    def _candidate(self, row: Row) -> Candidate:
        return Candidate({self._flags[name]: value for name, value in row.settings.items()})

    def _score_of(self, table: Table) -> Callable[[Candidate], float | None]:
        scores = [row.score for row in table.rows if row.score is not None]
        if min(scores) < 0 <= max(scores):
            raise InputError(
                "The objective has both signs, and noise and gains are relative to it.\n"
                "Replay a quantity such as throughput, or a latency with its sign reversed."
            )
        return lambda candidate: _positive(self._rows[candidate.key].score)

    def _prior(self, table: Table) -> EarlierRun:
        crash = Failure(FailureKind.CRASHED, "its row has no score")
        return EarlierRun(
            [
                TrialResult(Trial(row.index, self._candidate(row)), crash)
                if row.score is None
                else TrialResult(Trial(row.index, self._candidate(row)), values=[row.score])
                for row in table.rows
            ]
        )

    def _study(self, table: Table, limits: dict[str, object]) -> StudyConfig:
        config = parse_config(
            {
                "server": {"model": "replayed/table"},
                "workload": {"prompt_tokens": 1, "output_tokens": 1, "load": {"concurrency": 1}},
                "optimization": {k: v for k, v in limits.items() if v is not None},
            },
            name="replay",
        )
        tune = {}
        for name, flag in self._flags.items():
            cells = {
                json.dumps(row.settings[name]): row.settings[name]
                for row in table.rows
                if name in row.settings
            }
            if cells:
                tune[flag] = Dimension(values=tuple(cells[text] for text in sorted(cells)))
        objective = config.objectives[0].with_value("metric", SCORE)
        config = config.with_tune(tune).with_value("engine.kind", "replay")
        return config.with_value("optimization.objectives", (objective,))


@dataclass(frozen=True)
class _FirstRow:
    """The screen of a replay: it refuses nothing, and says where the baseline stands."""

    baseline: Candidate

    def refusal(self, candidate: Candidate) -> str | None:
        return None

    def effective(self, candidate: Candidate) -> dict[str, FlagValue]:
        return candidate.params or self.baseline.params


def _positive(score: float | None) -> float | None:
    """Turn a negated latency into its reciprocal, which ranks alike and has the same noise."""
    return -1 / score if score is not None and score < 0 else score
