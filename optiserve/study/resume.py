"""Deciding which run a study goes on with. Unlike results are never mixed."""

from collections.abc import Mapping
from pathlib import Path

from optiserve.config.dump import config_data
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.machine import Machine
from optiserve.store.claim import Claim, differences, find_unfinished, not_continued
from optiserve.store.layout import Layout
from optiserve.store.stored import StoredRun, find_run, read_state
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
    unfinished, notices = find_unfinished(study_folder(config), identity)
    for notice in notices:
        observer.notice(notice)
    return Claim(unfinished) if unfinished else None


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
