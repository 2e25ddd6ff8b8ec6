"""What the loop may know of a candidate before it is launched."""

from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.candidate import Candidate
from optiserve.records.trial import TrialResult


class Guide:
    """Knows nothing, as in a replay. `ModelGuide` asks the planner."""

    def kv_tokens(self, candidate: Candidate) -> int | None:
        return None

    def capacity(self, candidate: Candidate, run: BenchmarkRun) -> float | None:
        """A first guess for the load search, in requests a second."""
        return None

    def lossy(self, candidate: Candidate) -> list[str]:
        """Its differences from the baseline that are not known to leave the output alone."""
        return []

    def learn(self, baseline: TrialResult) -> None:
        """Correct the estimates by what the baseline's server reported."""
