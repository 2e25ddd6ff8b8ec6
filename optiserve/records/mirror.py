"""What the search needs of the run's mirror in Optuna, which `store.mirror` implements."""

from typing import Any, Protocol

from optiserve.records.trial import Trial, TrialResult


class Mirror(Protocol):
    """A lasting record of the search's trials. Each write is atomic or may be repeated."""

    count: int
    """The number that the next trial will get."""

    def reopen(self) -> list[tuple[Trial, str | None]]:
        """Return the trials of earlier sessions, each with the reason if it was refused."""

    def open(self, trial: Trial, refusal: str | None = None) -> None:
        """Record a trial as running, unless its number is in use. Skipped numbers become failed."""

    def close(self, result: TrialResult) -> None:
        """Record a result, unless its trial is finished already."""

    def sampler_state(self) -> dict[str, Any] | None:
        """Return what `save_sampler_state` was last given, in any session."""

    def save_sampler_state(self, state: dict[str, Any] | None) -> None: ...
