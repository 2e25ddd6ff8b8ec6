"""A run as the study loop sees it."""

from dataclasses import replace
from typing import Any

from optiserve.config.study import StudyConfig
from optiserve.records.events import LogText
from optiserve.records.notices import (
    Describe,
)
from optiserve.records.run import RunState
from optiserve.records.trial import SentLoad, Trial, TrialResult


class MemoryRun:
    """A run that keeps its results in memory, as a replay does. `RunFolder` adds the files."""

    def __init__(self, state: RunState, describe: Describe) -> None:
        self.state = state
        self.describe = describe
        self.searched: list[TrialResult] = []
        """The baseline and the search's trials, in the order in which they ended."""
        self.reruns: list[TrialResult] = []
        self.missing: list[Trial] = []
        """Trials and reruns that had finished but were deleted, until they are measured again."""

    @classmethod
    def of(cls, config: StudyConfig, seed: int, describe: Describe) -> "MemoryRun":
        objective = config.objectives[0].label
        return cls(RunState(config.experiment.name, config.engine.kind, objective, seed), describe)

    def update(self, **changes: Any) -> None:
        """Change fields of `state`."""
        self.state = replace(self.state, **changes)

    def record(self, result: TrialResult, seconds: float) -> None:
        """Keep a finished trial, `seconds` into the study."""
        was_missing = self.is_missing(result.trial)
        if result.trial.round is None and not was_missing:
            # The search has grown, so it will get finalists of its own.
            self.reruns = []
            self.missing = [trial for trial in self.missing if trial.round is None]
        self.missing = [trial for trial in self.missing if not _same_launch(trial, result.trial)]
        (self.searched if result.trial.round is None else self.reruns).append(result)
        self.update(seconds=seconds)

    def is_missing(self, trial: Trial) -> bool:
        return any(_same_launch(trial, other) for other in self.missing)

    def begin(self, trial: Trial) -> None:
        """Make room for the files of an attempt that starts."""

    def log(self, trial: Trial, text: LogText) -> None:
        """Keep what a trial's server or load generator printed."""

    def keep(self, trial: Trial, load: SentLoad) -> None:
        """Keep the requests of a load that has ended."""


def _same_launch(one: Trial, other: Trial) -> bool:
    return (one.number, one.round) == (other.number, other.round)
