"""A worker as the driver sees it: an engine's steps, awaited."""

from typing import Protocol

from optiserve.records.candidate import Launch
from optiserve.records.engine import RunT
from optiserve.records.events import Emit
from optiserve.records.machine import Machine, Slot
from optiserve.records.measurement import Backlog, Completion, Evaluation, Measurement, ServerFacts


class Worker(Protocol[RunT]):
    """Each step passes on its engine's errors, and `StepFailed(WORKER_LOST)` if the worker dies.

    All events of a step reach `listener`, on the event loop, before that step returns or raises.
    """

    slot: Slot
    listener: Emit

    async def prepare(self) -> Machine: ...

    async def launch(self, launch: Launch, seed: int) -> ServerFacts: ...

    async def measure(
        self, run: RunT, seed: int, give_up: Backlog | None = None
    ) -> Measurement: ...

    async def complete(self, prompts: list[str], max_tokens: int) -> list[Completion]: ...

    async def evaluate(self) -> Evaluation: ...

    async def stop(self) -> None:
        """End the server, even while another step is running. A lost worker raises nothing."""

    async def revive(self) -> bool:
        """Replace a lost worker, perhaps on another node, and say whether that could be done.

        The new one has yet to `prepare`.
        """
