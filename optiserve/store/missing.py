"""Noticing that the files of a finished trial were deleted."""

from collections.abc import Collection
from itertools import count, islice
from pathlib import Path

from optiserve.records.run import RunState
from optiserve.records.trial import Trial
from optiserve.store.files import DamagedFile
from optiserve.store.layout import TRIAL_FILE, Layout
from optiserve.store.result import trials_in_result


class MissingTrial(DamagedFile):
    """A finished trial whose `trial.json` is gone. `trial` is None if its settings are too."""

    def __init__(self, path: Path, trial: Trial | None) -> None:
        remedy = "start a new run with --new" if trial is None else "measure it again with --resume"
        super().__init__(path, "it is missing", f"Restore it from a copy, or {remedy}.")
        self.trial = trial


class ExpectedTrials:
    """The trials that a run says it has finished.

    Make it before listing the trials' files: a study that is still going only adds to those.
    """

    def __init__(self, layout: Layout, state: RunState) -> None:
        self._layout = layout
        # Earlier releases kept no list in `run.json`, but their summary has one.
        self._listed = trials_in_result(layout) if state.finished is None else state.finished
        self._searched = {t.number: t for t in self._listed or () if t.round is None}
        self._lengths = layout.search_lengths()

    def missing_from_search(self, files: Collection[Path]) -> list[MissingTrial]:
        present = {int(path.parent.name) for path in files}
        numbers = present | self._searched.keys()
        if self._listed is None or len(numbers) not in self._lengths:
            # The name of the reruns' folder still tells how many trials the search had.
            unlisted = max(0, max(self._lengths, default=0) - len(numbers))
            numbers |= set(islice((n for n in count() if n not in numbers), unlisted))
        return [
            MissingTrial(self._layout.searched(number) / TRIAL_FILE, self._searched.get(number))
            for number in sorted(numbers - present)
        ]

    def missing_reruns(self, files: Collection[Path], search_length: int) -> list[MissingTrial]:
        if search_length != len(self._searched):
            return []  # the listed reruns are those of a search that has since been extended
        reruns = (trial for trial in self._listed or () if trial.round is not None)
        paths = {self._layout.trial(trial, search_length) / TRIAL_FILE: trial for trial in reruns}
        return [MissingTrial(path, trial) for path, trial in paths.items() if path not in files]
