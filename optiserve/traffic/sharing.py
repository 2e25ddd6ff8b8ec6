"""Which tokens prompts have in common."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from optiserve.records.traffic import Span, Turn


def spans_of_blocks(
    blocks: Sequence[NDArray[np.int64]],
    block_size: int,
    lengths: Sequence[int],
    first_text: int = 0,
) -> list[tuple[Span, ...]]:
    """Turn each prompt's block ids into spans. An id counts only after the same earlier ids.

    The blocks that the prompt at index `i` is the first to hold become the text `first_text + i`.
    """
    counts = np.array([len(ids) for ids in blocks], dtype=np.int64)
    if not counts.sum():
        return [()] * len(blocks)
    starts = np.cumsum(counts) - counts
    rows = np.repeat(np.arange(len(blocks)), counts)
    places = np.arange(len(rows)) - starts[rows]
    ids = np.concatenate([np.asarray(each, dtype=np.int64) for each in blocks])
    mixed = _scramble(_scramble(ids.view(np.uint64)) + places.astype(np.uint64))
    sums = np.cumsum(mixed)
    chains = sums - (sums - mixed)[starts[rows]]
    _, first, which = np.unique(chains, return_index=True, return_inverse=True)
    owners = rows[first][which]
    lasts = np.flatnonzero(np.append((np.diff(owners) != 0) | (np.diff(rows) != 0), True))

    spans: list[list[Span]] = [[] for _ in blocks]
    for row, owner, place in zip(*(a[lasts].tolist() for a in (rows, owners, places)), strict=True):
        end = min((place + 1) * block_size, int(lengths[row]))
        if not spans[row] or end > spans[row][-1].end:
            spans[row].append(Span(first_text + owner, end))
    return list(map(tuple, spans))


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value, with the finaliser of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def spans_with_reply(turn: Turn) -> tuple[Span, ...]:
    """Return the spans that a cache holds once the turn has been answered."""
    if turn.reply is None:
        return turn.spans
    return (*turn.spans, Span(turn.reply, turn.prompt_tokens + turn.output_tokens))


class SeenTexts:
    """How far each text has been sent, which is what a cache of endless size would hold."""

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}

    def add(self, turn: Turn) -> None:
        for text, end in spans_with_reply(turn):
            if end > self._ends.get(text, 0):
                self._ends[text] = end

    def shared(self, spans: Iterable[Span]) -> int:
        """Return how many of the first tokens of these spans have been seen."""
        shared = 0
        for text, end in spans:
            shared = max(shared, min(end, self._ends.get(text, 0)))
            if shared < end:
                break
        return shared


def hits(turns: Iterable[Turn]) -> Iterator[int]:
    """Yield how many tokens of each prompt an earlier one, or its reply, has held."""
    seen = SeenTexts()
    for turn in turns:
        yield seen.shared(turn.spans)
        seen.add(turn)


def prefix_reuse(turns: Sequence[Turn]) -> float:
    """Return the share of the prompt tokens that a cache of endless size would hit."""
    return sum(hits(turns)) / (sum(turn.prompt_tokens for turn in turns) or 1)
