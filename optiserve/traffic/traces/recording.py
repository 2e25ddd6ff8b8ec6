"""A log arranged for replay: session after session, each with its turns and its pauses."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from optiserve.config.limits import MAX_TURNS
from optiserve.records.traffic import Span, Turn
from optiserve.traffic import sharing
from optiserve.traffic.source import TYPICAL_PACE
from optiserve.traffic.traces.blocks import Spans
from optiserve.traffic.traces.cells import Counts, Floats, Integers
from optiserve.traffic.traces.log import Log

_LONGEST_PAUSE = 3600
"""No load could wait for turns that come later than this, and no cache would still hold them."""
_TURNS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Recording:
    """The arrays of requests hold each session's turns together, with sessions by their start."""

    prompts: Counts
    outputs: Counts
    pauses: NDArray[np.float32]
    hits: Counts
    """The tokens of each prompt that an earlier request has held."""
    firsts: Integers
    """The index of each session's first request, and then the number of requests."""
    starts: Floats | None
    """When each session starts, if they have a common clock."""
    seconds: float
    """The time after which the recording can begin again."""
    spans: Spans | None

    @property
    def texts(self) -> int:
        """How many ids its texts take up."""
        return 2 * len(self.prompts) if self.spans is None else int(self.spans.texts.max()) + 1

    def turns(self, requests: Integers, first_texts: Integers) -> Iterator[Turn]:
        """Yield the requests of whole sessions, each with text ids from its own first one on."""
        rest = (each[requests].tolist() for each in (self.prompts, self.outputs, self.pauses))
        prompts, outputs, pauses = rest
        if self.spans is not None:
            yield from map(Turn, prompts, outputs, self.spans.of(requests, first_texts), pauses)
            return
        hits, texts = [*self.hits[requests].tolist(), 0], (first_texts + 2 * requests).tolist()
        spans: tuple[Span, ...] = ()
        for index, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
            spans = (*spans, Span(text - 1, hits[index])) if hits[index] else ()
            if (hits[index] or hits[index + 1]) and prompt > hits[index]:
                spans += (Span(text, prompt),)
            reply = text + 1 if hits[index + 1] else None
            yield Turn(prompt, outputs[index], spans, pauses[index], reply)


def record(log: Log) -> Recording:
    """Arrange the log, and add to its notes what had to be assumed."""
    requests = np.arange(len(log.times), dtype=np.int32)
    hits = np.zeros(len(requests), dtype=np.int32)
    if log.spans is not None:
        requests = requests[log.spans.counts >= 0]
        hits[requests] = list(sharing.hits(_prompts(log.spans, requests)))
    span = float(log.times[requests[-1]] - log.times[requests[0]])
    opens, pauses = np.ones(len(requests), dtype=bool), np.zeros(len(requests), dtype=np.float32)
    if log.sessions is not None:
        requests, opens, pauses = _by_session(log, log.sessions, requests)
    prompts, outputs, hits = log.prompts[requests], log.outputs[requests], hits[requests]
    if log.spans is None and not opens.all():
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
        starts=log.times[requests[opens]] if log.has_clock else None,
        seconds=span * len(requests) / (len(requests) - 1) if span else 1.0,
        spans=log.spans and log.spans.in_order(requests),
    )


def _prompts(spans: Spans, requests: Counts) -> Iterator[Turn]:
    for some in np.array_split(requests, len(requests) // _TURNS_AT_ONCE + 1):
        yield from (Turn(0, 0, each) for each in spans.of(some, np.zeros_like(some)))


def _by_session(
    log: Log, sessions: Counts, requests: Counts
) -> tuple[Counts, NDArray[np.bool_], NDArray[np.float32]]:
    """Return the requests in order of replay, whether each opens a session, and their pauses."""
    requests = requests[np.argsort(sessions[requests], kind="stable")]
    opens = np.diff(sessions[requests], prepend=np.int32(-1)) != 0
    taken = log.outputs[requests].astype(np.float32) * TYPICAL_PACE
    if log.durations is not None:
        taken = np.where(np.isnan(log.durations[requests]), taken, log.durations[requests])
    elif not opens.all():
        log.notes.append(
            "A pause is the time between two turns, less "
            f"{TYPICAL_PACE * 1000:g} ms for each token of the reply."
        )
    pauses = np.diff(log.times[requests], prepend=0.0).astype(np.float32) - np.roll(taken, 1)
    if late := int((~opens & (pauses > _LONGEST_PAUSE)).sum()):
        fate = "starts a new session" if log.has_clock else "waits one hour"
        log.notes.append(f"A turn that follows a pause of over an hour {fate}: {late:,} in all.")
    if log.has_clock:
        opens |= pauses > _LONGEST_PAUSE
        lengths = np.diff(np.flatnonzero(np.append(opens, True)))
        if lengths.max() > MAX_TURNS:
            opens |= np.repeat(lengths > MAX_TURNS, lengths)
            log.notes.append(
                f"A session of over {MAX_TURNS:,} requests is sent as separate requests, "
                "each at its own time."
            )
    pauses = np.where(opens, np.float32(0), np.clip(pauses, 0, _LONGEST_PAUSE))
    order = np.argsort(requests[opens][np.cumsum(opens, dtype=np.int32) - 1], kind="stable")
    return requests[order], opens[order], pauses[order]
