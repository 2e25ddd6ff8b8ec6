"""The scheduler's invariants, under any traffic and any limits."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.simulation.client import Client, Frontend
from optiserve.simulation.scheduler import Limits, Scheduler
from optiserve.simulation.sequence import Sequence

LONGEST = 100
PREFIXES = (0, 9, 32)


def cost(decodes, context, chunks=0, prefill=0, seen=0):
    return 0.01 + 0.001 * (decodes + prefill) + 1e-5 * (context + seen)


class Audited(Scheduler):
    """Recounts the blocks from the sequences themselves, whenever time passes."""

    def __init__(self, limits):
        super().__init__(limits, self.checked_cost)

    def checked_cost(self, decodes, context, chunks=0, prefill=0, seen=0):
        assert 0 < decodes + prefill <= max(self.limits.token_budget, 0)
        assert decodes + chunks <= len(self.running) <= self.limits.max_num_seqs
        return cost(decodes, context, chunks, prefill, seen)

    def step(self, until):
        ended = super().step(until)
        size, own, shared = self.limits.block_size, 0, {}
        for sequence in self.running:
            common = sequence.prefix_tokens // size if self.limits.prefix_caching else 0
            shared[sequence.prefix] = common
            tokens = sequence.length
            if sequence.since is not None:
                tokens = sequence.computed + self.decoding._step - sequence.since
            own += math.ceil(tokens / size) - common
        assert own + sum(shared.values()) == self.limits.blocks - self.pool.free
        assert self.stats.blocks_peak <= self.limits.blocks
        return ended


class OneByOne(Scheduler):
    def step(self, until):
        return super().step(self.now)


@st.composite
def limits(draw):
    block_size, seqs = draw(st.sampled_from([1, 4, 16])), draw(st.integers(1, 12))
    chunked = draw(st.booleans())
    return Limits(
        max_num_seqs=seqs,
        token_budget=draw(st.integers(seqs if chunked else LONGEST, 128)),
        blocks=math.ceil(draw(st.integers(LONGEST, 300)) / block_size),
        block_size=block_size,
        longest_chunk=draw(st.none() | st.integers(3, 40)),
        chunked_prefill=chunked,
        prefix_caching=draw(st.booleans()),
    )


REQUEST = st.tuples(st.integers(1, 28), st.integers(1, 40), st.integers(0, 2), st.floats(0, 0.1))
TRAFFIC = st.lists(REQUEST, min_size=8, max_size=30)


def sequences_of(traffic):
    due = 0.0
    for prompt, output, prefix, gap in traffic:
        due += gap
        yield Sequence(prompt + PREFIXES[prefix], output, PREFIXES[prefix], prefix, due)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(limits(), TRAFFIC, st.none() | st.integers(1, 20), st.integers(1, 3))
def test_no_request_is_lost_and_blocks_are_never_over_capacity(limits, traffic, streams, replicas):
    schedulers = [Audited(limits) for _ in range(replicas)]

    requests = Client(schedulers, Frontend(0.002, LONGEST), streams).run(sequences_of(traffic))

    asked = sorted((s.prompt_tokens, s.output_tokens) for s in sequences_of(traffic))
    assert sorted((r.prompt_tokens, r.output_tokens) for r in requests) == asked
    assert all(r.status == "ok" and 0 < r.ttft <= r.latency for r in requests)
    assert all(s.pool.free == limits.blocks and not s.load for s in schedulers)
    for request in requests:
        overlapping = sum(r.start <= request.start < r.end - 1e-9 for r in requests)
        assert overlapping <= (streams or len(requests))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(limits(), TRAFFIC)
def test_leaping_over_decode_steps_changes_nothing(limits, traffic):
    def latencies(kind):
        client = Client([kind(limits, cost)], Frontend(0.002, LONGEST), None)
        return [x for r in client.run(sequences_of(traffic)) for x in (r.ttft, r.latency)]

    assert latencies(Scheduler) == pytest.approx(latencies(OneByOne))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(limits(), TRAFFIC, st.floats(0.05, 1.5))
def test_a_deadline_accounts_for_every_request_sent_before_it(limits, traffic, deadline):
    client = Client([Audited(limits)], Frontend(0.002, LONGEST), None)

    requests = client.run(sequences_of(traffic), deadline)

    assert len(requests) == sum(sequence.due < deadline for sequence in sequences_of(traffic))
    assert all(request.end <= deadline + 1e-9 for request in requests)


def test_the_newest_is_preempted_and_recomputes_what_was_overwritten():
    computed = []

    def counting(decodes, context, chunks=0, prefill=0, seen=0):
        computed.append(prefill)
        return 1.0

    def prefilled(prefix_caching):
        computed.clear()
        scheduler = Scheduler(Limits(2, 64, 24, 1, prefix_caching=prefix_caching), counting)
        older, newer = Sequence(8, 8), Sequence(8, 8)
        Client([scheduler], Frontend(0, 24), None).run([older, newer])
        assert scheduler.stats.preemptions == 1
        assert older.last_token == 8 < newer.last_token
        return sum(computed)

    # Both reach 12 cached tokens. The newer is preempted, and the older then takes 3 of its blocks.
    assert prefilled(prefix_caching=False) == 8 + 8 + 13
    assert prefilled(prefix_caching=True) == 8 + 8 + 4
