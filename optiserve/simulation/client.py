"""The load generator's side: sends sequences to the schedulers and keeps request records."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from optiserve.records.measurement import Backlog
from optiserve.records.request import Request
from optiserve.simulation.scheduler import Scheduler
from optiserve.simulation.sequence import Sequence


@dataclass(frozen=True)
class Frontend:
    """The API server that stands before the schedulers."""

    seconds: float
    """How long a request takes to pass through it."""
    max_model_len: int


class Client:
    """A client that sends each sequence once it is due and one of `streams`, if given, is free."""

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

    def run(
        self,
        sequences: Iterable[Sequence],
        deadline: float = math.inf,
        give_up: Backlog | None = None,
    ) -> list[Request]:
        """Serve sequences in order of `due`. Whatever is in flight at the deadline is cut off."""
        unsent = iter(sequences)
        upcoming = next(unsent, None)
        while True:
            send_at = self._next_send(upcoming)
            arrival = send_at + self.frontend.seconds if send_at < deadline else math.inf
            index, now = self._earliest_replica()
            if upcoming is not None and arrival <= now and arrival < math.inf:
                self._send(upcoming, send_at)
                upcoming = next(unsent, None)
                if give_up is not None and self._hopeless(give_up):
                    self.abandoned, deadline = True, send_at
            elif now < deadline:
                for sequence in self.replicas[index].step(min(arrival, deadline)):
                    self._receive(sequence, index, deadline)
            else:
                break
        self._cut_off(deadline)
        self.requests.sort(key=lambda request: request.start)
        return self.requests

    def _next_send(self, upcoming: Sequence | None) -> float:
        if upcoming is None or (self.limited and not self._free_streams):
            return math.inf
        return max(upcoming.due, self._free_streams[0][0]) if self.limited else upcoming.due

    def _earliest_replica(self) -> tuple[int, float]:
        """Return the index and the time of the busy replica whose clock is furthest behind."""
        earliest, now = 0, math.inf
        for index, replica in enumerate(self.replicas):
            if replica.now < now and (replica.running or replica.waiting):
                earliest, now = index, replica.now
        return earliest, now

    def _send(self, sequence: Sequence, time: float) -> None:
        sequence.sent = time
        if self.limited:
            index = heapq.heappop(self._free_streams)[1]
        else:
            loads = [replica.load for replica in self.replicas]
            index = loads.index(min(loads))
        if sequence.prompt_tokens + sequence.output_tokens <= self.frontend.max_model_len:
            self._in_flight[sequence] = None
            self.replicas[index].add(sequence, time + self.frontend.seconds)
            return
        error = f"This model's maximum context length is {self.frontend.max_model_len} tokens"
        seconds, prompt = self.frontend.seconds, sequence.prompt_tokens
        self.requests.append(Request("error", time, seconds, None, None, prompt, 0, error=error))
        self._free_stream(time + seconds, index)

    def _hopeless(self, give_up: Backlog) -> bool:
        running = sum(len(replica.running) for replica in self.replicas)
        return give_up.exceeded(running, len(self._in_flight) - running)

    def _receive(self, sequence: Sequence, index: int, deadline: float) -> None:
        first, last, sent = sequence.first_token, sequence.last_token, sequence.sent
        assert first is not None and last is not None
        if last > deadline:
            return
        del self._in_flight[sequence]
        tokens = sequence.prompt_tokens, sequence.generated
        self.requests.append(Request("ok", sent, last - sent, first - sent, last - first, *tokens))
        self._free_stream(last, index)

    def _free_stream(self, time: float, index: int) -> None:
        if self.limited:
            heapq.heappush(self._free_streams, (time, index))

    def _cut_off(self, deadline: float) -> None:
        for replica in self.replicas:
            replica.decoding.clear()
        for sequence in self._in_flight:
            first, sent = sequence.first_token, sequence.sent
            if first is None or first > deadline:
                ttft, decode, tokens = None, None, 0
            else:
                ttft, decode, tokens = first - sent, deadline - first, sequence.generated
            prompt = sequence.prompt_tokens
            self.requests.append(
                Request("cut_off", sent, deadline - sent, ttft, decode, prompt, tokens)
            )
