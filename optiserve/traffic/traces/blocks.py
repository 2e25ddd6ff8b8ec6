"""The block ids of a trace's prompts: keeping them, their size, and how many are reused."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pandas.util import hash_array

from optiserve.traffic.traces.cells import id_lists

Integers = NDArray[np.int64]

MOST_BLOCKS = 16_000_000
"""No more ids than this are kept, which takes 128 MB. The later rows are read without theirs."""
_BLOCKS_AT_ONCE = 1_000_000
_SIZES = [2**power for power in range(14)]
_LEAST_FITTING = 0.8
"""A block size is the trace's if it accounts for the number of ids in this share of its prompts."""


class Blocks:
    """The blocks of the first rows of a log. Each is kept as a hash of its prompt up to there."""

    def __init__(self) -> None:
        # The memory is only taken as it is filled.
        self._chains = np.empty(MOST_BLOCKS, dtype=np.uint64)
        self._bounds = [np.zeros(1, dtype=np.int64)]
        self.is_full = False

    def add(self, cells: pa.Array) -> None:
        """Take the ids of the next rows, as far as there is room."""
        ids, counts = id_lists(cells)
        used = int(self._bounds[-1][-1])
        fitting = counts[np.cumsum(counts) <= len(self._chains) - used]
        self.is_full = len(fitting) < len(counts)
        if not len(fitting):
            return
        places = _places(fitting)
        mixed = hash_array(hash_array(ids[: len(places)]) + places.astype(np.uint64))
        sums = np.cumsum(mixed)
        before = (sums - mixed)[np.arange(len(places)) - places]
        self._chains[used : used + len(places)] = sums - before
        self._bounds.append(used + np.cumsum(fitting))

    @property
    def bounds(self) -> Integers:
        """Where each row's blocks begin, and where the last row's end."""
        if len(self._bounds) > 1:
            self._bounds = [np.concatenate(self._bounds)]
        return self._bounds[0]

    def counts(self, rows: Integers) -> Integers:
        return self.bounds[rows + 1] - self.bounds[rows]

    def of(self, rows: Integers) -> list[Integers]:
        """Return the blocks of each of these rows."""
        chains = self._chains.view(np.int64)
        edges = zip(self.bounds[rows].tolist(), self.bounds[rows + 1].tolist(), strict=True)
        return [chains[start:end] for start, end in edges]

    def reused(self, rows: Integers) -> Integers:
        """Return how many blocks of each of these rows were in a row before it."""
        counts = self.counts(rows)
        ends = np.cumsum(counts)
        parts = int(ends[-1]) // _BLOCKS_AT_ONCE + 1
        chains = np.empty(ends[-1], dtype=np.uint64)
        shares = np.empty(ends[-1], dtype=np.uint8)
        for some in np.array_split(np.arange(len(rows)), min(parts, len(rows))):
            sources = np.repeat(self.bounds[rows[some]], counts[some]) + _places(counts[some])
            target = slice(ends[some[-1]] - len(sources), ends[some[-1]])
            chains[target] = self._chains[sources]
            shares[target] = chains[target] % np.uint64(parts)
        # Equal hashes fall in the same share, so each can be sorted alone, in little memory.
        for share in range(parts):
            members = np.flatnonzero(shares == share)
            firsts = np.sort(members[np.unique(chains[members], return_index=True)[1]])
            counts -= np.bincount(np.searchsorted(ends, firsts, "right"), minlength=len(rows))
        return counts


def block_size(counts: Integers, prompts: Integers, usual: int | None) -> int:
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
    return usual if usual in possible else max(possible, default=1)


def _places(counts: Integers) -> Integers:
    """Return the position of each block within its prompt."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
