"""Turns the block ids of a trace's prompts into the spans of text that they share."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pandas.util import hash_array

from optiserve.records.traffic import Span
from optiserve.traffic.traces.cells import Counts, Integers, Keys, id_lists

MOST_ROWS = 300_000
MOST_BLOCKS = 10_000_000
"""Ids are no longer read after `MOST_ROWS` rows or so many different blocks, which take 120 MB."""
_SIZES = [2**power for power in range(14)]
_LEAST_FITTING = 0.8
"""A block size is the trace's if it accounts for the number of ids in this share of its prompts."""


def ranges(starts: Integers | Counts, counts: Integers | Counts) -> Integers:
    """Return so many consecutive numbers from each start, all in one array."""
    ends: Integers = np.cumsum(counts, dtype=np.int64)
    shifts: Integers = np.repeat(starts - ends + counts, counts)
    return shifts + np.arange(len(shifts), dtype=np.int64)


@dataclass(frozen=True)
class Spans:
    """The spans of many prompts. Each has `counts` of them, from its index in `starts` on."""

    starts: Counts
    counts: Counts
    """It is -1 for a prompt whose ids were not read."""
    texts: Counts
    ends: Counts

    def in_order(self, prompts: Integers | Counts) -> "Spans":
        return replace(self, starts=self.starts[prompts], counts=self.counts[prompts])

    def of(self, prompts: Integers | Counts, offsets: Integers | Counts) -> list[tuple[Span, ...]]:
        """Return the spans of these prompts, with each one's offset added to its texts."""
        counts = self.counts[prompts]
        chosen = ranges(self.starts[prompts], counts)
        texts = self.texts[chosen] + np.repeat(offsets, counts)
        spans = map(Span, texts.tolist(), self.ends[chosen].tolist())
        return [tuple(itertools.islice(spans, count)) for count in counts.tolist()]


class Blocks:
    """The blocks of the first rows of a log. An id counts only after the same earlier ids.

    Each block belongs to one row that holds it, and a run of blocks with one owner is a span.
    """

    def __init__(self) -> None:
        # Each known block as a hash of its prompt up to there, in order, before an end mark.
        self._chains = np.array([np.iinfo(np.uint64).max], dtype=np.uint64)
        self._owners = np.zeros(1, dtype=np.int32)
        self._runs = [np.empty((0, 3), dtype=np.int32)]
        self.counts = np.empty(0, dtype=np.int64)
        """How many ids each row has."""

    @property
    def is_full(self) -> bool:
        return len(self.counts) >= MOST_ROWS or len(self._chains) > MOST_BLOCKS

    def add(self, cells: pa.Array, scopes: Keys | None) -> None:
        """Take the ids of the next rows. Rows of different scopes share nothing."""
        ids, counts = id_lists(cells)
        rows = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        places = ranges(np.zeros_like(counts), counts)
        salts = np.uint64(0) if scopes is None else scopes[rows]
        mixed = hash_array(hash_array(ids) + places.astype(np.uint64) + salts)
        sums = np.cumsum(mixed)
        chains = sums - (sums - mixed)[np.arange(len(rows)) - places]
        rows += len(self.counts)
        # With the last row as the owner, a conversation is one text and not one for each turn.
        owners = self._claim(chains[::-1], rows[::-1])[::-1]
        ends = (np.diff(owners, append=-1) != 0) | (np.diff(rows, append=-1) != 0)
        runs = [rows[ends], owners[ends], places[ends] + 1]
        self._runs.append(np.stack(runs, axis=1, dtype=np.int32))
        self.counts = np.append(self.counts, counts)

    def spans(self, prompts: Counts, sizes: Counts) -> Spans:
        """Return the spans of every row, given the tokens in its prompt and in its blocks."""
        rows, owners, blocks = np.concatenate(self._runs).T
        ends = np.minimum(blocks.astype(np.int64) * sizes[rows], prompts[rows]).astype(np.int32)
        # Ids past the end of a prompt stand for nothing.
        is_kept = (np.diff(rows, prepend=-1) != 0) | (np.diff(ends, prepend=0) > 0)
        counts = np.bincount(rows[is_kept], minlength=len(prompts)).astype(np.int32)
        starts = np.cumsum(counts, dtype=np.int32) - counts
        counts[len(self.counts) :] = -1
        return Spans(starts, counts, owners[is_kept], ends[is_kept])

    def _claim(self, chains: Keys, rows: Counts) -> Counts:
        """Return the owner of each block. A new one goes to the first of these rows with it."""
        distinct, first, which = np.unique(chains, return_index=True, return_inverse=True)
        places = np.searchsorted(self._chains, distinct)
        is_new = self._chains[places] != distinct
        owners = np.where(is_new, rows[first], self._owners[places])
        self._chains = np.insert(self._chains, places[is_new], distinct[is_new])
        self._owners = np.insert(self._owners, places[is_new], owners[is_new])
        return np.asarray(owners[which])


def block_size(counts: Integers, prompts: Counts, usual: int | None) -> int:
    """Return the tokens in a block, judged by how many ids prompts of these lengths have.

    Where the ids cover only the start of each prompt, it is `usual`, or the largest that fits.
    """
    prompts, counts = prompts[counts > 0], counts[counts > 0]
    typical = max(round(float(np.median(prompts / counts))), 1)
    sizes = [*([usual] if usual else []), *_SIZES, typical]
    fits = [float(np.mean(np.abs(counts - prompts / size) < 1)) for size in sizes]
    if max(fits) >= _LEAST_FITTING:
        return sizes[fits.index(max(fits))]
    possible = [
        size for size in sizes[:-1] if np.mean((counts - 1) * size < prompts) >= _LEAST_FITTING
    ]
    return usual if usual and usual in possible else max(possible, default=1)
