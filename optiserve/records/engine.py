"""What a study asks of an engine, and what each engine can do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from optiserve.records.candidate import Launch
from optiserve.records.events import Emit
from optiserve.records.machine import Machine, Slot
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts

RunT = TypeVar("RunT", contravariant=True)
"""The description of one load, which is `config.benchmark.BenchmarkRun` throughout."""


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do. Code asks this, and never compares an engine's name."""

    measures: bool = False
    """It loads real servers in wall time, so it has real GPUs, text and a load generator."""
    simulates_card: bool = False
    """Its GPUs are those that the study's `engine` section names."""
    has_model: bool = True
    """Its settings are vLLM's flags for a model, and its study comes from a file."""


CAPABILITIES = {
    "vllm": Capabilities(measures=True),
    "simulated": Capabilities(simulates_card=True),
    "replay": Capabilities(has_model=False),
}
"""These stand apart from the engines, since a stored run is read without loading any."""


class Engine(Protocol[RunT]):
    """Serves one candidate at a time on one slot. A step that fails raises `StepFailed`."""

    def prepare(self) -> Machine:
        """Do what is needed once, such as downloading weights, outside any start-up limit.

        Raises `InputError` if this machine cannot run the study at all.
        """

    def launch(self, launch: Launch, seed: int) -> ServerFacts:
        """Start a server and return once it has generated a token and is warmed up.

        `seed` differs between launches. Only engines that draw their own noise use it.
        """

    def measure(self, run: RunT, seed: int, give_up: Backlog | None = None) -> Measurement:
        """Load the drained server, cache reset, with the prompts and arrivals that `seed` fixes."""

    def complete(self, prompts: list[str], max_tokens: int) -> list[Completion]:
        """Continue each prompt greedily."""

    def evaluate(self) -> Evaluation:
        """Run `quality.command` against the server."""

    def stop(self) -> None:
        """End the server and whatever step is running on it. Safe at any time, from any thread."""

    def close(self) -> None:
        """Stop, and end whatever is kept between trials."""


EngineFactory: TypeAlias = Callable[[Slot, Mapping[str, str], Emit], Engine[RunT]]
"""Builds an engine where the worker runs, given the user's own environment. It must pickle."""
