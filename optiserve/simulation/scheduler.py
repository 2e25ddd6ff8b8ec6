"""Continuous batching as vLLM does it: decodes first, then prompts in chunks, within a budget."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from optiserve.records.fit import Limits
from optiserve.simulation.batch import DecodeBatch
from optiserve.simulation.blocks import BlockPool
from optiserve.simulation.sequence import Sequence


class StepCost(Protocol):
    def __call__(
        self, decodes: float, context: float, chunks: int = 0, prefill: float = 0, seen: float = 0
    ) -> float:
        """Return the seconds of one step. They should be linear in `context`.

        `decodes` sequences, whose contexts sum to `context`, gain a token each. `chunks` pieces
        of prompts hold `prefill` tokens, and the contexts of those tokens sum to `seen`.
        """


@dataclass
class SchedulerStats:
    """What the server's metrics would show. Gauges are integrated over time."""

    preemptions: int = 0
    prefix_hits: int = 0
    prefix_queries: int = 0
    busy_seconds: float = 0.0
    running_seconds: float = 0.0
    waiting_seconds: float = 0.0
    running_peak: int = 0
    waiting_peak: int = 0
    blocks_peak: int = 0


class Scheduler:
    """One engine with its own clock. Each sequence that it is given must fit its cache alone."""

    def __init__(self, limits: Limits, cost: StepCost, slowdown: float = 1.0) -> None:
        self.limits = limits
        self.cost = cost
        self.slowdown = slowdown
        self.now = 0.0
        self.stats = SchedulerStats()
        self.pool = BlockPool(limits.blocks, limits.block_size, limits.prefix_caching)
        self.arriving: list[Sequence] = []
        """vLLM schedules a step while the one before it runs, so these miss the next."""
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        """The admitted sequences, oldest first. Each is either prefilling or decoding."""
        self.prefilling: list[Sequence] = []
        self.decoding = DecodeBatch(limits.block_size)

    @property
    def load(self) -> int:
        return len(self.arriving) + len(self.waiting) + len(self.running)

    def add(self, sequence: Sequence, time: float) -> None:
        self.now = max(self.now, time)
        (self.arriving if self.running else self.waiting).append(sequence)

    def step(self, until: float) -> list[Sequence]:
        """Run one step, or many that only decode, and return the sequences that ended.

        No step but the first begins after `until`, when something may be added.
        """
        preempted = False
        while (needed := self.decoding.new_blocks(1)) > self.pool.free:
            self.preempt(next(reversed(self.running)))
            preempted = True
        self.pool.take(needed)
        chunks = self.schedule_prompts(admit=not preempted)
        if chunks:
            ended = self.run_mixed(chunks)
        else:
            ended = self.run_decodes(self.now if preempted or self.arriving else until, needed)
        self.waiting.extend(self.arriving)
        self.arriving.clear()
        return ended

    def schedule_prompts(self, admit: bool) -> list[tuple[Sequence, int]]:
        """Share what the decodes leave of the budget: prompts under way first, then new ones."""
        budget = self.limits.token_budget - self.decoding.size
        # A request that is alone holds nobody up, so vLLM gives it the whole budget.
        longest = self.limits.longest_chunk if len(self.running) + len(self.waiting) > 1 else None
        chunks: list[tuple[Sequence, int]] = []
        while budget > 0:
            if len(chunks) == len(self.prefilling) and not (admit and self.admit(budget)):
                break
            sequence = self.prefilling[len(chunks)]
            left = sequence.length - sequence.computed
            tokens = min(left, budget, longest or left)
            chunks.append((sequence, tokens))
            budget -= tokens
        return chunks

    def admit(self, budget: int) -> bool:
        if not self.waiting or len(self.running) >= self.limits.max_num_seqs:
            return False
        sequence = self.waiting[0]
        if not self.limits.chunked_prefill and self.running and sequence.length > budget:
            return False
        hit = self.pool.admit(sequence)
        if hit is None:
            return False
        if self.limits.prefix_caching and not sequence.computed:
            self.stats.prefix_queries += sequence.length
            self.stats.prefix_hits += hit
        sequence.computed = hit
        self.running[self.waiting.popleft()] = None
        self.prefilling.append(sequence)
        return True

    def preempt(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and queue it again. It recomputes what is overwritten."""
        del self.running[sequence]
        if sequence.since is None:
            self.prefilling.remove(sequence)
            self.pool.release(sequence, sequence.length)
        else:
            self.decoding.remove(sequence)
            self.pool.release(sequence, sequence.computed)
        self.waiting.appendleft(sequence)
        self.stats.preemptions += 1

    def run_mixed(self, chunks: list[tuple[Sequence, int]]) -> list[Sequence]:
        prefill = seen = 0.0
        for sequence, tokens in chunks:
            prefill += tokens
            seen += tokens * (sequence.computed + tokens / 2)
            sequence.computed += tokens
        decoding = self.decoding
        self.spend(self.cost(decoding.size, decoding.context, len(chunks), prefill, seen))
        ended = decoding.advance(1)
        for sequence, _ in chunks:
            if sequence.computed < sequence.length:
                continue
            self.prefilling.remove(sequence)
            sequence.generated += 1
            if sequence.first_token is None:
                sequence.first_token = self.now
            if sequence.generated < sequence.output_tokens:
                decoding.add(sequence)
            else:
                ended.append(sequence)
        return self.finish(ended)

    def run_decodes(self, until: float, taken: int) -> list[Sequence]:
        """Leap to the next thing that changes the batch: an ending, an arrival or a full cache."""
        decoding = self.decoding
        size, context = decoding.size, decoding.context
        steps = decoding.steps_to_next_ending()
        # A step's cost is linear in the context, so the middle step's is the mean.
        seconds = self.cost(size, context + size * (steps - 1) / 2)
        leap = steps
        if (room := (until - self.now) / (seconds * self.slowdown)) < steps:
            leap = max(1, math.ceil(room))
        while (needed := decoding.new_blocks(leap) - taken) > self.pool.free:
            leap //= 2
        if leap != steps:
            seconds = self.cost(size, context + size * (leap - 1) / 2)
        self.pool.take(needed)
        self.spend(leap * seconds)
        return self.finish(decoding.advance(leap))

    def finish(self, ended: list[Sequence]) -> list[Sequence]:
        for sequence in ended:
            sequence.last_token = self.now
            del self.running[sequence]
            self.pool.release(sequence, sequence.computed)
        return ended

    def spend(self, seconds: float) -> None:
        seconds *= self.slowdown
        self.now += seconds
        stats, running, waiting = self.stats, len(self.running), len(self.waiting)
        stats.busy_seconds += seconds
        stats.running_seconds += running * seconds
        stats.waiting_seconds += waiting * seconds
        stats.running_peak = max(stats.running_peak, running)
        stats.waiting_peak = max(stats.waiting_peak, waiting)
        stats.blocks_peak = max(stats.blocks_peak, self.pool.capacity - self.pool.free)
