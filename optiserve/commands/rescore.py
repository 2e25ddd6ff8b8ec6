"""A run's stored requests, judged again under another SLO or failure policy."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from optiserve.config.benchmark import Benchmark
from optiserve.config.dump import dump_config
from optiserve.config.study import Slo, StudyConfig
from optiserve.flags.lossy import lossy_differences
from optiserve.flags.parallelism import gpus_needed
from optiserve.records.errors import InputError
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.measurement import Measurement
from optiserve.records.trial import TrialResult
from optiserve.records.verdict import Verdict
from optiserve.report.checks import file_names
from optiserve.report.deployment import readable_flag_help
from optiserve.report.facts import slo_text
from optiserve.report.optuna_study import add_results, with_storage
from optiserve.report.wording import count
from optiserve.scoring.tally import Tally
from optiserve.scoring.verdict import best_of, decide
from optiserve.store.database import open_study
from optiserve.store.files import DamagedFile, replace_file, write_record, writing
from optiserve.store.folder import RunFolder
from optiserve.store.latest import new_stamp
from optiserve.store.layout import REQUESTS_FILE, TRIAL_FILE, Layout
from optiserve.store.stored import StoredRun

_JUDGEMENTS = (FailureKind.FAILED_REQUESTS, FailureKind.MISSED_SLO, FailureKind.BROKE_CONSTRAINT)
_NOT_RESCORED = "not rescored"
_CAPACITY_NOTE = (
    "A searched capacity cannot be rescored: under a looser SLO a trial would carry more than "
    "its score, and one that misses a tighter SLO might meet it at a lower load. Run the study "
    "again with the new SLO and the old run as optimization.warm_start."
)


def rescore(
    stored: StoredRun,
    slo: Mapping[str, object],
    policy: Mapping[str, object],
    folder: Path | None = None,
) -> Path:
    """Write a new run and return its folder, which by default lies beside the old one.

    `slo` and `policy` hold keys of the study file's `slo` and `benchmark`, written as they are
    there; `none` removes a limit. The old run is only read.
    """
    config = _changed(stored.config, slo, policy)
    asked = (*config.objectives, *config.optimization.constraints)
    if config.slo != stored.config.slo and any(each.metric == "request_goodput" for each in asked):
        raise InputError(
            "request_goodput is the load generator's own count under the old SLO, and cannot be "
            "rescored.\nRun the study again, with `goodput` in its place."
        )
    folder = folder or stored.layout.folder.with_name(f"rescored-{new_stamp()}")
    folder = folder.expanduser().resolve()
    if folder.exists():
        raise InputError(f"{folder} exists already.\nName a new folder for the rescored run.")

    searched = [_judge_again(stored, config, result) for result in stored.searched]
    reruns = [_judge_again(stored, config, result) for result in stored.reruns]
    verdict = _decide(stored, config, searched, reruns)
    if config.slo != stored.config.slo:
        searched, reruns = ([replace(r, capacity={}) for r in each] for each in (searched, reruns))
    # No study matches this identity, so none can go on with this run and mix its results in.
    identity = stored.state.identity | {"slo": "rescored"}
    state = replace(
        stored.state, status="completed", error=None, verdict=verdict, identity=identity
    )
    run = RunFolder(Layout(folder), state)
    run.searched, run.reruns = searched, reruns
    try:
        _write(stored, config, run)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _changed(
    config: StudyConfig, slo: Mapping[str, object], policy: Mapping[str, object]
) -> StudyConfig:
    limits = config.slo.model_dump() if config.slo else {}
    limits |= {key: None if str(value).lower() == "none" else value for key, value in slo.items()}
    benchmark = config.benchmark.model_dump(exclude_none=True) | dict(policy)
    benchmark.pop("adaptive_repeats", None)  # nothing more is measured
    try:
        changes = {
            "slo": Slo.model_validate(limits) if limits else None,
            "benchmark": Benchmark.model_validate(benchmark),
        }
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error")
        key = next(iter((*problem["loc"], *getattr(cause, "path", ()))), None)
        subject = f"--{str(key).replace('_', '-')}" if key else "The SLO"
        told = cause or problem["msg"].replace("Input should", "must") + "."
        raise InputError(f"{subject}: {told}\nNothing was rescored.") from None
    return with_storage(config.model_copy(update=changes), None)


def _judge_again(stored: StoredRun, config: StudyConfig, result: TrialResult) -> TrialResult:
    """A crash or a lost race stands. So does the end of a trial that left too few repeats."""
    old = result.failure
    tally = Tally(config, gpus_needed(config.settings(result.candidate)))
    blank = replace(result, values=[], scores=[], violations={}, metrics={})
    try:
        for repeat in result.repeats:
            levels = stored.levels(result, repeat)
            again = replace(repeat, holds=repeat.holds if config.slo == stored.config.slo else None)
            tally.add(again, Measurement(levels, repeat.seconds, repeat.counters, repeat.gpu))
    except DamagedFile as error:
        lost = f"{_NOT_RESCORED}, as {error.path.relative_to(stored.layout.folder)} cannot be read"
        failure = Failure(FailureKind.BROKEN_MACHINE, lost)
        return replace(blank, failure=failure, repeats=[], capacity={})

    judged = tally.judge(replace(blank, failure=None if old and old.kind in _JUDGEMENTS else old))
    repeats = min(tally.count(run.name) for run in config.benchmark.runs)
    needed = config.benchmark.min_repeats
    if result.trial.round and (validation := config.analysis.finalist_validation):
        needed = min(needed, validation.repeats)
    if old and judged.failure is None and repeats < needed:
        left = count(repeats, "scored repeat")
        cause = old.message.partition(f" ({_NOT_RESCORED}")[0]
        failure = Failure(old.kind, f"{cause} ({_NOT_RESCORED}: that ended it after {left})")
        return replace(judged, failure=failure, values=[], scores=[], violations={})
    return judged


def _decide(
    stored: StoredRun,
    config: StudyConfig,
    searched: Sequence[TrialResult],
    reruns: Sequence[TrialResult],
) -> Verdict:
    lossy = {result.number: lossy_differences(config, result.candidate) for result in searched}
    # The finalists were chosen under the old limits, and their reruns say nothing of a new best.
    best = best_of(config, searched)
    usable = best is not None and any(rerun.number == best.number for rerun in reruns)
    by_capacity = any(run.workload and run.workload.capacity for run in config.benchmark.runs)
    # A run that was itself rescored under another SLO has no capacities left.
    stale_loads = by_capacity and (
        config.slo != stored.config.slo or not any(result.capacity for result in searched)
    )
    verdict = decide(config, searched, reruns if usable and not stale_loads else [], lossy)
    if stale_loads:
        verdict = replace(verdict, notes=[_CAPACITY_NOTE, *verdict.notes])
        if best is not None:
            summary = f"Inconclusive: {best.trial} scores best at the loads found for the old SLO."
            verdict = replace(verdict, outcome="inconclusive", summary=summary)
    return replace(
        verdict,
        summary=f"{verdict.summary} Rescored from stored requests, and not validated afresh.",
        notes=[*_notes(stored, searched), *verdict.notes],
    )


def _notes(stored: StoredRun, searched: Sequence[TrialResult]) -> Iterator[str]:
    old = stored.config
    yield (
        f"The requests are those of run {stored.layout.folder.name} ({stored.state.status}), "
        f"whose search and finalists followed its own limits: {slo_text(old) or 'no SLO'}, "
        f"and at most {old.benchmark.max_failure_percentage:g}% failed."
    )
    failures = [result.failure for result in searched if result.failure]
    if early := sum(_NOT_RESCORED in failure.message for failure in failures):
        yield (
            f"{count(early, 'trial')} could not be ranked, for repeats that were never run or "
            "cannot be read. --min-repeats 1 ranks those that have one."
        )
    if raced := sum(failure.kind is FailureKind.LOST_RACE for failure in failures):
        yield f"{count(raced, 'trial')} lost a race under the old limits, and that stands."
    if stored.damaged:
        files = count(len(stored.damaged), "missing or damaged trial file")
        yield f"{files} had to be left out: {file_names(stored, stored.damaged)}."


def _write(stored: StoredRun, config: StudyConfig, run: RunFolder) -> None:
    """`run.json` comes last, so that a folder that was cut short is no run."""
    layout, length = run.layout, len(run.searched)
    replace_file(layout.study, dump_config(config))
    if flag_help := readable_flag_help(stored):
        write_record(layout.vllm_flags, flag_help)
    for result in (*run.searched, *run.reruns):
        write_record(layout.trial(result.trial, length) / TRIAL_FILE, result)
        for repeat in result.repeats:
            source = stored.layout.repeat(result.trial, stored.search_length, repeat)
            target = layout.repeat(result.trial, length, repeat)
            with writing(target):
                target.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / REQUESTS_FILE, target / REQUESTS_FILE)
    with open_study(config, layout) as study:
        add_results(study, run.searched)
        study.set_user_attr("verdict", run.state.verdict and run.state.verdict.summary)
    run.update()
