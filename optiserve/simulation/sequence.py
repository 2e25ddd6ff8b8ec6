"""One request inside the simulated server."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from optiserve.records.traffic import Session, Span


@dataclass(slots=True, eq=False)
class Sequence:
    """One turn of a session, and its progress."""

    session: Session
    turn: int
    prompt_tokens: int
    output_tokens: int
    spans: tuple[Span, ...]

    sent: float = 0.0
    first_token: float | None = None
    last_token: float | None = None

    generated: int = 0
    computed: int = 0
    """The tokens whose keys and values are cached. While it decodes, this is as of `since`."""
    since: int | None = None
    """The step from which it has been decoding, or None while it waits or reads its prompt."""

    @classmethod
    def of(cls, session: Session, turn: int = 0) -> "Sequence":
        return cls(session, turn, *session.turns[turn][:3])

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated

    def texts(self) -> Iterator[tuple[Hashable, int]]:
        """Yield the key of each text that it is made of, and the token at which that ends."""
        session, turn = self.session, self.session.turns[self.turn]
        # vLLM keeps a text's cache apart for each adapter.
        scope = session.group, session.adapter, session.lap
        for text, end in self.spans:
            yield (scope, text), end
        rest = self if turn.reply is None else (scope, turn.reply)
        yield rest, self.prompt_tokens + self.output_tokens
