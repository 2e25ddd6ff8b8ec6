"""The load search, on queues whose capacity is known from theory and on the simulated engine."""

import heapq
import math
import random
from dataclasses import replace
from statistics import median

import pytest

from optiserve.config.slo import Slo
from optiserve.config.workload import Workload
from optiserve.records.measurement import Measurement
from optiserve.records.request import LoadLevel, Request
from optiserve.report.notices import describe
from optiserve.scoring.capacity import MOST_PROBES, LoadSearch, Probe
from optiserve.scoring.metrics import summarize
from optiserve.scoring.probe import steady
from tests.engines.simulated.rig import Launched, workload

WORKLOAD = Workload(prompt_tokens=64, output_tokens=11)


class Queue:
    """First come, first served by `seats` servers that each take `service` seconds."""

    def __init__(self, seats, service, seed=0, keeps_records=True, errors=0.0):
        self.seats, self.service, self.errors = seats, service, errors
        self.keeps_records = keeps_records
        self.random = random.Random(seed)
        self.probes, self.seconds = [], 0.0

    def measure(self, probe):
        length = probe.requests / probe.rate
        starts = sorted(self.random.uniform(0, length) for _ in range(probe.requests))
        free, requests = [0.0] * self.seats, []
        for start in starts:
            wait = max(heapq.heappop(free) - start, 0.0)
            heapq.heappush(free, start + wait + self.service)
            first, status = (
                self.service / 11,
                "error" if self.random.random() < self.errors else "ok",
            )
            times = start, wait + self.service, wait + first, self.service - first
            requests.append(Request(status, *times, 64, 11))
            waiting = int(wait * self.seats / self.service)
            if probe.give_up and probe.give_up.exceeded(sum(t > start for t in free), waiting):
                return self.abandon(requests, start)
        return self.keep(requests, max(request.end for request in requests))

    def abandon(self, requests, now):
        cut = [
            r if r.end <= now else Request("cut_off", r.start, now - r.start, None, None, 64, 0)
            for r in requests
        ]
        measurement = replace(self.keep(cut, now), abandoned=True)
        return measurement if self.keeps_records else replace(measurement, levels=[])

    def keep(self, requests, seconds):
        self.seconds += seconds
        return Measurement([LoadLevel(requests, (0, seconds))], seconds)

    def search(self, slo, start=None, requests=None, seconds=None):
        search = LoadSearch(WORKLOAD.model_copy(update={"requests": requests}), slo, start, seconds)
        while (probe := search.next()) is not None:
            self.probes.append(probe)
            search.tell(probe, self.measure(probe))
        return search


def one_seat_capacity(wait):
    """Where 95% of an M/D/1 queue wait under this many service times, by Erlang's formula."""

    def within(load):
        terms = ((load * (k - wait), k) for k in range(int(wait) + 1))
        return (1 - load) * sum(math.exp(-x) * x**k / math.factorial(k) for x, k in terms)

    return max(load / 1000 for load in range(1, 1000) if within(load / 1000) >= 0.95)


@pytest.mark.parametrize("keeps_records", [True, False])
@pytest.mark.parametrize("start", [None, 0.001, 8, 70, 5000])
def test_it_finds_a_known_capacity_from_any_start(start, keeps_records):
    truth = 100 * one_seat_capacity(5)
    queues = [Queue(1, 0.01, seed, keeps_records) for seed in range(3)]

    rates = [queue.search(Slo(e2e="60ms"), start).result().rate for queue in queues]

    assert median(rates) == pytest.approx(truth, rel=0.06)
    assert max(queue.seconds for queue in queues) < 300


@pytest.mark.parametrize("start", [None, 2, 60])
def test_requests_far_quicker_than_the_rest_do_not_stall_the_search(start):
    class Mixed(Queue):
        def keep(self, requests, seconds):
            requests[::10] = [replace(r, ttft=1e-5, decode=0.0) for r in requests[::10]]
            return super().keep(requests, seconds)

    found = Mixed(8, 0.4).search(Slo(ttft="1s", tpot="100ms"), start).result()

    assert 17 < found.rate < 20


def test_short_loads_find_a_slow_servers_capacity_in_a_fraction_of_the_time_and_say_how_roughly():
    slo = Slo(e2e="3s")
    full, hurried = ([Queue(1, 0.5, seed) for seed in range(9)] for _ in "12")
    patient = [queue.search(slo) for queue in full]
    searches = [queue.search(slo, seconds=15) for queue in hurried]

    assert sum(q.seconds for q in hurried) < 0.35 * sum(q.seconds for q in full)
    rate = median(search.result().rate for search in searches)
    assert rate == pytest.approx(2 * one_seat_capacity(5), rel=0.15)
    assert all(
        "requests a load, which place" in describe(search.warnings[0]) for search in searches
    )
    assert not any(search.warnings for search in patient)


def test_short_loads_still_reach_a_steady_state_and_leave_a_given_count_alone():
    slo = Slo(e2e="6s")
    found = Queue(64, 4.0).search(slo, start=10, seconds=1).result()
    assert found.requests / found.rate >= 12 * 4.0

    given = Queue(1, 0.5)
    given.search(slo, requests=300, seconds=1)
    assert {probe.requests for probe in given.probes} == {300}


def test_a_queue_that_grows_does_not_hold_though_every_request_meets_the_slo():
    queue, slo = Queue(8, 0.4), Slo(tpot="1s")
    overload = Probe(26, 1000)

    assert not LoadSearch(WORKLOAD, slo).tell(overload, queue.measure(overload))
    assert queue.search(slo, start=40).result().rate == pytest.approx(20, rel=0.06)


def test_too_few_requests_for_a_steady_state_are_not_taken_for_a_huge_capacity():
    search = Queue(1000, 2.0).search(Slo(e2e="10s"), requests=60)

    assert 3 < search.result().rate < 60 / (2 * 2.0)
    assert "workload.requests (60) is too few" in describe(search.warnings[0])


@pytest.mark.parametrize(("attainment", "fewest"), [(0.9, 100), (0.95, 200), (0.99, 1000)])
def test_a_probe_sends_enough_requests_to_judge_its_attainment(attainment, fewest):
    queue = Queue(2, 4.0)

    search = queue.search(Slo(e2e="20s", attainment=attainment))

    assert min(probe.requests for probe in [*queue.probes, search.result()]) == fewest


def test_a_probe_outlasts_many_latencies():
    found = Queue(300, 20.0).search(Slo(ttft="3s")).result()

    assert found.rate == pytest.approx(14, rel=0.08)
    assert found.requests / found.rate >= 10 * 20


def test_a_slow_server_gets_few_short_probes():
    queues = [Queue(4, 3.0, seed) for seed in range(9)]

    rates = [queue.search(Slo(ttft="3s"), requests=36).result().rate for queue in queues]

    assert {probe.requests for queue in queues for probe in queue.probes} == {36}
    assert median(len(queue.probes) for queue in queues) <= 4
    assert 0.75 < median(rates) < 4 / 3


@pytest.mark.parametrize(
    ("slo", "errors", "cause"),
    [
        (Slo(ttft="1s", tpot="10ms"), 0, "slo.tpot of 10 ms (p95 was 100 ms)"),
        (Slo(ttft="50ms", tpot="1s"), 0, "slo.ttft of 50 ms"),
        (Slo(e2e="5s"), 1.0, "requests failed"),
        (Slo(e2e="5s"), 0.3, "requests failed"),
    ],
)
@pytest.mark.parametrize("start", [None, 10])
def test_no_load_meeting_the_slo_is_a_result_that_names_the_limit(slo, errors, cause, start):
    queue = Queue(16, 1.1, errors=errors)

    search = queue.search(slo, start)

    assert search.result() is None
    assert cause in search.missed
    assert len(queue.probes) < MOST_PROBES
    assert queue.seconds < 600


def test_an_error_now_and_then_is_only_a_miss():
    found = Queue(8, 0.4, errors=0.01).search(Slo(ttft="1s"), start=15).result()

    assert 16 < found.rate < 20


def test_backing_off_lowers_the_rate_and_then_gives_up():
    search = Queue(8, 0.4).search(Slo(ttft="1s"), start=15)

    rates = [search.result().rate] + [search.back_off().rate for _ in range(3)]

    assert rates == sorted(set(rates), reverse=True)
    assert rates[1] > 0.95 * rates[0]
    assert search.back_off() is None
    assert "scored repeats" in search.missed


def test_the_steady_window_leaves_out_ramp_up_and_drain_so_goodput_is_the_rate():
    (level,) = Queue(500, 5.0).measure(Probe(40, 1200)).levels

    assert summarize([level], None).goodput < 35
    assert summarize([steady(level)], None).goodput == pytest.approx(40, rel=0.05)


def test_on_the_simulated_engine_the_load_found_is_the_edge():
    load = workload(1024, 128) | {"load": "capacity", "requests": None}
    launched = Launched(workload=load, slo={"ttft": "500ms", "tpot": "25ms"})
    run, slo = launched.run, launched.config.slo
    search, seeds = LoadSearch(run.workload, slo), iter(range(100))

    def measure(rate, requests, give_up=None):
        return launched.engine.measure(run.at_rate(rate, requests), next(seeds), give_up)

    while (probe := search.next()) is not None:
        search.tell(probe, measure(probe.rate, probe.requests, probe.give_up))

    def attainment(factor):
        return summarize(measure(factor * search.result().rate, 5000).levels, slo).attainment

    assert attainment(0.95) >= 0.95 > attainment(1.1)
