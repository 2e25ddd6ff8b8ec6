"""The paged KV cache with its prefix cache, as counts of blocks for each text."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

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

    text: _Text
    blocks: int


class BlockPool:
    """Blocks that sequences own, share or have freed.

    As in vLLM, a freed block keeps its contents until it is handed out again. Empty blocks go
    first, then those that were freed longest ago, and a sequence frees its last block first.
    """

    def __init__(self, capacity: int, block_size: int, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.free = capacity
        self._caching = prefix_caching
        self._texts: dict[Hashable, _Text] = {}
        self._shares: dict[Sequence, list[tuple[_Text, int]]] = {}
        self._runs: deque[_Run] = deque()
        self._in_runs = 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def take(self, blocks: int) -> None:
        """Hand out blocks. What that evicts is worked out when the cache is next looked at."""
        self.free -= blocks

    def admit(self, sequence: Sequence) -> int | None:
        """Reserve blocks for a whole sequence. Return the tokens hit, or None with no room."""
        self._evict()
        # A prompt's last token is always computed, since that is what yields the first output.
        may_hit = sequence.computed or sequence.spans
        shares = self._blocks_by_text(sequence, sequence.length - 1) if may_hit else []
        needed = self.blocks_for(sequence.length)
        needed -= sum(min(blocks, text.held) for text, blocks in shares)
        if needed > self.free:
            return None
        hit = 0
        for text, blocks in shares:
            hit += min(blocks, text.cached)
            if text.cached < blocks:
                break
        for text, blocks in shares:
            self._hold(text, blocks)
        self._shares[sequence] = shares
        self.free -= needed
        return hit * self.block_size

    def release(self, sequence: Sequence, tokens: int) -> None:
        """Free a sequence's blocks for `tokens`. Those that it has computed can still be hit."""
        self._evict()
        shares = self._shares.pop(sequence)
        if not (shares or self._runs or sequence.spans or sequence.last_token is None):
            # Nothing can hit these blocks, and they would go next, so they count as empty.
            self.free += self.blocks_for(tokens)
            return
        computed = self._blocks_by_text(sequence, sequence.computed)
        self.free += self.blocks_for(tokens) - sum(blocks for _, blocks in shares)
        for text, blocks in computed:
            self.free -= max(blocks - text.held, 0)
            self._hold(text, blocks)
        # A prompt that is preempted half-way leaves the rest of its blocks empty.
        for text, blocks in reversed(shares):
            self._drop(text, blocks, keep=text.cached > blocks)
        for text, blocks in reversed(computed):
            self._drop(text, blocks, keep=True)

    def _blocks_by_text(self, sequence: Sequence, tokens: int) -> list[tuple[_Text, int]]:
        """Return how many full blocks of each text lie in a sequence's first `tokens`."""
        found, before = [], 0
        for key, end in sequence.texts() if self._caching else ():
            if (blocks := min(end, tokens) // self.block_size - before) > 0:
                found.append((self._texts.get(key) or _Text(key), blocks))
                before += blocks
        return found

    def _hold(self, text: _Text, blocks: int) -> None:
        self._texts[text.key] = text
        text.readers[blocks] = text.readers.get(blocks, 0) + 1
        wanted = min(blocks, text.cached) - text.held
        while wanted > 0:
            run = text.runs[-1]
            taken = min(wanted, run.blocks)
            run.blocks -= taken
            wanted -= taken
            self._in_runs -= taken
            if not run.blocks:
                text.runs.pop()
        text.held, text.cached = max(text.held, blocks), max(text.cached, blocks)

    def _drop(self, text: _Text, blocks: int, keep: bool) -> None:
        text.readers[blocks] -= 1
        if text.readers[blocks]:
            return
        del text.readers[blocks]
        freed = text.held - max(text.readers, default=0)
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
            if lost := min(lacking, run.blocks):
                run.blocks -= lost
                run.text.cached -= lost
                self._in_runs -= lost
                if not run.blocks:
                    del run.text.runs[0]
                if not run.text.cached:
                    del self._texts[run.text.key]
            if not run.blocks:
                self._runs.popleft()
