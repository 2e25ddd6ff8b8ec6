"""What a run knows apart from its trials."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from optiserve.records.candidate import FlagValue
from optiserve.records.engine import CAPABILITIES, Capabilities
from optiserve.records.machine import Machine
from optiserve.records.notices import (
    Notice,
)
from optiserve.records.traffic import Profile
from optiserve.records.trial import Trial
from optiserve.records.verdict import Verdict

RunStatus: TypeAlias = Literal["running", "completed", "interrupted", "failed"]

FORMAT_VERSION = 2
"""The version of a run's own records. `store/migration.py` reads the earlier ones."""


@dataclass(frozen=True)
class SearchEnd:
    """The limits under which the search ended. Raising one of them opens it again."""

    reason: Notice
    trials: int | None
    budget: float | None


@dataclass(frozen=True)
class RunState:
    """The content of `run.json`: a run's identity, status and verdict."""

    name: str
    engine: str
    objective: str
    seed: int
    """The sampler's draws, and all seeds of prompts and arrivals, derive from it."""
    format_version: int = FORMAT_VERSION
    status: RunStatus = "running"
    started_at: str = ""
    """The time in UTC, in ISO 8601."""
    seconds: float = 0.0
    """The time taken on the study's clock, over every session."""
    identity: dict[str, str] = field(default_factory=dict)
    """All that must stay the same for its results to be comparable, by name."""
    versions: dict[str, str] = field(default_factory=dict)
    machines: dict[str, Machine] = field(default_factory=dict)
    """The machine under each worker, by the worker's name."""
    effective: dict[str, FlagValue] = field(default_factory=dict)
    """The baseline's settings with vLLM's defaults filled in, as the planner knows them."""
    notices: list[str] = field(default_factory=list)
    traffic: dict[str, Profile] = field(default_factory=dict)
    """The traffic of each run that has a workload, by the run's name."""
    load_seconds: float | None = None
    """How short the budget keeps a load at a capacity. It stays when the budget is raised."""
    search_end: SearchEnd | None = None
    verdict: Verdict | None = None
    error: str | None = None
    """Why it stopped without a verdict."""
    finished: list[Trial] | None = None
    """The trials and reruns that were stored, so that a deleted one is noticed.

    It is None in a run of an earlier release.
    """

    @property
    def capabilities(self) -> Capabilities:
        """What the engine that produced this run can do."""
        return CAPABILITIES[self.engine]

    @property
    def shown_verdict(self) -> Verdict:
        """`verdict`, or until there is one a `no_result` that says why."""
        summary = self.error or "The study has not reached a verdict."
        return self.verdict or Verdict("no_result", None, summary)
