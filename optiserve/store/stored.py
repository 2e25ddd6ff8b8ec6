"""Reading a run folder, finished or not, on any machine."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from optiserve.config.dump import load_stored
from optiserve.config.flags import FlagHelp
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.request import LoadLevel
from optiserve.records.run import FORMAT_VERSION, RunState
from optiserve.records.trial import Repeat, TrialResult
from optiserve.store.files import DamagedFile, read_record
from optiserve.store.layout import REQUESTS_FILE, TRIAL_FILE, Layout


@dataclass(frozen=True)
class StoredRun:
    layout: Layout
    state: RunState
    searched: list[TrialResult]
    """The baseline and the search's trials, by number."""
    reruns: list[TrialResult]
    """The finalists' and the baseline's fresh launches, in the order in which they ran."""
    damaged: list[DamagedFile]
    """Trial files that could not be read, and whose trials are missing above."""
    search_length: int
    """The trials that the search ended, readable or not."""

    @cached_property
    def config(self) -> StudyConfig:
        return load_stored(self.layout.study)

    @cached_property
    def flag_help(self) -> FlagHelp | None:
        """The flags of the vLLM that was measured, so that commands come out as they ran."""
        path = self.layout.vllm_flags
        return read_record(path, FlagHelp) if path.exists() else None

    @property
    def baseline(self) -> TrialResult | None:
        return next((result for result in self.searched if result.trial.is_baseline), None)

    def folder_of(self, result: TrialResult) -> Path:
        return self.layout.trial(result.trial, self.search_length)

    def levels(self, result: TrialResult, repeat: Repeat) -> list[LoadLevel]:
        """Every request of one repeat, with the windows that it was measured over."""
        folder = self.layout.repeat(result.trial, self.search_length, repeat)
        return read_record(folder / REQUESTS_FILE, list[LoadLevel])


def find_run(path: Path) -> Layout:
    """`path` is a run folder, a file in one, or a study's folder, which means its latest run."""
    path = path.expanduser()
    for folder in (path.parent if path.is_file() else path, path / "latest"):
        if Layout(folder).state.exists():
            return Layout(folder.resolve())
    raise InputError(
        f"{path} is not a run folder: it has no run.json.\n"
        "Name one that a study printed, such as runs/NAME/latest."
    )


def read_state(layout: Layout) -> RunState:
    try:
        version = json.loads(layout.state.read_bytes())["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        version = FORMAT_VERSION  # reading it in earnest will name the damage
    if version != FORMAT_VERSION:
        raise InputError(
            f"{layout.folder} is in format {version}, and this optiserve reads {FORMAT_VERSION}.\n"
            "Upgrade optiserve."
        )
    return read_record(layout.state, RunState)


def read_run(path: Path) -> StoredRun:
    layout = find_run(path)
    state = read_state(layout)
    searched, damaged = _read_trials(layout.trials.glob(f"*/{TRIAL_FILE}"))
    length = len(searched) + len(damaged)
    reruns, damaged_reruns = _read_trials(layout.finalists(length).glob(f"*/*/{TRIAL_FILE}"))
    searched.sort(key=lambda result: result.number)
    reruns.sort(key=lambda result: (result.trial.round, result.started))
    return StoredRun(layout, state, searched, reruns, damaged + damaged_reruns, length)


def _read_trials(paths: Iterable[Path]) -> tuple[list[TrialResult], list[DamagedFile]]:
    results, damaged = [], []
    for path in paths:
        try:
            results.append(read_record(path, TrialResult))
        except DamagedFile as error:
            damaged.append(error)
    return results, damaged
