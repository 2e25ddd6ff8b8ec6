"""One request inside the simulated server."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Sequence:
    """The fields of a `traffic.synthetic.Arrival`, followed by the request's progress."""

    prompt_tokens: int
    output_tokens: int
    prefix_tokens: int = 0
    prefix: int = 0
    due: float = 0.0

    sent: float = 0.0
    first_token: float | None = None
    last_token: float | None = None

    generated: int = 0
    computed: int = 0
    """The tokens whose keys and values are cached. While it decodes, this is as of `since`."""
    since: int | None = None
    """The step from which it has been decoding, or None while it waits or reads its prompt."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated
