"""A run's stored requests, judged again under another SLO or failure policy."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from optiserve.config.benchmark import Benchmark
from optiserve.config.dump import dump_config
from optiserve.config.slo import Slo, with_classes
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.notices import Notice, VerdictNote
from optiserve.records.trial import Evidence, TrialResult
from optiserve.records.verdict import Verdict
from optiserve.report.checks import file_names
from optiserve.report.export import readable_flag_help
from optiserve.report.facts import slo_text
from optiserve.report.notices import describe
from optiserve.report.wording import count
from optiserve.scoring.trial import score_trial
from optiserve.scoring.verdict import best_of, decide
from optiserve.store.database import open_study
from optiserve.store.files import DamagedFile, replace_file, write_record, writing
from optiserve.store.folder import RunFolder
from optiserve.store.latest import new_stamp
from optiserve.store.layout import REQUESTS_FILE, TRIAL_FILE, Layout
from optiserve.store.mirror import rebuild_study
from optiserve.store.stored import StoredRun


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
    # No study matches this identity, so none can go on with this run and mix its results in.
    identity = stored.state.identity | {"slo": "rescored"}
    state = replace(
        stored.state, status="completed", error=None, verdict=verdict, identity=identity
    )
    run = RunFolder(Layout(folder), state, describe)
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
    limits = config.slo.model_dump() if config.slo and config.slo.limits else {}
    classes = config.slo.classes if config.slo else {}
    if (
        slo
        and classes
        and all(
            run.workload and all(getattr(part, "slo", None) for part in run.workload.parts)
            for run in config.benchmark.runs
        )
    ):
        raise InputError(
            "Every class of this mix has an SLO of its own, which these options do not change.\n"
            "Edit the classes in the study file, and run it again."
        )
    limits |= {key: None if str(value).lower() == "none" else value for key, value in slo.items()}
    benchmark = config.benchmark.model_dump(exclude_none=True) | dict(policy)
    benchmark.pop("adaptive_repeats", None)  # nothing more is measured
    try:
        changes = {
            "slo": with_classes(Slo.model_validate(limits) if limits else None, classes),
            "benchmark": Benchmark.model_validate(benchmark),
        }
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error")
        key = next(iter((*problem["loc"], *getattr(cause, "path", ()))), None)
        subject = f"--{str(key).replace('_', '-')}" if key else "The SLO"
        told = cause or problem["msg"].replace("Input should", "must") + "."
        raise InputError(f"{subject}: {told}\nNothing was rescored.") from None
    return config.model_copy(update=changes).with_value("optimization.storage", None)


def _judge_again(stored: StoredRun, config: StudyConfig, result: TrialResult) -> TrialResult:
    """Score a launch anew. A crash or a lost race stands, as does an end with too few repeats."""
    try:
        evidence = stored.evidence(result)
    except DamagedFile as error:
        lost = f"{error.path.relative_to(stored.layout.folder)} cannot be read"
        failure = Failure(FailureKind.BROKEN_MACHINE, lost, rescoring="not rescored")
        return score_trial(config, Evidence(**result.launch_facts(failure=failure)))
    if config.slo != stored.config.slo:
        # What the load search concluded under the old SLO no longer applies.
        loads = [replace(load, holds=None) for load in evidence.loads]
        evidence = replace(evidence, loads=loads, capacity={})

    judged = score_trial(config, evidence)
    scored = [load.run for load in evidence.loads if load.kind == "scored"]
    repeats = min(scored.count(run.name) for run in config.benchmark.runs)
    needed = config.benchmark.min_repeats
    if result.trial.round and (validation := config.analysis.finalist_validation):
        needed = min(needed, validation.repeats)
    if result.failure and judged.failure is None and repeats < needed:
        why = f"not rescored: that ended it after {count(repeats, 'scored repeat')}"
        failure = replace(result.failure, rescoring=why)
        return replace(judged, failure=failure, values=[], scores=[], violations={})
    return judged


def _decide(
    stored: StoredRun,
    config: StudyConfig,
    searched: Sequence[TrialResult],
    reruns: Sequence[TrialResult],
) -> Verdict:
    # The finalists were chosen under the old limits, and their reruns say nothing of a new best.
    best = best_of(config, searched)
    usable = best is not None and any(rerun.number == best.number for rerun in reruns)
    # A run that was itself rescored under another SLO has no capacities left.
    stale_loads = config.benchmark.searches_load and (
        config.slo != stored.config.slo or not any(result.capacity for result in stored.searched)
    )
    verdict = decide(config, searched, reruns if usable and not stale_loads else [])
    if stale_loads and best is not None:
        summary = f"Inconclusive: {best.trial} scores best at the loads found for the old SLO."
        verdict = replace(verdict, outcome="inconclusive", summary=summary)
    stale = [VerdictNote.CAPACITY_NOT_RESCORED()] if stale_loads else []
    return replace(
        verdict,
        summary=f"{verdict.summary} Rescored from stored requests, and not validated afresh.",
        notices=[*_notices(stored, searched), *stale, *verdict.notices],
    )


def _notices(stored: StoredRun, searched: Sequence[TrialResult]) -> Iterator[Notice]:
    yield VerdictNote.RESCORED(
        run=stored.layout.folder.name,
        status=stored.state.status,
        slo=slo_text(stored.config) or "no SLO",
        failed=stored.config.benchmark.max_failure_percentage,
    )
    failures = [result.failure for result in searched if result.failure]
    if unranked := sum(failure.rescoring is not None for failure in failures):
        yield VerdictNote.UNRANKED(trials=unranked)
    if raced := sum(failure.kind is FailureKind.LOST_RACE for failure in failures):
        yield VerdictNote.RACES_STAND(trials=raced)
    if damaged := stored.damaged:
        yield VerdictNote.FILES_LEFT_OUT(files=len(damaged), names=file_names(stored, damaged))


def _write(stored: StoredRun, config: StudyConfig, run: RunFolder) -> None:
    """Write the new run, `run.json` last, so that a folder that was cut short is not a run."""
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
        rebuilt = rebuild_study(config, run.state.effective, run.searched, study.study_name)
        study.add_trials(rebuilt.trials)
        study.set_user_attr("verdict", run.state.verdict and run.state.verdict.summary)
    run.update()
