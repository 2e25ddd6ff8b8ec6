"""One study of the product on the hidden server, and what its stored run says."""

import functools
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from benchmarks.one_hour.engine import HiddenEngine
from benchmarks.one_hour.studies import Study
from optiserve.cluster.local_worker import LocalWorker, local_workers
from optiserve.commands.validate import preview
from optiserve.config.study import StudyConfig
from optiserve.records.candidate import BASELINE, Candidate
from optiserve.records.machine import Slot
from optiserve.records.trial import TrialResult
from optiserve.records.verdict import Verdict
from optiserve.report.notices import describe
from optiserve.store.stored import StoredRun, read_run
from optiserve.study.observer import Observer
from optiserve.study.session import run_session


@dataclass(frozen=True)
class Launched:
    """One launch, of the search or of the reruns."""

    label: str
    candidate: Candidate
    stated: float | None
    loads: int
    gpu_minutes: float


@dataclass(frozen=True)
class Answer:
    """What a study cost and claimed. Nothing here has been compared with a reference."""

    seed: int
    verdict: Verdict
    launches: list[Launched]
    has_reruns: bool
    pick: Candidate
    """The verdict's winner. With none, a user would keep the baseline."""
    stated_pick: float | None
    stated_baseline: float | None
    finalist: Candidate | None
    """The one whose gain the verdict gives."""
    estimated_minutes: float | None
    driver_share: float
    """The CPU seconds outside the hidden server, over the seconds on the study's clock."""

    @property
    def gpu_minutes(self) -> float:
        return sum(each.gpu_minutes for each in self.launches)


def run_study(study: Study, budget: str | None, seed: int) -> Answer:
    """Run the product's own loop with its defaults, in this process."""
    engines: list[HiddenEngine] = []

    def engine(config: StudyConfig, *worker: Any) -> HiddenEngine:
        engines.append(HiddenEngine(config, study.hidden, *worker))
        return engines[-1]

    def pool(
        config: StudyConfig, slots: list[Slot], _: object
    ) -> AbstractContextManager[list[LocalWorker]]:
        return local_workers(config, slots, functools.partial(engine, config))

    with tempfile.TemporaryDirectory() as folder:
        limits = {"optimization": {"budget": budget}} if budget else {}
        config = study.config(experiment={"output_dir": folder, "seed": seed}, **limits)
        estimate = preview(config).estimated_gpu_minutes
        began = time.process_time()
        path = run_session(config, Observer(), describe, pool=pool)
        driver = time.process_time() - began - sum(each.cpu_seconds for each in engines)
        return _answer(read_run(path), estimate, driver)


def _answer(run: StoredRun, estimate: float | None, driver_seconds: float) -> Answer:
    verdict, results = run.state.shown_verdict, [*run.searched, *run.reruns]
    # A finalist is what its reruns launched, which may be less than the search had changed.
    pick = {each.number: each.candidate for each in results}.get(
        -1 if verdict.winner is None else verdict.winner, BASELINE
    )
    launches = [
        Launched(
            str(each.trial),
            each.candidate,
            _capacity([each]),
            len(each.repeats),
            each.seconds * run.config.launch(each.candidate).gpus / 60,
        )
        for each in results
        if each.launched
    ]
    return Answer(
        seed=run.state.seed,
        verdict=verdict,
        launches=launches,
        has_reruns=any(not r.trial.is_baseline and r.state == "complete" for r in run.reruns),
        pick=pick,
        stated_pick=_stated(run, pick),
        stated_baseline=_stated(run, BASELINE),
        finalist=_best_finalist(run.reruns) if pick == BASELINE else pick,
        estimated_minutes=estimate,
        driver_share=driver_seconds / run.state.seconds,
    )


def _stated(run: StoredRun, candidate: Candidate) -> float | None:
    rerun, searched = (
        _capacity([each for each in results if each.candidate == candidate])
        for results in (run.reruns, run.searched)
    )
    return rerun or searched


def _capacity(results: Sequence[TrialResult]) -> float | None:
    rates = [rate for each in results for rate in each.capacity.values()]
    return fmean(rates) if rates else None


def _best_finalist(reruns: Sequence[TrialResult]) -> Candidate | None:
    """Return the finalist that scored best, of those that were never pruned in a rerun."""
    pruned = {each.number for each in reruns if each.state == "pruned" and not each.out_of_time}
    held = [r for r in reruns if r.values and not r.trial.is_baseline and r.number not in pruned]

    def score(result: TrialResult) -> float:
        return fmean(each.values[0] for each in held if each.number == result.number)

    return max(held, key=score).candidate if held else None
