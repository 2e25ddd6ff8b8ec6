"""What the loop may know of a candidate before it is launched."""

from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.candidate import Launch
from optiserve.records.trial import TrialResult


class Predictor:
    """Estimates how a launch will go. This base has no estimates, which suits a replayed table."""

    def kv_tokens(self, launch: Launch) -> int | None:
        """Return the size of the KV cache that the server is expected to report."""
        return None

    def capacity(self, launch: Launch, run: BenchmarkRun) -> float | None:
        """Return a first guess for the load search, in requests a second."""
        return None

    def calibrate(self, baseline: TrialResult) -> None:
        """Correct the estimates by what the baseline's server reported."""
