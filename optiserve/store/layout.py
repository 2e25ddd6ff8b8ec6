"""Where each thing lies in a run folder."""

from dataclasses import dataclass
from pathlib import Path

from optiserve.records.trial import Repeat, SentLoad, Trial

TRIAL_FILE = "trial.json"
REQUESTS_FILE = "requests.json.gz"


@dataclass(frozen=True)
class Layout:
    """The paths in a run folder. `run.json` and the trials' files are the record of the rest."""

    folder: Path

    @property
    def state(self) -> Path:
        return self.folder / "run.json"

    @property
    def study(self) -> Path:
        return self.folder / "study.yaml"

    @property
    def vllm_flags(self) -> Path:
        return self.folder / "vllm-flags.json"

    @property
    def database(self) -> Path:
        return self.folder / "study.db"

    @property
    def artifacts(self) -> Path:
        return self.folder / "artifacts"

    @property
    def result(self) -> Path:
        return self.folder / "result.json"

    @property
    def table(self) -> Path:
        return self.folder / "results.csv"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def trials(self) -> Path:
        return self.folder / "trials"

    def searched(self, number: int) -> Path:
        return self.trials / f"{number:04d}"

    def search_lengths(self) -> set[int]:
        """Return the lengths of the search at which finalists were rerun."""
        names = (path.name.removeprefix("after-") for path in self.folder.glob("finalists/after-*"))
        return {int(name) for name in names if name.isdecimal()}

    def finalists(self, searched: int) -> Path:
        """Return the reruns' folder for a search of this length. A longer one gets its own."""
        return self.folder / "finalists" / f"after-{searched:04d}"

    def trial(self, trial: Trial, searched: int) -> Path:
        if trial.round is None:
            return self.searched(trial.number)
        return self.finalists(searched) / f"round-{trial.round}" / f"{trial.number:04d}"

    def repeat(self, trial: Trial, searched: int, repeat: Repeat | SentLoad) -> Path:
        """Return a load's folder. The seed names it, as a repeat may later count as a probe."""
        return self.trial(trial, searched) / "benchmarks" / repeat.run / f"seed-{repeat.seed}"
