"""Reading a run folder, finished or not, on any machine."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from optiserve.config.dump import load_stored
from optiserve.config.study import StudyConfig
from optiserve.flags.help import FlagHelp
from optiserve.records.errors import InputError
from optiserve.records.measurement import Measurement
from optiserve.records.request import LoadLevel
from optiserve.records.run import FORMAT_VERSION, RunState
from optiserve.records.trial import Evidence, Repeat, SentLoad, TrialResult
from optiserve.store.files import DamagedFile, read_record
from optiserve.store.latest import LATEST, latest_run
from optiserve.store.layout import REQUESTS_FILE, TRIAL_FILE, Layout
from optiserve.store.migration import upgrade_state, upgrade_trial
from optiserve.store.missing import ExpectedTrials, MissingTrial


@dataclass(frozen=True)
class StoredRun:
    """A run as it was read from its folder. Requests are read only when they are asked for."""

    layout: Layout
    state: RunState
    searched: list[TrialResult]
    """The baseline and the search's trials, by number."""
    reruns: list[TrialResult]
    """The finalists' and the baseline's fresh launches, in the order in which they ran."""
    damaged: list[DamagedFile]
    """Trial files that are unreadable or were deleted, and whose trials are left out above."""
    search_length: int
    """The trials that the search ended, readable or not."""

    @cached_property
    def config(self) -> StudyConfig:
        # Earlier releases left the run's own seed out of `study.yaml`, or wrote another there.
        return load_stored(self.layout.study).with_value("experiment.seed", self.state.seed)

    @cached_property
    def flag_help(self) -> FlagHelp | None:
        """The flags of the vLLM that was measured, so that commands are spelt as it takes them."""
        path = self.layout.vllm_flags
        return read_record(path, FlagHelp).with_inverses_apart() if path.exists() else None

    @property
    def baseline(self) -> TrialResult | None:
        return next((result for result in self.searched if result.trial.is_baseline), None)

    @property
    def missing(self) -> list[MissingTrial]:
        """The part of `damaged` that was deleted."""
        return [each for each in self.damaged if isinstance(each, MissingTrial)]

    def levels(self, result: TrialResult, repeat: Repeat) -> list[LoadLevel]:
        """Return every request of one repeat, with the windows that it was measured over."""
        folder = self.layout.repeat(result.trial, self.search_length, repeat)
        return read_record(folder / REQUESTS_FILE, list[LoadLevel])

    def evidence(self, result: TrialResult) -> Evidence:
        """Return what a launch did. Raises `DamagedFile` if its requests cannot be read."""
        loads = []
        for repeat in result.repeats:
            levels = self.levels(result, repeat)
            seen = Measurement(levels, repeat.seconds, repeat.counters, repeat.gpu)
            loads.append(
                SentLoad(repeat.run, repeat.kind, repeat.index, repeat.seed, seen, repeat.holds)
            )
        ended = result.failure if result.failure and not result.failure.kind.is_judgement else None
        return Evidence(**result.launch_facts(failure=ended), loads=loads)


def find_run(path: Path) -> Layout:
    """Find a run by its folder, a file in it, or its study's folder, which means the latest."""
    path = path.expanduser()
    folder = path.parent if path.is_file() and path.name != LATEST else path
    if folder.name == LATEST:
        found = latest_run(folder.parent)
    elif Layout(folder).state.exists():
        found = folder
    else:
        found = latest_run(path)
    if found is not None:
        return Layout(found.resolve())
    raise InputError(
        f"{path} is not a run folder: it has no run.json.\n"
        "Name one that a study printed, such as runs/NAME/latest."
    )


def read_state(layout: Layout) -> RunState:
    try:
        version = json.loads(layout.state.read_bytes())["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        version = FORMAT_VERSION  # reading it in earnest will name the damage
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{layout.folder} is in format {version}, and this optiserve reads up to "
            f"{FORMAT_VERSION}.\nUpgrade optiserve."
        )
    return read_record(layout.state, RunState, upgrade_state)


def read_run(path: Path) -> StoredRun:
    layout = find_run(path)
    state = read_state(layout)
    expected = ExpectedTrials(layout, state)
    # A folder with another name, such as a user's backup of a trial, is no part of the run.
    files = {p for p in layout.trials.glob(f"*/{TRIAL_FILE}") if p.parent.name.isdecimal()}
    searched, damaged = _read_trials(files)
    damaged += expected.missing_from_search(files)
    length = len(searched) + len(damaged)
    files = set(layout.finalists(length).glob(f"*/*/{TRIAL_FILE}"))
    reruns, damaged_reruns = _read_trials(files)
    damaged_reruns += expected.missing_reruns(files, length)
    searched.sort(key=lambda result: result.number)
    reruns.sort(key=lambda result: (result.trial.round, result.started))
    return StoredRun(layout, state, searched, reruns, damaged + damaged_reruns, length)


def _read_trials(paths: Iterable[Path]) -> tuple[list[TrialResult], list[DamagedFile]]:
    results, damaged = [], []
    for path in sorted(paths):
        try:
            results.append(read_record(path, TrialResult, upgrade_trial))
        except DamagedFile as error:
            damaged.append(error)
    return results, damaged
