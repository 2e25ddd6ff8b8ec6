"""What a worker and its GuideLLM child say to each other.

The worker sends a `Job`, and perhaps `ABANDON`. The child sends `READY` once; then for each job
`Progress` events, and last a `LoadResult`, an `InputError` or a `StepFailed`. A `Tokenizer` in
place of a job is only loaded, and its result is empty. A child that finds GuideLLM changed sends an
`OptiserveError` in place of `READY`. Before a workload's first measured request the child sends
`Opening`, and waits for `GO`.
"""

from dataclasses import dataclass
from pathlib import Path

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.slo import Slo
from optiserve.records.load import Target

READY = "ready"
GO = "go"
ABANDON = "abandon"


@dataclass(frozen=True)
class Opening:
    """The warm-up is over, and a load of so many requests is about to begin."""

    requests: int


@dataclass(frozen=True)
class Job:
    """One load for the child to send."""

    target: Target
    run: BenchmarkRun
    seed: int
    slo: Slo | None
    cwd: Path
    """What the relative paths in the run's `data` start from."""
