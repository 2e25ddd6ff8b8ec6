"""Tokens are timed whether or not they carry text, through either load generator."""

import statistics

import pytest

from optiserve.config.slo import Slo
from optiserve.scoring.metrics import summarize
from tests.load.driver import serve, statuses, workload

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
TTFT, TPOT, TOKENS = 0.1, 0.0055, 64
SPEED = {"STANDIN_TTFT": str(TTFT), "STANDIN_TPOT": str(TPOT), "STANDIN_CROWDING": "0"}
# The stand-in's tokens are due at fixed times, and a wrong reading is off by nearly all of them.
HALF_THE_DECODE = TPOT * TOKENS / 2


def measure(driver, standin, style, options):
    with serve(standin, STANDIN_STREAM=style, **SPEED) as url:
        (level,) = driver.run(url, options).levels
    assert statuses(level) == {"ok": 4}
    assert {request.output_tokens for request in level.requests} == {TOKENS}
    assert TTFT <= statistics.median(r.ttft for r in level.requests) < TTFT + HALF_THE_DECODE
    assert statistics.median(r.tpot for r in level.requests) == pytest.approx(TPOT, rel=0.5)
    assert summarize([level], Slo(tpot="2ms")).met == 0
    return level


def on(route):
    return {**workload(requests=4, output_tokens=TOKENS), "request_format": route}


@pytest.mark.parametrize(
    "style",
    [
        pytest.param("text=0:4 early_role", id="special tokens after the end"),
        pytest.param("text=3:9 withhold field=reasoning", id="a parser such as gpt-oss's"),
        pytest.param("text=60:64 withhold field=tool_calls", id="a tool call at the end"),
        pytest.param("text=0:0 withhold", id="no text", marks=pytest.mark.slow),
    ],
)
def test_the_chat_route_times_every_token(either, standin, style):
    level = measure(either, standin, style, on(CHAT))
    own = level.reported.get("inter_token_latency_ms") or level.reported["mean_tpot_ms"]
    assert summarize([level], None).tpot.mean == pytest.approx(own, rel=0.02)


def test_the_plain_route_times_halves_of_characters(either, standin):
    measure(either, standin, "text=58:60", on(PLAIN))


@pytest.mark.slow
def test_a_tools_own_options_are_timed_alike(either, standin):
    if either.config.benchmark.engine == "vllm":
        sizes = {"num-prompts": 4, "random-input-len": 32, "random-output-len": TOKENS}
        options = {"args": {"endpoint": CHAT, **sizes}}
    else:
        options = {
            "request_format": CHAT,
            "profile": {"kind": "concurrent", "streams": 4},
            "constraints": [{"kind": "max_requests", "count": 4}],
            "data": [{"kind": "synthetic_text", "prompt_tokens": 32, "output_tokens": TOKENS}],
        }
    measure(either, standin, "text=0:4 withhold", options)


def test_a_chat_stream_that_breaks_is_an_error_through_the_relay(bench, standin):
    with serve(standin, STANDIN_FAULTS="broken_streams=98") as url:
        (level,) = bench.run(url, {**workload(), "request_format": CHAT}).levels
    assert statuses(level) == {"ok": 2, "error": 6}
