"""A log arranged for replay: session after session, each with its turns and its pauses."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from optiserve.config.limits import MAX_TURNS
from optiserve.records.traffic import Span, Turn
from optiserve.traffic.sharing import spans_of_blocks
from optiserve.traffic.source import TYPICAL_PACE
from optiserve.traffic.traces.blocks import Blocks, Integers, block_size
from optiserve.traffic.traces.cells import Floats
from optiserve.traffic.traces.columns import BAILIAN, MOONCAKE
from optiserve.traffic.traces.log import Log

_USUAL_BLOCK_SIZES = {MOONCAKE: 512, BAILIAN: 16}
_LONGEST_PAUSE = 3600
"""After more seconds than this a session counts as begun anew, or no load would reach the rest."""


@dataclass(frozen=True)
class Recording:
    """The arrays of requests hold each session's turns together, with sessions by their start."""

    prompts: NDArray[np.int32]
    outputs: NDArray[np.int32]
    pauses: NDArray[np.float32]
    hits: NDArray[np.int32]
    """The tokens of each prompt that an earlier request has held."""
    firsts: Integers
    """The index of each session's first request, and then the number of requests."""
    starts: Floats
    seconds: float
    """The time after which the recording can begin again."""
    blocks: Blocks | None
    block_rows: Integers
    block_size: int

    def turns(self, requests: Integers, first_text: int) -> list[Turn]:
        """Return the requests of whole sessions, with two text ids set aside for each."""
        prompts, outputs = self.prompts[requests].tolist(), self.outputs[requests].tolist()
        pauses = self.pauses[requests].tolist()
        if self.blocks is not None:
            ids = self.blocks.of(self.block_rows[requests])
            shared = spans_of_blocks(ids, self.block_size, prompts, first_text)
            return list(map(Turn, prompts, outputs, shared, pauses))
        hits = [*self.hits[requests].tolist(), 0]
        turns: list[Turn] = []
        spans: tuple[Span, ...] = ()
        for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
            text = first_text + 2 * index
            spans = (*spans, Span(text - 1, hits[index])) if hits[index] else ()
            if (hits[index] or hits[index + 1]) and prompt > hits[index]:
                spans += (Span(text, prompt),)
            reply = text + 1 if hits[index + 1] else None
            turns.append(Turn(prompt, output, spans, pauses[index], reply))
        return turns


def record(log: Log) -> Recording:
    """Arrange the log, and add to its notes what had to be assumed."""
    blocks = log.blocks if log.blocks and log.blocks.bounds[-1] else None
    requests = np.arange(len(log.times), dtype=np.int32)
    hits, size = np.zeros(len(requests), dtype=np.int32), 0
    if blocks is not None:
        known = requests[log.rows < len(blocks.bounds) - 1]
        if blocks.counts(log.rows[known]).any():
            requests = known
            size, hits[requests] = _reuse(log, blocks, requests)
        else:
            blocks = None
    span = float(log.times[requests[-1]] - log.times[requests[0]])
    opens, pauses = np.ones(len(requests), dtype=bool), np.zeros(len(requests), dtype=np.float32)
    if log.sessions is not None:
        requests, opens, pauses = _by_session(log, log.sessions, requests)
    prompts, outputs, hits = log.prompts[requests], log.outputs[requests], hits[requests]
    if blocks is None and not opens.all():
        so_far = np.roll(prompts + outputs, 1)
        hits = np.where(~opens & (prompts >= so_far), so_far, 0)
        log.notes.append(
            "It has no block ids, so a turn is taken to carry its conversation on if its prompt "
            "is at least as long as the previous prompt and answer. By that, "
            f"{hits.sum() / prompts.sum():.0%} of the prompt tokens are reused."
        )
    return Recording(
        prompts=prompts,
        outputs=outputs,
        pauses=pauses,
        hits=hits,
        firsts=np.flatnonzero(np.append(opens, True)),
        starts=log.times[requests[opens]],
        seconds=span * len(requests) / (len(requests) - 1) if span else 1.0,
        blocks=blocks,
        block_rows=log.rows[requests if blocks else requests[:0]],
        block_size=size,
    )


def _reuse(log: Log, blocks: Blocks, requests: NDArray[np.int32]) -> tuple[int, Integers]:
    """Return the size of a block, and the tokens of each request that an earlier one held."""
    rows, prompts = log.rows[requests], log.prompts[requests].astype(np.int64)
    usual = _USUAL_BLOCK_SIZES.get(log.kind)
    size = log.block_size or block_size(blocks.counts(rows), prompts, usual)
    if log.block_size is None:
        log.notes.append(f"Each block id is taken to stand for {size:,} tokens.")
    if len(requests) < len(log.times):
        log.notes.append(
            f"Prefix reuse and the loads come from its first {len(requests):,} requests, "
            "since the block ids of more would not fit the memory."
        )
    return size, np.minimum(blocks.reused(rows) * size, prompts)


def _by_session(
    log: Log, sessions: NDArray[np.int32], requests: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.bool_], NDArray[np.float32]]:
    """Return the requests in order of replay, whether each opens a session, and their pauses."""
    requests = requests[np.argsort(sessions[requests], kind="stable")]
    session = sessions[requests]
    opens = np.append(True, session[1:] != session[:-1])
    taken = log.outputs[requests] * np.float32(TYPICAL_PACE)
    if log.durations is not None:
        taken = np.where(np.isnan(log.durations[requests]), taken, log.durations[requests])
    elif not opens.all():
        log.notes.append(
            "A pause is the time between two turns, less "
            f"{TYPICAL_PACE * 1000:g} ms for each token of the reply."
        )
    pauses = np.diff(log.times[requests], prepend=0.0).astype(np.float32) - np.roll(taken, 1)
    if resumed := int((~opens & (pauses > _LONGEST_PAUSE)).sum()):
        opens |= pauses > _LONGEST_PAUSE
        log.notes.append(f"A turn that follows a pause of over an hour ({resumed:,} do) is sent "
                         "as the start of a new session.")  # fmt: skip
    lengths = np.diff(np.flatnonzero(np.append(opens, True)))
    if lengths.max() > MAX_TURNS:
        opens |= np.repeat(lengths > MAX_TURNS, lengths)
        log.notes.append(
            f"A session of over {MAX_TURNS:,} requests is sent as separate requests, "
            "each at its own time."
        )
    pauses = np.where(opens, np.float32(0), np.maximum(pauses, 0))
    order = np.argsort(requests[opens][np.cumsum(opens, dtype=np.int32) - 1], kind="stable")
    return requests[order], opens[order], pauses[order]
