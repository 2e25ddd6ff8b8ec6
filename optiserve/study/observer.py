"""What a study tells whoever is watching."""

from dataclasses import dataclass
from pathlib import Path

from optiserve.config.study import StudyConfig
from optiserve.records.events import Event
from optiserve.records.trial import Repeat, Trial, TrialResult


@dataclass(frozen=True)
class Standing:
    """How far a study has come."""

    stage: str
    """It is `baseline`, `search` or `finalists`."""
    done: int
    planned: int | None
    """The launches that this stage is expected to take, of which `done` have ended."""
    best: TrialResult | None
    seconds_left: float | None


class Observer:
    """Receives a study's progress. Subclass it and pass it to `run_study`; this base ignores all.

    Calls come from the study's thread, one at a time.
    """

    def notice(self, text: str) -> None:
        """There is something that the user should know, and that does not stop the study."""

    def opened(self, config: StudyConfig, folder: Path, finished_trials: int) -> None:
        """The run has its folder, and `tune: auto` its space."""

    def started(self, worker: str, trial: Trial) -> None:
        """An attempt begins."""

    def event(self, worker: str, event: Event) -> None:
        """A worker's phase changed, or its server or load generator printed something."""

    def measured(self, worker: str, trial: Trial, repeat: Repeat) -> None:
        """A probe, warm-up or repeat ended."""

    def finished(self, result: TrialResult) -> None:
        """A trial is stored."""

    def standing(self, standing: Standing) -> None:
        """The study as a whole moved on."""
