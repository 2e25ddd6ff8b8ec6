"""Sessions on official vLLM, whose tokenizer, chat template and prefix cache are real."""

import pytest

from optiserve.records.traffic import Load, Session
from optiserve.study.loading import parse_config
from tests.emulated import machine
from tests.engines.vllm.rig import rig
from tests.load.driver import conversation, statuses, workload

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

NEW, REPLY, SESSIONS = 1000, 100, 4


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    environment = machine.environment(tmp_path_factory.mktemp("emulated"), "h100_instant")
    config = parse_config({"server": {"model": machine.MODEL}, **workload()})
    with rig(config, environment=environment) as made:
        yield made, made.launch().block_size


def measure(made, route):
    sessions = [Session(n / 10, conversation(10 * n, 0.1, NEW, REPLY)) for n in range(SESSIONS)]
    first = sessions[0].turns[0]._replace(output_tokens=1, reply=None)
    load = Load(tuple(sessions), 3 * SESSIONS, 1, rate=10.0, warmup=(Session(0, (first,)),))
    run = made.run.with_value("request_format", route).with_value("drawn", load)
    found = made.engine.measure(run, 1)
    (level,) = found.levels
    assert statuses(level) == {"ok": load.requests}, level.requests
    assert {request.output_tokens for request in level.requests} == {REPLY}
    assert found.counters.prefix_queries == sum(each.prompt_tokens for each in level.requests)
    return sorted(request.prompt_tokens for request in level.requests), found.counters.prefix_hits


ASKED = sorted([NEW, 2 * NEW + REPLY, 3 * NEW + 2 * REPLY] * SESSIONS)


def test_token_ids_give_the_very_lengths_and_hits(served):
    made, block = served
    lengths, hits = measure(made, "/v1/completions")
    cached = [NEW] + [NEW + REPLY - 1, 2 * (NEW + REPLY) - 1] * SESSIONS
    assert lengths == ASKED
    assert hits == sum(tokens // block * block for tokens in cached)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses"])
def test_messages_come_close_though_a_reply_is_read_back_as_other_tokens(served, route):
    lengths, hits = measure(served[0], route)
    assert lengths[:SESSIONS] == [NEW] * SESSIONS
    assert sum(lengths) == pytest.approx(sum(ASKED), rel=0.01)
    assert hits >= 0.9 * (NEW + (3 * NEW + REPLY) * SESSIONS)
