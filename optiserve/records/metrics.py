"""The figures computed from one load level's requests."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Latency:
    """A latency over the successful requests, in milliseconds."""

    mean: float
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True)
class Metrics:
    """Counts and rates over the requests inside a measured window."""

    succeeded: int
    failed: int
    cut_off: int
    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    ttft: Latency | None
    tpot: Latency | None
    e2e: Latency | None
    goodput: float
    """Requests a second that succeeded and met every limit; with no SLO, that succeeded."""
    met: int
    judged: int
    """The requests that met or missed the SLO: all but those cut off while still inside it."""
    misses: dict[str, int] = field(default_factory=dict)
    """Requests past each limit (`ttft`, `tpot`, `e2e`), and under `errors` those that failed."""
    classes: dict[str, "Metrics"] = field(default_factory=dict)
    """For a mix, each class's own figures, judged by its own SLO."""
    target: float | None = None
    """For a class, the share of its requests that must meet its SLO."""
    limits: dict[str, float] = field(default_factory=dict)
    """For a class, the limits of its SLO in seconds."""

    @property
    def attainment(self) -> float:
        return self.met / self.judged if self.judged else 0.0
