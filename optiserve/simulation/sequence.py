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
    length: int
    """The tokens of its prompt and of its reply so far. While it decodes, this is as of `since`."""

    sent: float = 0.0
    first_token: float | None = None
    last_token: float | None = None

    computed: int = 0
    """The tokens whose keys and values are cached. While it decodes, this is as of `since`."""
    since: int | None = None
    """The step from which it has been decoding, or None while it waits or reads its prompt."""

    @classmethod
    def of(cls, session: Session, turn: int = 0) -> "Sequence":
        asked = session.turns[turn]
        prompt = asked.prompt_tokens
        return cls(session, turn, prompt, asked.output_tokens, asked.spans, prompt)

    @property
    def generated(self) -> int:
        return self.length - self.prompt_tokens

    def texts(self) -> Iterator[tuple[Hashable, int]]:
        """Yield the key of each text that it is made of, and the token at which that ends."""
        session, turn = self.session, self.session.turns[self.turn]
        # vLLM keeps a text's cache apart for each adapter.
        scope = session.group, session.adapter, session.lap
        for text, end in self.spans:
            yield (scope, text), end
        rest = self if turn.reply is None else (scope, turn.reply)
        yield rest, self.prompt_tokens + self.output_tokens
