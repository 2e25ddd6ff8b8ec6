"""One request inside the simulated server."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Sequence:
    prompt_tokens: int
    output_tokens: int
    prefix_tokens: int = 0
    """How much of the prompt it shares with the others of the same `prefix`."""
    prefix: int = 0
    due: float = 0.0
    """When the client means to send it."""

    sent: float = 0.0
    first_token: float | None = None
    last_token: float | None = None

    generated: int = 0
    computed: int = 0
    """Tokens whose keys and values are cached. While it decodes, as of step `since`."""
    since: int | None = None
    """The step from which it has been decoding; None while it waits or reads its prompt."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated
