"""The traffic of agent sessions, which each have a clock of their own."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from optiserve.records.errors import InputError
from optiserve.records.traffic import Profile, Session, Span, Turn
from optiserve.traffic.arrivals import schedule
from optiserve.traffic.sharing import prefix_reuse, spans_of_blocks
from optiserve.traffic.source import Ask
from optiserve.traffic.statistics import spread_of
from optiserve.traffic.traces.agent_files import (
    Request,
    is_session,
    number,
    requests_of,
    session_files,
)
from optiserve.traffic.traces.blocks import block_size
from optiserve.traffic.traces.json_values import json_values
from optiserve.traffic.traces.limits import MAX_AGENT_REQUESTS, over_limit
from optiserve.traffic.traces.skipped import Skipped

_USUAL_BLOCK_SIZE = 64
_MOST_COMPARED = 4_000_000
"""Sessions whose ids hold across sessions are compared in groups of so many blocks."""
_NO_SESSION = "are JSON, but no session with `requests`"


class AgentSource:
    """The `Source` of a folder of sessions, or of a file that holds one or many."""

    def __init__(self, path: Path, context: int | None) -> None:
        self._skipped = Skipped(path)
        self._notes = {"Its sessions have no common clock, so they start at random moments.": None}
        self._sessions: list[tuple[Turn, ...]] = []
        self._requests = 0
        for size, group in self._groups(path, context):
            self._add(group, size)
            if self._requests > MAX_AGENT_REQUESTS:
                raise over_limit(path, MAX_AGENT_REQUESTS, "requests in agent sessions")
        if not self._requests and self._skipped.counts.keys() <= {_NO_SESSION}:
            raise InputError(
                f"{path}: it holds no agent session, which is a JSON object with `requests`.\n"
                "Give a folder of such files, or the file of one log."
            )
        self._skipped.check(self._requests)
        turns = list(itertools.chain(*self._sessions))
        self.profile = Profile(
            kind="agent sessions",
            prompt_tokens=spread_of([turn.prompt_tokens for turn in turns]),
            output_tokens=spread_of([turn.output_tokens for turn in turns]),
            requests=len(turns),
            skipped=dict(self._skipped.counts),
            prefix_reuse=prefix_reuse(turns) if any(turn.spans for turn in turns) else None,
            sessions=len(self._sessions),
            turns=len(turns) / len(self._sessions),
            longest=max(turn.prompt_tokens + turn.output_tokens for turn in turns),
            notes=[*self._notes, *self._skipped.notes],
        )

    def sessions(self, ask: Ask) -> list[Session]:
        turns = self._requests / len(self._sessions)
        return schedule(self._endless(ask.seed), ask, turns, warm=bool(self.profile.prefix_reuse))

    def _endless(self, seed: int) -> Iterator[Session]:
        """Yield the sessions in a seeded order, lap after lap, each lap with texts of its own."""
        generator = random.Random(f"sessions {seed}")
        for offset in itertools.count(0, self._requests):
            for session in generator.sample(self._sessions, len(self._sessions)):
                turns = [
                    Turn(prompt, output, tuple([Span(t + offset, e) for t, e in spans]), pause)
                    for prompt, output, spans, pause, *_ in session
                ]
                yield Session(0.0, tuple(turns))

    def _groups(self, path: Path, context: int | None) -> Iterator[tuple[int, list[list[Request]]]]:
        """Yield sessions that may share blocks with each other, after the size of those blocks."""
        together: dict[int, list[list[Request]]] = {}
        held = 0
        for file in session_files(path) if path.is_dir() else [path]:
            for index, value in enumerate(json_values(file), 1):
                name = f"{file.name}" if index == 1 else f"object {index} in {file.name}"
                if not is_session(value):
                    self._skipped.add(_NO_SESSION, name)
                elif requests := requests_of(value, name, context, self._skipped):
                    size = int(number(value.get("block_size")) or 0) or self._block_size(requests)
                    if str(value.get("hash_id_scope")).lower() != "global":
                        yield size, [requests]
                        continue
                    together.setdefault(size, []).append(requests)
                    if (held := held + sum(len(each.blocks) for each in requests)) > _MOST_COMPARED:
                        self._note(f"Sessions share blocks only within {_MOST_COMPARED:,} ids.")
                        yield from together.items()
                        together, held = {}, 0
        yield from together.items()

    def _block_size(self, requests: list[Request]) -> int:
        counts = np.array([len(each.blocks) for each in requests])
        if not counts.any():
            return _USUAL_BLOCK_SIZE
        prompts = np.array([each.prompt_tokens for each in requests])
        size = block_size(counts, prompts, _USUAL_BLOCK_SIZE)
        self._note(f"With no `block_size`, a block id is taken to stand for {size:,} tokens.")
        return size

    def _add(self, group: list[list[Request]], size: int) -> None:
        requests = list(itertools.chain(*group))
        lengths = [each.prompt_tokens for each in requests]
        blocks = [each.blocks for each in requests]
        spans = _joined(spans_of_blocks(blocks, min(size, max(lengths)), lengths, self._requests))
        for session in group:
            pauses = [0.0, *itertools.starmap(_pause, itertools.pairwise(session))]
            self._sessions.append(
                tuple(
                    Turn(each.prompt_tokens, each.output_tokens, next(spans), pause)
                    for each, pause in zip(session, pauses, strict=True)
                )
            )
        self._requests += len(requests)
        if any(each.is_subagents for each in requests):
            self._note("A subagent's requests are turns of its session, sent one at a time.")

    def _note(self, sentence: str) -> None:
        self._notes[sentence] = None


def _pause(before: Request, request: Request) -> float:
    if request.think_time is not None and request.previous == before.number:
        return request.think_time
    return max(request.time - before.time - before.duration, 0.0)


def _joined(prompts: list[tuple[Span, ...]]) -> Iterator[tuple[Span, ...]]:
    """Yield the same sharing in fewer spans: a text that begins where one ends continues it.

    Otherwise the hundredth turn of a session would have a hundred spans.
    """
    names: dict[int, int] = {}
    ends: dict[int, int] = {}
    for spans in prompts:
        joined: list[Span] = []
        for text, end in spans:
            if text not in names:
                continues = joined and ends[joined[-1].text] == joined[-1].end
                names[text] = joined[-1].text if continues else text
            name = names[text]
            if joined and joined[-1].text == name:
                joined.pop()
            joined.append(Span(name, end))
            ends[name] = max(end, ends.get(name, 0))
        yield tuple(joined)
