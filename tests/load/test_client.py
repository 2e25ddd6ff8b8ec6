import os
from types import SimpleNamespace

import pytest

from optiserve.load import client
from optiserve.records.request import LoadLevel, Request
from optiserve.report.notices import describe


@pytest.mark.parametrize(("share", "warned"), [(0.98, True), (0.5, False)])
def test_a_client_that_fills_a_core_brings_a_warning(monkeypatch, share, warned):
    # A shared machine cannot promise a process a whole core, so both clocks are played.
    now = SimpleNamespace(seconds=100.0)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    times = lambda _: SimpleNamespace(user=share * now.seconds, system=0.0)  # noqa: E731
    monkeypatch.setattr(client.psutil.Process, "cpu_times", times)
    bottleneck = client.Bottleneck(lambda: [os.getpid()], "Add cores.")
    for _ in range(4):
        bottleneck.sample()
        now.seconds += 1
    assert ["whole core" in describe(warning) for warning in bottleneck.warnings([])] == [
        True
    ] * warned


@pytest.mark.parametrize(("late", "warned"), [(5, False), (6, True)])
def test_a_few_late_requests_are_let_pass(late, warned):
    delays = [0.5] * late + [0.002] * (100 - late)
    requests = [Request("ok", 0.0, 1.0, 0.1, 0.9, 8, 8, delay) for delay in delays]
    warnings = client.Bottleneck(list, "Add cores.").warnings([LoadLevel(requests, (0, 1))])
    assert bool(warnings) == warned


@pytest.mark.parametrize(
    ("given", "direct"),
    [({}, "127.0.0.1"), ({"NO_PROXY": "a.test"}, "a.test,127.0.0.1"), ({"no_proxy": "*"}, "*")],
)
def test_the_server_joins_the_hosts_that_need_no_proxy(given, direct):
    assert client.bypass_proxy(given, "127.0.0.1") == {"no_proxy": direct, "NO_PROXY": direct}
