"""The load generator's side: sends sessions to the schedulers and keeps request records."""

import heapq
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from optiserve.records.measurement import Backlog
from optiserve.records.request import Request, RequestStatus
from optiserve.records.traffic import Load, Session
from optiserve.simulation.scheduler import Scheduler, SchedulerStats
from optiserve.simulation.sequence import Sequence

_WARMUP_STREAMS = 4
"""So many requests of a warm-up are in flight on each replica."""


@dataclass(frozen=True)
class Frontend:
    """The API server that stands before the schedulers."""

    seconds: float
    """How long a request takes to pass through it."""
    max_model_len: int


class Client:
    """A client that begins each session once it is due and one of `streams`, if given, is free.

    A later turn is sent when the reply before it has ended and its pause is over.
    """

    def __init__(self, replicas: list[Scheduler], frontend: Frontend, streams: int | None) -> None:
        self.replicas = replicas
        self.frontend = frontend
        self.limited = streams is not None
        self.requests: list[Request] = []
        self.abandoned = False
        # A stream stays with one replica, which is the least loaded whenever that stream is free.
        self._free_streams = [(0.0, stream % len(replicas)) for stream in range(streams or 0)]
        heapq.heapify(self._free_streams)
        self._in_flight: dict[Sequence, None] = {}
        self._later_turns: list[tuple[float, int, Sequence, int]] = []
        """When each is due, a tie-breaker, the turn itself and its session's last replica."""
        self._order = itertools.count()
        self._may_leap = True

    def run(
        self,
        sessions: Iterable[Session],
        deadline: float = math.inf,
        give_up: Backlog | None = None,
        requests: float = math.inf,
    ) -> list[Request]:
        """Send up to `requests` turns. Whatever is in flight at the deadline is cut off."""
        unsent = iter(sessions)
        upcoming = next(unsent, None)
        while True:
            begin_at = self._next_beginning(upcoming)
            send_at = min(begin_at, self._later_turns[0][0]) if self._later_turns else begin_at
            is_due = send_at < deadline and requests > 0
            arrival = send_at + self.frontend.seconds if is_due else math.inf
            index, now = self._earliest_replica()
            if is_due and arrival <= now:
                requests -= 1
                if upcoming is not None and send_at == begin_at:
                    stream = heapq.heappop(self._free_streams)[1] if self.limited else 0
                    self._send(Sequence.of(upcoming), send_at, stream)
                    upcoming = next(unsent, None)
                else:
                    _, _, sequence, stream = heapq.heappop(self._later_turns)
                    self._send(sequence, send_at, stream)
                if give_up is not None and self._hopeless(give_up):
                    self.abandoned, deadline = True, send_at
            elif now < deadline:
                until = min(arrival, deadline) if self._may_leap else now
                for sequence in self.replicas[index].step(until):
                    self._receive(sequence, index, deadline)
            else:
                break
        self._cut_off(deadline)
        self.requests.sort(key=lambda request: request.start)
        return self.requests

    def _next_beginning(self, upcoming: Session | None) -> float:
        if upcoming is None or (self.limited and not self._free_streams):
            return math.inf
        return max(upcoming.start, self._free_streams[0][0]) if self.limited else upcoming.start

    def _earliest_replica(self) -> tuple[int, float]:
        """Return the index and the time of the busy replica whose clock is furthest behind."""
        earliest, now = 0, math.inf
        for index, replica in enumerate(self.replicas):
            if replica.now < now and (replica.running or replica.waiting):
                earliest, now = index, replica.now
        return earliest, now

    def _send(self, sequence: Sequence, time: float, index: int) -> None:
        """Send a turn to its stream's replica `index`, or with no streams to the least loaded."""
        sequence.sent = time
        if not self.limited and len(self.replicas) > 1:
            loads = [replica.load for replica in self.replicas]
            index = loads.index(min(loads))
            # Its reply may lead to a turn for another replica, which must not have leapt past it.
            self._may_leap &= len(sequence.session.turns) == 1
        if sequence.prompt_tokens + sequence.output_tokens <= self.frontend.max_model_len:
            self._in_flight[sequence] = None
            self.replicas[index].add(sequence, time + self.frontend.seconds)
            return
        error = f"This model's maximum context length is {self.frontend.max_model_len} tokens"
        self._record(sequence, "error", time + self.frontend.seconds, error)
        self._free_stream(time + self.frontend.seconds, index)

    def _hopeless(self, give_up: Backlog) -> bool:
        running = sum(len(replica.running) for replica in self.replicas)
        return give_up.exceeded(running, len(self._in_flight) - running)

    def _receive(self, sequence: Sequence, index: int, deadline: float) -> None:
        last, session, turn = sequence.last_token, sequence.session, sequence.turn + 1
        assert last is not None
        if last > deadline:
            return
        del self._in_flight[sequence]
        self._record(sequence, "ok", last)
        if turn == len(session.turns):
            self._free_stream(last, index)
            return
        entry = last + session.turns[turn].pause, next(self._order), Sequence.of(session, turn)
        heapq.heappush(self._later_turns, (*entry, index))

    def _free_stream(self, time: float, index: int) -> None:
        if self.limited:
            heapq.heappush(self._free_streams, (time, index))

    def _cut_off(self, deadline: float) -> None:
        for replica in self.replicas:
            replica.decoding.clear()
        for sequence in self._in_flight:
            self._record(sequence, "cut_off", deadline)

    def _record(
        self, sequence: Sequence, status: RequestStatus, end: float, error: str | None = None
    ) -> None:
        first, sent = sequence.first_token, sequence.sent
        if first is None or first > end:
            ttft, decode, generated = None, None, 0
        else:
            ttft, decode, generated = first - sent, end - first, sequence.generated
        times, tokens = (sent, end - sent, ttft, decode), (sequence.prompt_tokens, generated)
        place = sequence.session.group, sequence.turn
        self.requests.append(Request(status, *times, *tokens, 0.0, error, *place))


def run_load(
    replicas: list[Scheduler], frontend: Frontend, load: Load, give_up: Backlog | None = None
) -> tuple[Client, float]:
    """Send a load after its warm-up. Return the load's client, and the seconds of the warm-up."""
    Client(replicas, frontend, _WARMUP_STREAMS * len(replicas)).run(load.warmup)
    warmup_seconds = max(replica.now for replica in replicas)
    for replica in replicas:
        replica.now, replica.stats = 0.0, SchedulerStats()
    sessions = (each._replace(start=0.0) for each in load.sessions) if load.streams else None
    client = Client(replicas, frontend, load.streams)
    client.run(sessions or load.sessions, give_up=give_up, requests=load.requests)
    return client, warmup_seconds
