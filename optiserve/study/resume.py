"""Deciding which run a study goes on with. Unlike results are never mixed."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from optiserve.config.dump import config_data
from optiserve.config.identity import study_identity
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.machine import Machine
from optiserve.store.claim import Claim, differences, find_newest, not_continued
from optiserve.store.folder import lacks_report, rebuild_summaries
from optiserve.store.latest import link_latest
from optiserve.store.layout import Layout
from optiserve.store.stored import StoredRun, find_run, read_run, read_state, with_seed
from optiserve.study.observer import Observer


def study_folder(config: StudyConfig) -> Path:
    return config.experiment.output_dir / config.experiment.name


def machine_identity(config: StudyConfig, machine: Machine) -> dict[str, str]:
    """The part of a run's identity that only a worker can tell."""
    identity = {"card": machine.card or "none"}
    if config.engine.kind == "vllm":
        identity["vLLM version"] = machine.versions.get("vllm", "unknown")
        if config.benchmark.engine == "guidellm":
            identity["GuideLLM version"] = machine.versions.get("guidellm", "unknown")
    return identity


def common_identity(config: StudyConfig, machines: Mapping[str, Machine]) -> dict[str, str]:
    """Raises `InputError` if the workers differ, since their trials could not be ranked."""
    (first, ours), *others = ((name, machine_identity(config, m)) for name, m in machines.items())
    for name, theirs in others:
        for part in differences(ours, theirs):
            raise InputError(
                f"The workers differ in {part}: {first} has {ours[part]} and {name} has "
                f"{theirs[part]}, so their trials cannot be ranked together.\n"
                "List only like workers under execution.gpu_allocation.workers."
            )
    return ours


def claim_earlier(
    config: StudyConfig, identity: Mapping[str, str], resume: Path | None, observer: Observer
) -> Claim | None:
    """The run to go on with, claimed before any worker starts, so a second driver stops soon."""
    if resume is not None:
        layout = find_run(resume)
        matches(layout, identity, observer, named=True)
        return Claim(layout)
    newest, notices = find_newest(study_folder(config), identity)
    if newest is not None and read_state(newest).verdict is None:
        return Claim(newest)
    for notice in notices:
        observer.notice(notice)
    return None


def finish_unreported(
    config: StudyConfig, observer: Observer, write_report: Callable[[Path], object]
) -> Path | None:
    """Write what is left of the study's newest run if it stopped after its verdict.

    That needs no worker and no vLLM. Returns the run's folder, or None if there is no such run or
    if the study now asks for another search than that one.
    """
    layout, _ = find_newest(study_folder(config), study_identity(config))
    if layout is None or not lacks_report(layout, read_state(layout)):
        return None
    with ExitStack() as stack:
        stack.callback(Claim(layout).release)
        observer.notice(f"{layout.folder} has its verdict but no report, which is written now.")
        stored = read_run(layout.folder)
        rebuild_summaries(stored)
        make_latest(layout, observer)
        write_report(layout.folder)
    now, before = config.optimization, stored.config.optimization
    same_limits = (now.trials, now.budget) == (before.trials, before.budget)
    same_seed = config.experiment.seed in (None, stored.state.seed)
    return layout.folder if same_limits and same_seed else None


def make_latest(layout: Layout, observer: Observer) -> None:
    if moved := link_latest(layout.folder):
        observer.notice(f"`latest` was a copy of a run and not a link. The copy is now {moved}.")


def resumed_study(config: StudyConfig, stored: StoredRun, observer: Observer) -> StudyConfig:
    """The study as this run goes on with it: with the run's own seed and search space."""
    check_quality_prompts(config, stored)
    if config.experiment.seed not in (None, stored.state.seed):
        observer.notice(
            f"{config.where('experiment.seed')}: the run keeps its own seed, {stored.state.seed}, "
            f"so that its trials stay comparable. To use {config.experiment.seed}, start a new "
            "run with --new."
        )
    # The planner may propose otherwise today, and these results belong to the old space.
    config = config.with_tune(stored.config.tune) if config.auto_tune else config
    return with_seed(config, stored.state.seed)


def matches(layout: Layout, identity: Mapping[str, str], observer: Observer, named: bool) -> bool:
    """A run that the user named must match. One that we found is passed over with a notice."""
    changed = differences(read_state(layout).identity, identity)
    if changed and named:
        raise InputError(
            f"{layout.folder} cannot be resumed: it differs in {', '.join(changed)}, and old "
            "results would be ranked with new ones.\nUndo the change, or leave out --resume; "
            "optimization.warm_start can still learn from that run."
        )
    if changed:
        observer.notice(not_continued(layout, changed))
    return not changed


def check_quality_prompts(config: StudyConfig, stored: StoredRun) -> None:
    """They may change until a rerun has answered them: later answers are compared with those."""
    if not any(rerun.completions for rerun in stored.reruns):
        return
    now, before = (config_data(each)["quality"] for each in (config, stored.config))
    for key in ("prompts", "max_tokens"):
        if now.get(key) != before.get(key):
            raise InputError(
                f"{stored.layout.folder} cannot be resumed: its finalists' output was sampled "
                f"with another quality.{key}.\nUndo the change, or start a new run with --new."
            )
