"""What a study asks of an engine. It stands here because `cluster` hosts engines unseen."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

from optiserve.config.benchmark import BenchmarkRun
from optiserve.records.candidate import Candidate
from optiserve.records.events import Emit
from optiserve.records.machine import Machine, Slot
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts


class Engine(Protocol):
    """Serves one candidate at a time on one slot. A step that fails raises `StepFailed`."""

    def prepare(self) -> Machine:
        """Do what is needed once, such as downloading weights, outside any start-up limit.

        Raises `InputError` if this machine cannot run the study at all.
        """

    def launch(self, candidate: Candidate, seed: int) -> ServerFacts:
        """Start a server and return once it has generated a token and is warmed up.

        `seed` differs between launches. Only engines that draw their own noise use it.
        """

    def measure(self, run: BenchmarkRun, seed: int, give_up: Backlog | None = None) -> Measurement:
        """Load the drained server, cache reset, with the prompts and arrivals that `seed` fixes."""

    def complete(self, prompts: list[str], max_tokens: int) -> list[Completion]:
        """Continue each prompt greedily."""

    def evaluate(self) -> Evaluation:
        """Run `quality.command` against the server."""

    def stop(self) -> None:
        """End the server and whatever step is running on it. Safe at any time, from any thread."""

    def close(self) -> None:
        """Stop, and end whatever is kept between trials."""


EngineFactory: TypeAlias = Callable[[Slot, Mapping[str, str], Emit], Engine]
"""Builds an engine where the worker runs, given the user's own environment. It must pickle."""
