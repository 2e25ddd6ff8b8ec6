"""The loads that are drawn from a trace: what they share, where they begin and how they scale."""

import itertools
import operator
import random

import numpy as np
import pytest

from optiserve.traffic import sharing
from optiserve.traffic.source import Ask
from optiserve.traffic.traces import blocks, replay
from tests.traffic.drawing import drawn
from tests.traffic.traces.reading import lines, one_lap, source_of, table, turns_of


def with_blocks(prompts, size):
    return lines(
        {"timestamp": 900 * row, "input_length": size * len(ids), "output_length": 9}
        | {"hash_ids": ids}
        for row, ids in enumerate(prompts)
    )


def tokens_of(turn):
    """Name each token of a prompt by its text."""
    tokens = []
    for text, end in turn.spans:
        tokens += [text] * (end - len(tokens))
    return tokens


def in_common(one, other):
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def coming(sessions):
    return [each for each in sessions if each.start >= 0]


@pytest.mark.parametrize("size", [4, 16, 24])
def test_prompts_share_exactly_the_recorded_blocks(tmp_path, size):
    generator = random.Random(size)
    prompts = [generator.choices(range(3), k=generator.randint(1, 6)) for _ in range(60)]
    source = source_of(tmp_path, with_blocks(prompts, size))

    sent = zip(prompts, map(tokens_of, turns_of(one_lap(source))), strict=True)
    for (ids, tokens), (other_ids, other_tokens) in itertools.combinations(sent, 2):
        shared = in_common(ids, other_ids)
        assert in_common(tokens, other_tokens) == size * shared
    distinct = {tuple(ids[: end + 1]) for ids in prompts for end in range(len(ids))}
    assert source.profile.prefix_reuse == pytest.approx(1 - len(distinct) / sum(map(len, prompts)))


def test_a_second_lap_does_not_hit_the_first(tmp_path):
    source = source_of(tmp_path, with_blocks([[1, 2], [1, 3]], 16))
    assert list(sharing.hits(turns_of(source.sessions(Ask(0, 4, 1.0))))) == [0, 16, 0, 16]


def test_it_says_when_it_stops_reading_block_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("optiserve.traffic.traces.files.CHUNK", 1)
    monkeypatch.setattr(blocks, "MOST_ROWS", 4)
    profile = source_of(tmp_path, with_blocks([[1]] * 10, 16)).profile
    assert (profile.requests, profile.prefix_reuse) == (10, 0.75)
    assert any("its first 4 requests" in note for note in profile.notes)


def test_parents_chain_requests_into_sessions(tmp_path):
    rows = [(0, 1, -1), (1, 2, -1), (30, 3, 1), (40, 4, 99), (70, 5, 3)]
    header = "timestamp,chat_id,parent_chat_id,input_length,output_length"
    source = source_of(tmp_path, table([(*row, row[1], 100) for row in rows], header))
    sessions = [[(turn.prompt_tokens, turn.pause) for turn in s.turns] for s in one_lap(source)]
    assert sessions == [[(1, 0), (3, 28), (5, 38)], [(2, 0)], [(4, 0)]]


def test_a_growing_prompt_carries_its_conversation_on(tmp_path):
    rows = [(0, "a", 100, 20), (5, "b", 100, 20), (9, "a", 150, 20), (20, "b", 50, 20)]
    source = source_of(tmp_path, table(rows, "t,session_id,isl,osl"))
    assert list(sharing.hits(turns_of(one_lap(source)))) == [0, 120, 0, 0]
    assert (source.profile.sessions, source.profile.prefix_reuse) == (2, None)
    assert any("30% of the prompt tokens are reused" in note for note in source.profile.notes)


def test_a_stretch_stands_for_the_whole_and_follows_its_seed(tmp_path):
    generator = np.random.default_rng(1)
    times = np.cumsum(generator.exponential(size=6000))
    # The first and the last third are unlike the whole.
    prompts = (generator.lognormal(6, 0.5, 6000) * np.repeat([0.4, 1, 1.6], 2000)).astype(int)
    source = source_of(tmp_path, table(zip(times, prompts, itertools.repeat(50))))

    loads = [source.sessions(Ask(seed, 300, 10.0)) for seed in range(4)]

    assert source.sessions(Ask(0, 300, 10.0)) == loads[0]
    assert len(set(map(tuple, loads))) == 4
    for load in loads:
        assert (len(load), load[-1].start) == (300, pytest.approx(30))
        mean = np.mean([turn.prompt_tokens for turn in turns_of(load)])
        assert mean == pytest.approx(prompts.mean(), rel=0.1)


@pytest.mark.parametrize("rate", [0.1, 40.0])
def test_scaling_keeps_the_bursts(tmp_path, rate):
    times = np.cumsum(np.random.default_rng(1).gamma(0.3, 3, 1000) + 1e-4)
    source = source_of(tmp_path, table((time, row + 1, 5) for row, time in enumerate(times)))
    load = source.sessions(Ask(3, 200, rate))
    recorded = times[[turn.prompt_tokens - 1 for turn in turns_of(load)]]
    ratios = np.diff([each.start for each in load]) / np.diff(recorded)
    assert ratios == pytest.approx(200 / rate / np.ptp(recorded), rel=0.01)


@pytest.mark.parametrize("rate", [1.0, 20.0])
def test_scaling_keeps_the_pauses_and_brings_the_sessions_under_way(tmp_path, rate):
    rows = [
        (user * 1.37 + turn * 12, user, 2000, 100 + 60 * turn, 50)
        for user in range(400)
        for turn in range(3)
    ]
    source = source_of(tmp_path, table(rows, "t,session_id,latency_ms,isl,osl"))
    load = source.sessions(Ask(0, 90, rate))
    assert {tuple(round(turn.pause, 3) for turn in each.turns) for each in load} == {(0, 10, 10)}
    assert len(turns_of(coming(load))) / load[-1].start == pytest.approx(rate)
    assert load[0].start <= -22


def test_the_past_fills_the_cache_only_if_prefixes_are_reused(tmp_path):
    ask = Ask(0, 50, 5.0, cache_tokens=16 * 100)
    unshared = source_of(tmp_path, with_blocks([[row] for row in range(600)], 16))
    assert unshared.sessions(ask)[0].start >= 0

    # Each prompt begins like the one 40 requests earlier, which only the past can have sent.
    source = source_of(tmp_path, with_blocks([[row % 40, row] for row in range(600)], 16))
    load = source.sessions(ask)
    assert len(coming(load)) == 50
    assert list(sharing.hits(turns_of(load)))[-50:] == [16] * 50
    assert sum(32 - hit for hit in sharing.hits(turns_of(load[:-50]))) >= ask.cache_tokens


def test_sessions_older_than_the_past_that_is_replayed_still_take_part(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_PAST_REQUESTS", 500)
    monkeypatch.setattr(replay, "MOST_TURNS_DRAWN", 10_000)
    rows = [(7.3 * s + 120 * k, 100 + 120 * k, 20, s) for s in range(50) for k in range(10)]
    (tmp_path / "log").write_text(table(rows, "time,prompt_tokens,output_tokens,session_id"))
    load = drawn(cache_tokens=5000, trace=str(tmp_path / "log"), requests=400)
    # A pause outlasts the load, so each session sends one turn of it.
    sent = load.sessions[: load.requests]
    assert sent[-1].start == pytest.approx(40, rel=0.05)
    mean = np.mean([each.turns[0].prompt_tokens for each in sent])
    assert mean == pytest.approx(100 + 4.5 * 120, rel=0.1)
