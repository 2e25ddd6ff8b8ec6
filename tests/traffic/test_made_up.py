"""Made-up traffic has the lengths, arrivals and sharing that its workload states."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from optiserve.records.errors import InputError
from optiserve.traffic import arrivals
from optiserve.traffic.sharing import SeenTexts, hits
from tests.traffic.drawing import drawn, traffic_of, turns_of

FIXED = {"prompt_tokens": 100, "output_tokens": 20}


def prompts(load):
    return np.array([turn.prompt_tokens for turn in turns_of(load.sessions)])


def test_a_median_and_a_p95_are_met_even_by_a_short_load():
    for seed in range(5):
        lengths = {"median": 900, "p95": 6000}
        found = prompts(drawn(seed, prompt_tokens=lengths, output_tokens=5, requests=256))
        assert np.median(found) == pytest.approx(900, rel=0.02)
        assert np.percentile(found, 95) == pytest.approx(6000, rel=0.06)


def test_a_mean_and_a_deviation_are_met_however_wide():
    found = prompts(
        drawn(prompt_tokens={"mean": 500, "stdev": 800}, output_tokens=5, requests=5120)
    )
    assert (found.mean(), found.std()) == pytest.approx((500, 800), rel=0.03)
    assert found.min() >= 1


def test_a_draw_beyond_a_bound_is_moved_to_it():
    lengths = {"median": 100, "p95": 400, "min": 80, "max": 400}
    found = prompts(drawn(prompt_tokens=lengths, output_tokens=5, requests=1024))
    assert (found.min(), found.max(), np.median(found)) == (80, 400, 100)
    assert (found == 400).mean() == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize(("burstiness", "deviation"), [(None, 1), (0.25, 2), (4, 0.5)])
def test_arrivals_have_the_exact_rate_and_the_stated_bursts(burstiness, deviation):
    load = drawn(**FIXED, burstiness=burstiness, requests=8000)
    gaps = np.diff([0, *(session.start for session in load.sessions)])
    assert gaps.sum() == pytest.approx(800)
    assert gaps.std() / gaps.mean() == pytest.approx(deviation, rel=0.06)


def test_a_seed_fixes_the_load_and_a_rate_changes_only_its_clock():
    keys = {"prompt_tokens": {"median": 90, "p95": 300}, "output_tokens": 5, "requests": 50}
    slow, fast = drawn(1, **keys), drawn(1, **keys, load={"rate": 20})
    assert slow == drawn(1, **keys)
    assert turns_of(slow.sessions) == turns_of(fast.sessions) != turns_of(drawn(2, **keys).sessions)
    assert [s.start for s in slow.sessions] == pytest.approx([2 * s.start for s in fast.sessions])


def test_each_request_takes_one_of_the_prefixes():
    turns = turns_of(
        drawn(**FIXED, shared_prefix_tokens=60, prefix_groups=4, requests=400).sessions
    )
    assert Counter(hits(turns)) == {0: 4, 60: 396}
    assert min(Counter(turn.spans for turn in turns).values()) > 70


def test_each_turn_carries_the_conversation_with_its_replies_after_a_pause():
    load = drawn(**FIXED, shared_prefix_tokens=30, turns=3, think_time="2s", requests=300)
    whole = [session.turns for session in load.sessions if len(session.turns) == 3]
    first, other = whole[:2]
    assert [(turn.prompt_tokens, turn.pause) for turn in first] == [(100, 0), (190, 2), (280, 2)]
    assert list(hits([*first, *other])) == [0, 120, 210, 30, 120, 210]


def test_a_paced_load_joins_sessions_under_way_and_warms_what_they_have_said():
    load = drawn(cache_tokens=10**6, **FIXED, turns=4, think_time="10s", requests=600)
    joined = [session for session in load.sessions if len(session.turns) < 4]
    warm = SeenTexts()
    for turn in turns_of(load.warmup):
        warm.add(turn)

    # 2.5 sessions begin a second, and each lasts about 31 s.
    assert len(joined) == pytest.approx(78, rel=0.3)
    assert all(0 <= session.start < 11 for session in joined)
    assert all(turn.output_tokens == 1 for turn in turns_of(load.warmup))
    for session in joined:
        turn = session.turns[0]
        # A reply's last token is never cached.
        assert warm.shared(turn.spans) == turn.prompt_tokens - 100 - 1


def test_the_warm_up_is_no_larger_than_the_cache_and_absent_where_nothing_can_hit():
    keys = {**FIXED, "turns": 4, "think_time": "10s", "requests": 600}
    warmup = turns_of(drawn(cache_tokens=5000, **keys).warmup)
    assert 5000 <= sum(turn.prompt_tokens for turn in warmup) < 5500
    assert not drawn(cache_tokens=0, **keys).warmup
    assert not drawn(cache_tokens=10**6, **FIXED).warmup


def test_a_rate_counts_turns_and_leaves_the_pauses_alone():
    for rate in (2, 20):
        load = drawn(**FIXED, turns=5, think_time="3s", requests=1000, load={"rate": rate})
        due = [s.start + 3.4 * index for s in load.sessions for index in range(len(s.turns))]
        assert sum(time <= 1000 / rate for time in due) == pytest.approx(1000, rel=0.02)
        assert {turn.pause for s in load.sessions for turn in s.turns[1:]} == {3}
        assert all(a.start <= b.start for a, b in pairwise(load.sessions))


def test_every_stream_gets_a_session_however_long_those_are():
    load = drawn(**FIXED, turns=30, requests=64, load={"concurrency": 32})
    assert (load.requests, load.streams) == (64, 32)
    assert len(load.sessions) >= 32


def test_what_passes_the_context_is_left_out_and_said():
    keys = {"prompt_tokens": {"median": 500, "p95": 2000}, "output_tokens": 48}
    assert prompts(drawn(context=2048, **keys, requests=1000)).max() <= 2000
    assert traffic_of(2048, **keys).profile.notes == [
        "About 5% of the requests would pass the context of 2,048 tokens, and are left out."
    ]
    with pytest.raises(InputError, match="longer than the context of 64 tokens"):
        drawn(context=64, **keys)


def test_a_session_ends_where_it_would_pass_the_context():
    load = drawn(context=500, **FIXED, turns=10, requests=100, load={"concurrency": 2})
    assert {len(session.turns) for session in load.sessions} == {4}


def test_conversations_older_than_the_past_that_is_made_up_still_take_part(monkeypatch):
    monkeypatch.setattr(arrivals, "_MOST_PAST_TURNS", 500)
    talk = {**FIXED, "turns": 10, "think_time": 120, "requests": 400}
    load = drawn(cache_tokens=5000, **talk)
    # A pause outlasts the load, so each session sends one turn of it.
    sent = load.sessions[: load.requests]
    assert sent[-1].start == pytest.approx(40, rel=0.05)
    mean = np.mean([each.turns[0].prompt_tokens for each in sent])
    assert mean == pytest.approx(100 + 4.5 * 120, rel=0.1)


def test_a_class_that_does_not_fit_the_context_is_named():
    long = {"name": "long", "share": 1, "prompt_tokens": {"median": 900, "p95": 999}}
    with pytest.raises(InputError, match="requests of class long are longer"):
        _ = traffic_of(100, mix=[FIXED | long]).profile


def test_another_percentile_is_not_taken_for_a_mistyped_p95():
    with pytest.raises(ValueError, match=r"unknown key\. Write a number, \{median"):
        traffic_of(prompt_tokens={"p50": 100, "p95": 900}, output_tokens=5)
