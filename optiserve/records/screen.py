"""What the search may know about a candidate without launching it."""

from collections.abc import Mapping
from typing import Protocol

from optiserve.records.candidate import Candidate, FlagValue


class Screen(Protocol):
    """The search asks this about each candidate before it gives the candidate a trial."""

    def refusal(self, candidate: Candidate) -> str | None:
        """Return why the candidate surely cannot start or serve, or None if it may."""

    def effective(self, candidate: Candidate) -> Mapping[str, FlagValue]:
        """Return the flags that its server would run with, vLLM's own defaults filled in."""
