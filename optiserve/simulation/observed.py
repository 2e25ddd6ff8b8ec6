"""A real load as it was sent, in a form that the simulator can send again."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from optiserve.records.request import Request
from optiserve.records.traffic import Load, Session, Turn
from optiserve.simulation.server import Floats

_TICK = 1e-7
"""Requests that were sent at one moment are moved apart by this, so that they keep their order."""


@dataclass(frozen=True)
class Observed:
    """Each request as a session of its own that starts when it really did, and its latencies."""

    load: Load
    latencies: dict[str, Floats]
    """The `ttft`, `tpot` and `e2e` of each session in seconds, or NaN where it has none."""

    @property
    def finished(self) -> int:
        return int(np.isfinite(self.latencies["e2e"]).sum())


def observe(requests: Sequence[Request], planned: Load) -> Observed:
    """Pair the records of a load with its plan, which says what their prompts share.

    A request that failed is left out. One that was cut off still took its place in the server.
    """
    sent = sorted(requests, key=lambda request: request.start)
    pairs = [pair for pair in zip(sent, _plans(sent, planned), strict=True) if _ran(pair[0])]
    sessions = []
    for index, (request, (session, turn)) in enumerate(pairs):
        if request.status == "ok":
            lengths = request.prompt_tokens or turn.prompt_tokens, max(request.output_tokens, 1)
            turn = Turn(*lengths, turn.spans, reply=turn.reply)
        start = request.start - sent[0].start + index * _TICK
        sessions.append(Session(start, (turn,), *session[2:]))

    def column(name: str, is_final: bool) -> Floats:
        values = (
            getattr(request, name) if request.status == "ok" or not is_final else None
            for request, _ in pairs
        )
        return np.array([value or math.nan for value in values], dtype=float)

    latencies = {
        "ttft": column("ttft", is_final=False),
        "tpot": column("tpot", is_final=True),
        "e2e": column("latency", is_final=True),
    }
    load = replace(planned, sessions=tuple(sessions), requests=len(sessions), streams=None)
    return Observed(load, latencies)


def _ran(request: Request) -> bool:
    return request.status != "error"


def _plans(sent: Sequence[Request], planned: Load) -> list[tuple[Session, Turn]]:
    """Return for each request the first unused turn of its class and place that is most like it.

    A record names no session, and a server may count a prompt's tokens otherwise than the plan.
    """
    turns = [(each, place) for each in planned.sessions for place in range(len(each.turns))]
    queues: dict[Hashable, deque[int]] = defaultdict(deque)
    for number, (session, place) in enumerate(turns):
        for key in _keys(session.group, place, *session.turns[place][:2]):
            queues[key].append(number)
    used: set[int] = set()
    found = []
    for request in sent:
        lengths = request.prompt_tokens, request.output_tokens
        plan = Session(0.0, (), request.group), Turn(max(lengths[0], 1), max(lengths[1], 1))
        for key in _keys(request.group, request.turn, *lengths):
            queue = queues[key]
            while queue and queue[0] in used:
                queue.popleft()
            if queue:
                used.add(queue[0])
                session, place = turns[queue[0]]
                plan = session, session.turns[place]
                break
        found.append(plan)
    return found


def _keys(group: str | None, place: int, prompt: int, output: int) -> list[Hashable]:
    return [(group, place, output, prompt), (group, place, output), (group, place)]
