"""The classes of a mix are sent together, in their shares."""

from collections import Counter

import pytest

from optiserve.records.errors import InputError
from tests.traffic.drawing import drawn, traffic_of

CHAT = {"name": "chat", "share": 3, "prompt_tokens": 100, "output_tokens": 20}
BATCH = {"name": "batch", "share": 1, "prompt_tokens": 4000, "output_tokens": 8}


def counts(sessions):
    return Counter(session.group for session in sessions for _ in session.turns)


@pytest.mark.parametrize("load", [{"rate": 10}, {"concurrency": 8}])
def test_the_classes_have_their_shares_throughout(load):
    sessions = drawn(mix=[CHAT, BATCH], requests=800, load=load).sessions
    assert counts(sessions) == {"chat": 600, "batch": 200}
    assert counts(sessions[:400])["batch"] == pytest.approx(100, abs=25)
    assert {s.turns[0].prompt_tokens for s in sessions if s.group == "batch"} == {4000}


def test_a_share_counts_requests_and_not_sessions():
    sessions = drawn(mix=[{**CHAT, "turns": 6}, BATCH], requests=2400, load={"concurrency": 4})
    assert counts(sessions.sessions[:450])["chat"] / counts(sessions.sessions[:450]).total() == (
        pytest.approx(0.75, abs=0.05)
    )


def test_a_tiny_class_is_still_sent():
    load = drawn(mix=[{**CHAT, "share": 1000}, BATCH], requests=20)
    assert counts(load.sessions) == {"chat": 19, "batch": 1}


def test_like_classes_do_not_arrive_in_step():
    load = drawn(mix=[CHAT, {**CHAT, "name": "twin"}], requests=100)
    assert len({session.start for session in load.sessions}) >= 99


def test_the_profile_weighs_the_classes_by_their_shares():
    profile = traffic_of(mix=[CHAT, BATCH]).profile
    assert profile.prompt_tokens.mean == 1075
    assert (profile.prompt_tokens.p50, profile.prompt_tokens.p95) == pytest.approx((100, 4000), 0.2)
    assert profile.classes["batch"].output_tokens.mean == 8


@pytest.fixture
def log(tmp_path):
    """200 requests, two a second."""
    path = tmp_path / "log.csv"
    rows = (f"{index / 2},{50 + index},7\n" for index in range(200))
    path.write_text("timestamp,prompt_tokens,completion_tokens\n" + "".join(rows))
    return str(path)


def test_a_trace_can_be_a_class(log):
    load = drawn(mix=[CHAT, {"name": "logged", "share": 1, "trace": log}], requests=200)
    logged = [session for session in load.sessions if session.group == "logged"]
    assert (len(logged), {session.turns[0].output_tokens for session in logged}) == (50, {7})
    assert logged[-1].start == pytest.approx(20, rel=0.05)


def test_a_scale_multiplies_a_traces_own_rate(log):
    load = drawn(trace=log, load={"scale": 3})
    assert (load.rate, load.requests) == (pytest.approx(6, rel=0.01), 200)
    with pytest.raises(InputError, match="Choose a scale nearer to 1"):
        drawn(trace=log, load={"scale": 1e-9})
