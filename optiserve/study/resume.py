"""Deciding which run a study goes on with. Unlike results are never mixed."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from optiserve.config.dump import config_data
from optiserve.config.identity import study_identity
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.notices import (
    Describe,
    Notice,
    StudyNotice,
)
from optiserve.store.claim import Claim, differences, find_newest
from optiserve.store.folder import lacks_report, rebuild_summaries
from optiserve.store.latest import link_latest
from optiserve.store.layout import Layout
from optiserve.store.stored import StoredRun, find_run, read_run, read_state
from optiserve.study.observer import Observer

Notify = Callable[[Notice], None]


def study_folder(config: StudyConfig) -> Path:
    """Return the folder that holds all runs of a study."""
    return config.experiment.output_dir / config.experiment.name


def claim_earlier(
    config: StudyConfig, identity: Mapping[str, str], resume: Path | None, notify: Notify
) -> Claim | None:
    """Claim the run to go on with, if any. No worker has started, so a second driver stops soon."""
    if resume is not None:
        layout = find_run(resume)
        matches(layout, identity, notify, named=True)
        return Claim(layout)
    newest, notices = find_newest(study_folder(config), identity)
    if newest is not None and read_state(newest).verdict is None:
        return Claim(newest)
    for notice in notices:
        notify(notice)
    return None


def finish_unreported(
    config: StudyConfig,
    observer: Observer,
    describe: Describe,
    write_report: Callable[[Path], object],
) -> Path | None:
    """Write what is left of the study's newest run if it stopped after its verdict.

    That needs no worker and no vLLM. Returns the run's folder, or None if there is no such run or
    if the study now asks for another search than that one.
    """
    layout, _ = find_newest(study_folder(config), study_identity(config))
    if layout is None or not lacks_report(layout, read_state(layout)):
        return None

    def notify(notice: Notice) -> None:
        observer.notice(describe(notice))

    with ExitStack() as stack:
        stack.callback(Claim(layout).release)
        notify(StudyNotice.WRITING_REPORT(folder=layout.folder))
        stored = read_run(layout.folder)
        rebuild_summaries(stored, describe)
        make_latest(layout, notify)
        write_report(layout.folder)
    now, before = config.optimization, stored.config.optimization
    same_limits = (now.trials, now.budget) == (before.trials, before.budget)
    same_seed = config.experiment.seed in (None, stored.state.seed)
    return layout.folder if same_limits and same_seed else None


def make_latest(layout: Layout, notify: Notify) -> None:
    if moved := link_latest(layout.folder):
        notify(StudyNotice.LATEST_WAS_COPY(folder=moved))


def resumed_study(config: StudyConfig, stored: StoredRun, notify: Notify) -> StudyConfig:
    """Return the study as this run goes on with it: with the run's own seed, space and rounds."""
    check_quality_prompts(config, stored)
    if config.experiment.seed not in (None, stored.state.seed):
        where, asked = config.where("experiment.seed"), config.experiment.seed
        notify(StudyNotice.SEED_KEPT(where=where, kept=stored.state.seed, asked=asked))
    # The planner may propose otherwise today, and these results belong to the old space.
    config = config.with_tune(stored.config.tune) if config.auto_tune else config
    return _with_own_rounds(config, stored.config).with_value("experiment.seed", stored.state.seed)


def _with_own_rounds(config: StudyConfig, stored: StudyConfig) -> StudyConfig:
    """Keep a run's fixed rounds and finalists, where the study file leaves them to the default."""
    key = "analysis.finalist_validation"
    now, before = config.analysis.finalist_validation, stored.analysis.finalist_validation
    if now is None or before is None:
        return config
    if now.max_rounds and not before.max_rounds and f"{key}.max_rounds" not in config.origin.lines:
        now = now.with_value("rounds", before.rounds).with_value("max_rounds", None)
    if not before.drop_trailing and f"{key}.drop_trailing" not in config.origin.lines:
        now = now.with_value("drop_trailing", False)
    return config.with_value(key, now)


def matches(layout: Layout, identity: Mapping[str, str], notify: Notify, named: bool) -> bool:
    """Return whether a run has this identity. Raises `InputError` if a `named` one has not."""
    changed = differences(read_state(layout).identity, identity)
    if changed and named:
        raise InputError(
            f"{layout.folder} cannot be resumed: it differs in {', '.join(changed)}, and old "
            "results would be ranked with new ones.\nUndo the change, or leave out --resume; "
            "optimization.warm_start can still learn from that run."
        )
    if changed:
        notify(StudyNotice.NOT_CONTINUED(folder=layout.folder, changes=changed))
    return not changed


def check_quality_prompts(config: StudyConfig, stored: StoredRun) -> None:
    """Refuse other prompts once a rerun has answered them, as its answers are the reference."""
    if not any(rerun.completions for rerun in stored.reruns):
        return
    now, before = (config_data(each)["quality"] for each in (config, stored.config))
    for key in ("prompts", "max_tokens"):
        if now.get(key) != before.get(key):
            raise InputError(
                f"{stored.layout.folder} cannot be resumed: its finalists' output was sampled "
                f"with another quality.{key}.\nUndo the change, or start a new run with --new."
            )
