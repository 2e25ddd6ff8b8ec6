"""What the search may know about a candidate without launching it."""

from collections.abc import Mapping
from typing import Protocol

from optiserve.records.candidate import Candidate, FlagValue


class Screen(Protocol):
    def refusal(self, candidate: Candidate) -> str | None:
        """Why the candidate surely cannot start or serve; None if it may."""

    def effective(self, candidate: Candidate) -> Mapping[str, FlagValue]:
        """The flags that its server would run with, vLLM's own defaults filled in."""
