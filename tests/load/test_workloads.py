"""Any `Load` through the real sender processes: what the stand-in got, and what came back."""

import itertools
import json
from collections import Counter

import pytest

from optiserve.load.client import WARMING
from optiserve.records.events import Progress
from optiserve.records.traffic import Load, Message, Session, Span, Turn
from tests.load.driver import conversation, serve, statuses, workload

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
both_routes = pytest.mark.parametrize("route", [COMPLETIONS, CHAT])


def send(driver, standin, sessions, *, route=COMPLETIONS, requests=None, streams=None, **fields):
    turns = requests or sum(len(each.turns) for each in sessions)
    load = Load(tuple(sessions), turns, 5, None if streams else 10.0, streams, **fields)
    with serve(standin, "--max-num-seqs", "64") as url:
        return driver.run(url, {**workload(), "request_format": route}, drawn=load)


def shared(first, second):
    return next(n for n, pair in enumerate(zip(first, second, strict=False)) if len(set(pair)) > 1)


@both_routes
def test_a_session_carries_its_conversation_and_pauses_between_turns(guidellm, standin, route):
    (level,) = send(guidellm, standin, [Session(0, conversation(0, 0.15))], route=route).levels
    got = standin.requests()
    assert [len(each["prompt"]) for each in got] == [40, 88, 136]
    assert [(r.turn, r.prompt_tokens, r.output_tokens) for r in level.requests] == [
        (0, 40, 8),
        (1, 88, 8),
        (2, 136, 8),
    ]
    for before, after in itertools.pairwise(got):
        assert after["prompt"].startswith(before["prompt"] + before["reply"])
    for before, after in itertools.pairwise(level.requests):
        assert after.start - after.dispatch_delay - before.end == pytest.approx(0.15, abs=1e-3)


@both_routes
def test_prompts_share_their_spans_and_nothing_else(guidellm, standin, route):
    system, document = Span(1, 100), Span(2, 250)
    prompts = {
        300: ((system, document), "a"),
        301: ((system, document), "a"),
        302: ((system, Span(2, 180)), "a"),
        303: ((system, Span(3, 250)), "a"),
        304: ((Span(4, 100),), "a"),
        305: ((), "a"),
        306: ((system, document), "b"),
    }
    sessions = [Session(0, (Turn(n, 2, spans),), group) for n, (spans, group) in prompts.items()]
    send(guidellm, standin, sessions, route=route)
    got = {len(each["prompt"]): each["prompt"] for each in standin.requests()}
    assert got.keys() == prompts.keys()
    expected = {301: 250, 302: 180, 303: 100, 304: 0, 305: 0, 306: 0}
    for length, tokens in expected.items():
        # The stand-in has only 52 words, so two texts may begin alike by chance.
        assert 0 <= shared(got[300], got[length]) - tokens <= 1


def test_each_request_comes_back_with_its_class_and_leaves_when_it_is_due(guidellm, standin):
    sessions = [
        Session(n / 100, (Turn(20 + n, 2 + n % 3),), "batch" if n % 4 else "chat")
        for n in range(30)
    ]
    result = send(guidellm, standin, sessions)
    back = sorted(result.levels[0].requests, key=lambda request: request.prompt_tokens)
    assert [(r.status, r.group, r.prompt_tokens, r.output_tokens) for r in back] == [
        ("ok", each.group, *each.turns[0][:2]) for each in sessions
    ]
    due = [request.start - request.dispatch_delay for request in back]
    assert [moment - due[0] for moment in due] == pytest.approx(
        [each.start for each in sessions], abs=1e-4
    )
    (benchmark,) = json.loads(result.files["guidellm.json"])["benchmarks"]
    assert benchmark["scheduler_state"]["num_processes"] == 3


def test_streams_in_several_senders_take_whole_sessions_up_to_the_count(guidellm, standin):
    sessions = [Session(0, conversation(10 * n)) for n in range(20)]
    (level,) = send(guidellm, standin, sessions, requests=25, streams=4).levels
    assert statuses(level) == {"ok": 25}
    assert len({each["prompt"] for each in standin.requests()}) == 25
    in_flight = [
        sum(r.start <= each.start < r.end for r in level.requests) for each in level.requests
    ]
    assert max(in_flight) <= 4
    turns = Counter(request.turn for request in level.requests)
    assert turns[0] >= turns[1] >= turns[2] >= turns[0] - 4


def test_a_failed_turn_ends_its_session(guidellm, standin):
    load = Load((Session(0, conversation(0)),), 3, 5, rate=10.0)
    with serve(standin, STANDIN_FAULTS="fail_requests=2") as url:
        (level,) = guidellm.run(url, workload(), drawn=load).levels
    assert [request.status for request in level.requests] == ["ok", "error"]


def test_the_warm_up_fills_the_cache_and_is_outside_the_window(guidellm, standin):
    prefixes = [(Span(text, 64),) for text in range(3)]
    warmup = tuple(Session(0, (Turn(70, 1, spans),)) for spans in prefixes[:2])
    sessions = [Session(0, (Turn(80 + n, 2, spans),)) for n, spans in enumerate(prefixes)]
    (level,) = send(guidellm, standin, sessions, warmup=warmup).levels
    got = [(len(each["prompt"]), each["cached_tokens"]) for each in standin.events("request")]
    assert got[:2] == [(70, 0)] * 2
    assert sorted(got[2:]) == [(80, 64), (81, 64), (82, 0)]
    assert sorted(request.prompt_tokens for request in level.requests) == [80, 81, 82]
    progress = [event for event in guidellm.events if isinstance(event, Progress)]
    phases = [phase for phase, _ in itertools.groupby(event.phase for event in progress)]
    assert phases == [WARMING, "measuring"]


@pytest.mark.parametrize(("route", "joint"), [(COMPLETIONS, "\n"), (CHAT, "")])
def test_real_text_is_sent_as_written_with_its_recorded_answers(guidellm, standin, route, joint):
    texts = ['Say "%d" \\ é\n', "Recorded.", "And\tthen? \U0001f600"]
    said = tuple(map(Message, ["user", "assistant", "user"], texts))
    turns = (Turn(12, 3, reply=1, messages=said[:1]), Turn(34, 3, messages=said))
    send(guidellm, standin, [Session(0, turns)], route=route)
    assert [each["prompt"] for each in standin.requests()] == [texts[0], joint.join(texts)]
