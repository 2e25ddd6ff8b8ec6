"""What a worker streams to the driver while a step runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Progress:
    phase: str
    """A word or two: `downloading`, `launching`, `warming up`, `measuring`, `draining`."""
    done: int | None = None
    total: int | None = None


@dataclass(frozen=True)
class LogText:
    """Whole lines, with secrets already redacted."""

    stream: Literal["server", "benchmark"]
    text: str


Event: TypeAlias = Progress | LogText
Emit: TypeAlias = Callable[[Event], None]
"""May be called from any thread."""
