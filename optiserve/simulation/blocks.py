"""The paged KV cache, as counts of blocks."""

from collections import Counter

from optiserve.simulation.sequence import Sequence


class BlockPool:
    """Blocks that sequences own, share through a common prefix, or have freed.

    A freed block keeps its contents until it is handed out again, and the oldest goes first. So
    one counter of blocks handed out tells how much of a freed run can still be hit.
    """

    def __init__(self, capacity: int, block_size: int, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.free = capacity
        self._caching = prefix_caching
        self._handed_out = 0
        self._readers: Counter[int] = Counter()
        self._freed: dict[int | Sequence, tuple[int, int]] = {}
        """Each freed prefix or sequence has its blocks, and the count at which the last is lost."""

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def take(self, blocks: int) -> None:
        self.free -= blocks
        self._handed_out += blocks

    def admit(self, sequence: Sequence) -> int | None:
        """Reserve blocks for a whole sequence. Return the tokens hit, or None with no room."""
        shared = self._shared_blocks(sequence)
        in_use = shared if self._readers[sequence.prefix] else 0
        needed = self.blocks_for(sequence.length) - in_use
        if needed > self.free:
            return None
        hit = in_use or self._surviving(sequence.prefix)
        own = self._surviving(sequence)
        if hit == shared:
            hit += own
        self.free -= hit - in_use
        self.take(needed - (hit - in_use))
        if shared:
            self._readers[sequence.prefix] += 1
        return hit * self.block_size

    def release(self, sequence: Sequence, tokens: int, keep: bool = False) -> None:
        """Free a sequence's blocks for `tokens`. With `keep`, it may come back for them."""
        shared = self._shared_blocks(sequence)
        self.free += self.blocks_for(tokens) - shared
        if keep and self._caching:
            full = max(sequence.computed // self.block_size - shared, 0)
            self._freed[sequence] = full, self._handed_out + self.free
        if shared:
            self._readers[sequence.prefix] -= 1
            if not self._readers[sequence.prefix]:
                self.free += shared
                self._freed[sequence.prefix] = shared, self._handed_out + self.free

    def _shared_blocks(self, sequence: Sequence) -> int:
        # A prompt's last token is always computed, since that is what yields the first output.
        tokens = min(sequence.prefix_tokens, sequence.prompt_tokens - 1)
        return tokens // self.block_size if self._caching else 0

    def _surviving(self, owner: int | Sequence) -> int:
        blocks, lost_at = self._freed.pop(owner, (0, 0))
        return max(0, min(blocks, lost_at - self._handed_out))
