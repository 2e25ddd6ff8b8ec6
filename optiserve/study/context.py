"""What every part of a running study shares."""

import hashlib
from dataclasses import dataclass, field

from optiserve.config.study import StudyConfig
from optiserve.records.trial import TrialResult
from optiserve.store.memory import MemoryRun
from optiserve.study.clock import Clock
from optiserve.study.guide import Guide
from optiserve.study.observer import Observer


@dataclass(frozen=True)
class Context:
    config: StudyConfig
    run: MemoryRun
    clock: Clock
    observer: Observer = field(default_factory=Observer)
    guide: Guide = field(default_factory=Guide)

    def record(self, result: TrialResult) -> None:
        self.run.record(result, self.clock.now())
        self.observer.finished(result)

    def seed(self, *purpose: object) -> int:
        """The same for one purpose throughout a run, and unrelated between purposes.

        It stays under 2**31, with room for a load generator to count on from it.
        """
        digest = hashlib.sha256(repr((self.run.state.seed, *purpose)).encode()).digest()
        return int.from_bytes(digest[:4]) >> 2
