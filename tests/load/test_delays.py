"""When the client is blamed for a load's latencies or pace, and when it is not."""

import pytest

from optiserve.config.benchmark import BenchmarkRun, Generators
from optiserve.config.slo import Slo, with_classes
from optiserve.load.delays import FirstTokens, client_delay
from optiserve.load.registry import GENERATORS
from optiserve.records.load import LoadResult
from optiserve.records.notices import TrialWarning
from optiserve.records.request import LoadLevel, Request
from tests.load.driver import workload

SLO = Slo(ttft="500ms")
SERVER = FirstTokens(100, 0.01)
BUSY = TrialWarning.CLIENT_SATURATED(remedy="Add cores.")


def run_of(options, engine="guidellm"):
    context = Generators(GENERATORS, engine)
    return BenchmarkRun.model_validate({"name": "test", **options}, context=context)


def own(**profile):
    return run_of({"profile": profile, "data": [{"kind": "synthetic_text"}]})


WORKLOAD, REPLAY = run_of(workload(rate=10)), own(kind="replay")


def result_of(ttft=0.012, delays=(), **fields):
    """A hundred requests in ten seconds, of which the first are late by `delays`."""
    late = [*delays, *[0.001] * (100 - len(delays))]
    requests = [Request("ok", n / 10, 1.5, ttft, 0.4, 8, 8, late[n]) for n in range(100)]
    return LoadResult([LoadLevel(requests, (0, 10))], **fields)


@pytest.mark.parametrize(
    ("run", "seen"),
    [
        (WORKLOAD, {"lag": 0.3}),
        (REPLAY, {"warnings": [BUSY]}),
        (REPLAY, {"delays": [0.2] * 100}),
    ],
    ids=["its own stalls", "a busy process", "requests that left late"],
)
def test_a_second_from_a_server_that_takes_ten_milliseconds_is_the_client_s(run, seen):
    message = client_delay(result_of(1.0, **seen), run, SLO, SERVER)
    assert "TTFT of 1,000 ms where the server's own was 10 ms" in message
    assert "needs more CPU" in message


@pytest.mark.parametrize(
    ("result", "server"),
    [
        (result_of(1.0, lag=0.001), SERVER),
        (result_of(1.0), SERVER),
        (result_of(0.05, lag=0.02, warnings=[BUSY]), SERVER),
        (result_of(5.2, lag=0.1), FirstTokens(100, 5.0)),
        (result_of(1.0, lag=0.03), FirstTokens(400, 0.01)),
        (LoadResult([]), SERVER),
    ],
    ids=[
        "the server's front end is slow",
        "the same under another tool",
        "a busy machine adds little to the limit",
        "it adds little to the server's own",
        "the histogram holds other requests",
        "nothing was sent",
    ],
)
def test_the_client_is_not_blamed_when(result, server):
    assert client_delay(result, WORKLOAD, SLO, server) is None


def test_the_strictest_class_sets_what_matters():
    result = result_of(0.05, lag=0.02)
    assert client_delay(result, WORKLOAD, with_classes(SLO, {"chat": Slo(ttft="100ms")}), SERVER)


def test_without_metrics_the_client_s_own_stalls_decide():
    assert "waiting for 300 ms" in client_delay(result_of(1.0, lag=0.3), WORKLOAD, SLO, None)
    assert client_delay(result_of(1.0, lag=0.03), WORKLOAD, SLO, None) is None


@pytest.mark.parametrize("run", [WORKLOAD, REPLAY])
def test_a_load_that_left_late_is_not_the_one_asked_for(run):
    message = client_delay(result_of(delays=[2.0] * 40), run, SLO, SERVER)
    assert "sent 40 of 100 requests late, by 2,000 ms" in message
    assert client_delay(result_of(delays=[2.0] * 5), run, SLO, SERVER) is None


@pytest.mark.parametrize(
    "run",
    [
        own(kind="constant", rate=10, max_concurrency=15),
        run_of({"args": {"request-rate": 10, "max-concurrency": 15}}, "vllm"),
    ],
)
def test_waiting_under_a_limit_on_concurrency_is_waiting_for_the_server(run):
    result = result_of(delays=[0.0] * 30 + [0.5] * 70)
    assert client_delay(result, run, SLO, SERVER) is None
    assert "70 of 100" in client_delay(result, REPLAY, SLO, SERVER)
