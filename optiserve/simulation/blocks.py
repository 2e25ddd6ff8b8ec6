"""The paged KV cache with its prefix cache, as counts of blocks for each text."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from optiserve.simulation.sequence import Sequence


@dataclass(slots=True, eq=False)
class _Text:
    """The full blocks whose last token lies in one text. Each count is of its first blocks."""

    key: Hashable
    cached: int = 0
    held: int = 0
    """So many are in use. The other cached ones are free."""
    readers: dict[int, int] = field(default_factory=dict)
    """How many sequences use each number of blocks."""
    runs: list["_Run"] = field(default_factory=list)
    """Its free blocks, from its end to its beginning, which is also from oldest to newest."""


@dataclass(slots=True, eq=False)
class _Run:
    """Neighbouring blocks of a text that were freed together."""

    text: _Text | None
    """None for blocks that nothing can hit. They only keep their place in the queue."""
    blocks: int


_Share: TypeAlias = tuple[_Text, int]
"""A text, and how many of its first blocks a sequence uses."""


class BlockPool:
    """Blocks that sequences own, share or have freed.

    As in vLLM, a freed block keeps its contents until it is handed out again. Empty blocks go
    first, then those that were freed longest ago, and a sequence frees its last block first.
    """

    def __init__(self, capacity: int, block_size: int, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.free = capacity
        """Lower it to hand out blocks. What that evicts is worked out when it next matters."""
        self._caching = prefix_caching
        self._texts: dict[Hashable, _Text] = {}
        self._shares: dict[Sequence, list[_Share]] = {}
        self._runs: deque[_Run] = deque()
        self._in_runs = 0

    def admit(self, sequence: Sequence) -> int | None:
        """Reserve blocks for a whole sequence. Return the tokens hit, or None with no room."""
        needed = -(-sequence.length // self.block_size)
        if self._caching and (sequence.computed or sequence.spans):
            return self._admit_sharing(sequence, needed)
        if needed > self.free:
            return None
        self.free -= needed
        return 0

    def release(self, sequence: Sequence, tokens: int) -> None:
        """Free a sequence's blocks for `tokens`. Those that it has computed can still be hit."""
        if self._in_runs > self.free:
            self._evict()
        self.free += -(-tokens // self.block_size)
        shares = self._shares.pop(sequence, None)
        if self._caching and (shares or sequence.spans or sequence.last_token is None):
            self._release_sharing(sequence, shares or [])
        elif self._runs:
            self._queue_useless(sequence.computed // self.block_size)

    def _admit_sharing(self, sequence: Sequence, needed: int) -> int | None:
        self._evict()
        # A prompt's last token is always computed, since that is what yields the first output.
        shares = self._blocks_by_text(sequence, sequence.length - 1, own=sequence.computed > 0)
        for text, blocks in shares:
            needed -= blocks if blocks < text.held else text.held
        if needed > self.free:
            return None
        hit = 0
        for text, blocks in shares:
            if text.cached < blocks:
                hit += text.cached
                break
            hit += blocks
        for text, blocks in shares:
            self._hold(text, blocks)
        self._shares[sequence] = shares
        self.free -= needed
        return hit * self.block_size

    def _release_sharing(self, sequence: Sequence, shares: list[_Share]) -> None:
        """Trade what a sequence held for what it has computed, and then let go of that."""
        own = sequence.last_token is None or (bool(shares) and shares[-1][0].key is sequence)
        computed = self._blocks_by_text(sequence, sequence.computed, own)
        for _, blocks in shares:
            self.free -= blocks  # They count as free once their last reader drops them.
        same = len(shares)
        while computed[:same] != shares[:same]:
            same -= 1
        for text, blocks in computed[same:]:
            self.free -= max(blocks - text.held, 0)
            self._hold(text, blocks)
        # A prompt that is preempted half-way leaves the rest of its blocks empty.
        for text, blocks in reversed(shares[same:]):
            self._drop(text, blocks, keep=text.cached > blocks)
        useless = sequence.computed // self.block_size
        for _, blocks in computed:
            useless -= blocks
        if useless and self._runs:
            self._queue_useless(useless)
        for text, blocks in reversed(computed):
            self._drop(text, blocks, keep=True)

    def _queue_useless(self, blocks: int) -> None:
        """Queue free blocks that nothing can hit. With none before them they count as empty."""
        if self._runs[-1].text is None:
            self._runs[-1].blocks += blocks
        else:
            self._runs.append(_Run(None, blocks))
        self._in_runs += blocks

    def _blocks_by_text(self, sequence: Sequence, tokens: int, own: bool) -> list[_Share]:
        """Return how many full blocks of each text lie in a sequence's first `tokens`.

        The text that is its `own` alone matters only if it is preempted, and may be left out.
        """
        found, before = [], 0
        for key, end in sequence.texts():
            blocks = (end if end < tokens else tokens) // self.block_size - before
            if blocks > 0 and (own or key is not sequence):
                found.append((self._texts.get(key) or _Text(key), blocks))
                before += blocks
        return found

    def _hold(self, text: _Text, blocks: int) -> None:
        text.readers[blocks] = text.readers.get(blocks, 0) + 1
        if blocks <= text.held:
            return
        if not text.cached:
            self._texts[text.key] = text
        wanted, text.held = blocks - text.held, blocks
        while wanted and text.runs:
            run = text.runs[-1]
            taken = wanted if wanted < run.blocks else run.blocks
            run.blocks -= taken
            wanted -= taken
            self._in_runs -= taken
            if not run.blocks:
                text.runs.pop()
        text.cached += wanted

    def _drop(self, text: _Text, blocks: int, keep: bool) -> None:
        text.readers[blocks] -= 1
        if text.readers[blocks]:
            return
        del text.readers[blocks]
        freed = text.held - max(text.readers) if text.readers else text.held
        text.held -= freed
        self.free += freed
        if not keep:
            text.cached -= freed
        elif freed:
            text.runs.append(_Run(text, freed))
            self._runs.append(text.runs[-1])
            self._in_runs += freed

    def _evict(self) -> None:
        while (lacking := self._in_runs - self.free) > 0:
            run = self._runs[0]
            lost = lacking if lacking < run.blocks else run.blocks
            run.blocks -= lost
            self._in_runs -= lost
            if lost and (text := run.text):
                text.cached -= lost
                if not run.blocks:
                    del text.runs[0]
                if not text.cached:
                    del self._texts[text.key]
            if not run.blocks:
                self._runs.popleft()
