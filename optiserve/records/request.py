"""What a load generator saw, in one form whichever tool it was."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

RequestStatus: TypeAlias = Literal["ok", "error", "cut_off"]

CUT_SHORT = "the stream ended after"
STOPPED_EARLY = "the server stopped the reply at an end token, though it was sent ignore_eos"
"""Each begins the error of a reply that is shorter than the length forced on it. They are text
because they pass through the load generators among the server's own error messages."""


@dataclass(frozen=True, slots=True)
class Request:
    """One request that was sent. Times are seconds; `start` counts from its level's origin.

    `cut_off` means that the load generator cancelled it at its own deadline, `latency` seconds
    after sending it. A stream that broke off for any other reason is an `error`.
    """

    status: RequestStatus
    start: float
    latency: float
    ttft: float | None
    decode: float | None
    """The seconds from the first token to the last."""
    prompt_tokens: int
    output_tokens: int
    dispatch_delay: float = 0.0
    """How late the client sent it, in an open loop."""
    error: str | None = None
    group: str | None = None
    """The name of its class in a mix."""
    turn: int = 0
    """How many requests of its session this load had sent before it."""

    @property
    def end(self) -> float:
        return self.start + self.latency

    @property
    def tpot(self) -> float | None:
        """Seconds per output token after the first."""
        if self.decode is None or self.output_tokens < 2:
            return None
        return self.decode / (self.output_tokens - 1)


@dataclass(frozen=True)
class LoadLevel:
    """The requests at one stream count or rate, those of the warm-up and cool-down included."""

    requests: list[Request]
    window: tuple[float, float]
    """The measured window, on the same clock as `Request.start`."""
    concurrency: int | None = None
    rate: float | None = None
    reported: dict[str, float] = field(default_factory=dict)
    """The load generator's own figures, under its own names."""
