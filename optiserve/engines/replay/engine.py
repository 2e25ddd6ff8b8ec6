"""Answers launches and measurements from known scores, with noise, in virtual time."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.candidate import Candidate, Launch
from optiserve.records.errors import OptiserveError
from optiserve.records.events import Emit
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.machine import Machine, Slot
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts
from optiserve.records.request import LoadLevel, Request

SCORE = "replayed_score"
"""The objective of a replayed study: the engine reports it as a load generator's raw figure."""
LAUNCH_SECONDS = 120.0
REPEAT_SECONDS = 60.0


@dataclass(frozen=True)
class Recording:
    score: Callable[[Candidate], float | None]
    """A candidate's true score; None if it crashes."""
    noise: float
    """The relative standard deviation of a repeat. A launch adds half as much to its repeats."""
    speed: Callable[[], float] = lambda: 1.0
    """The machine's speed at a launch, as a factor on its score."""


class ReplayEngine:
    """The `Engine` of `optiserve replay`, which looks each candidate up in a `Recording`."""

    def __init__(
        self, recording: Recording, slot: Slot, environment: Mapping[str, str], emit: Emit
    ) -> None:
        self._recording = recording
        self._random = random.Random(0)
        self._level = 0.0

    def prepare(self) -> Machine:
        return Machine()

    def launch(self, launch: Launch, seed: int) -> ServerFacts:
        score = self._recording.score(launch.candidate)
        if score is None:
            raise StepFailed(FailureKind.CRASHED, "its row has no score", LAUNCH_SECONDS)
        # Repeat k has one seed in all trials, so noise drawn from it would cancel between them.
        self._random = random.Random(f"{seed} {launch.candidate.key}")
        self._level = score * self._recording.speed() * self._jitter(self._recording.noise / 2)
        return ServerFacts(LAUNCH_SECONDS)

    def measure(self, run: BenchmarkRun, seed: int, give_up: Backlog | None = None) -> Measurement:
        """A table holds no requests, so one stands in for them all."""
        request = Request("ok", 0.0, REPEAT_SECONDS, None, None, 0, 0)
        reported = {SCORE: self._level * self._jitter(self._recording.noise)}
        level = LoadLevel([request], (0.0, REPEAT_SECONDS), concurrency=1, reported=reported)
        return Measurement([level], REPEAT_SECONDS)

    def complete(self, prompts: list[str], max_tokens: int) -> list[Completion]:
        return []

    def evaluate(self) -> Evaluation:
        raise OptiserveError("A replay has no server for quality.command.\nRemove that key.")

    def stop(self) -> None:
        """Nothing runs."""

    def close(self) -> None:
        """Nothing is kept."""

    def _jitter(self, deviation: float) -> float:
        return math.exp(self._random.gauss(0.0, deviation))
