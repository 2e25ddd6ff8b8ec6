"""All the made-up text of a load, serialised once, in a few megabytes however long its prompts are.

It is one ring of random words. A text reads the ring from a shift of its own, so no two texts
have the same words at the same position of a prompt. Another seed gives another ring.
"""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from optiserve.records.traffic import Session

_LEAST_WORDS = 2**18
"""The ring's length, unless there are more texts than that."""
_STRIDE = 0.618
"""The share of the ring between the shifts of successive texts, which spreads them evenly."""


class Texts:
    """`words` holds each word as it is written in a request, with its separator in front."""

    def __init__(self, words: Sequence[bytes], sessions: Sequence[Session], seed: int) -> None:
        self._sessions = sessions
        # What follows a turn's spans is a text too. These are numbered first, turn by turn.
        *self._first_tails, tails = itertools.accumulate(
            (len(each.turns) for each in sessions), initial=0
        )
        named = dict.fromkeys(
            (session.group, session.adapter, span.text)
            for session in sessions
            for turn in session.turns
            for span in turn.spans
        )
        self._numbers = {name: number for number, name in enumerate(named, tails)}
        # An odd stride visits every place of a ring whose length is a power of two.
        self._size = max(_LEAST_WORDS, 1 << (tails + len(named)).bit_length())
        self._stride = int(_STRIDE * self._size) | 1
        generator = np.random.default_rng(random.Random(f"texts {seed}").getrandbits(128))
        drawn = generator.integers(len(words), size=self._size)
        self._ring = b"".join(np.array(words, dtype=object)[drawn].tolist())
        self._edges = np.append(0, np.array(list(map(len, words)))[drawn].cumsum())

    def pieces(self, session: int, turn: int, start: int, end: int) -> Iterator[memoryview]:
        """Yield a turn's prompt from the token `start` up to `end`, both given by their index."""
        whose = self._sessions[session]
        for span in whose.turns[turn].spans:
            if span.end > start:
                number = self._numbers[whose.group, whose.adapter, span.text]
                yield from self._read(number, start, min(span.end, end))
                start = span.end
        yield from self._read(self._first_tails[session] + turn, start, end)

    def _read(self, text: int, start: int, end: int) -> Iterator[memoryview]:
        while start < end:
            first = (text * self._stride + start) % self._size
            last = min(first + end - start, self._size)
            yield memoryview(self._ring)[self._edges[first] : self._edges[last]]
            start += last - first
