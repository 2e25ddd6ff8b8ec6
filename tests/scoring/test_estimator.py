"""The capacity estimator, on servers whose speed it is not told and on queues it cannot express."""

import heapq
import math
import random
from dataclasses import replace

import pytest

from optiserve.engines.simulated.server import Server
from optiserve.plan.hardware import Hardware
from optiserve.plan.step_time import step_cost
from optiserve.records.failure import FailureKind
from optiserve.records.fit import Fit
from optiserve.records.machine import Slot
from optiserve.records.measurement import Measurement, ServerFacts
from optiserve.records.notices import TrialWarning
from optiserve.records.request import LoadLevel, Request
from optiserve.scoring.estimator import MOST_PROBES, CapacityEstimator, Start
from optiserve.scoring.metrics import met
from optiserve.scoring.reading import Expectation
from optiserve.scoring.steady import steady
from optiserve.study.planner_predictor import PlannerPredictor
from optiserve.study.predictor import model_of, stand_in_planner
from optiserve.study.traffic import study_traffic
from tests.engines.simulated.rig import Launched

CHAT = {"prompt_tokens": 1500, "output_tokens": 48}
SLO = {"ttft": "800ms", "tpot": "25ms"}


class Bench:
    """One study's baseline, and the estimator as a trial drives it."""

    def __init__(self, workload=CHAT, slo=SLO, settings=None, **sections):
        launched = Launched(settings, workload=workload, slo=slo, **sections)
        self.config, self.run = launched.config, launched.run
        self.traffic = study_traffic(self.config)[self.run.name]
        machines = [launched.engine.prepare()]
        predictor = PlannerPredictor(self.config, [Slot("w")], machines, {})
        self.model, _ = predictor.server(self.config.launch(), launched.facts)
        self.cache = launched.facts.kv_cache_tokens
        self.probes, self.seconds = [], 0.0

    def hidden(self, slower=1.3, cliff=1.2):
        """Steps take longer than the datasheet says, and longer still past 700 tokens."""
        smooth = step_cost(self.model.step)

        def cost(decodes, context, chunks=0, prefill=0, seen=0):
            factor = slower * (cliff if decodes + prefill > 700 else 1)
            return factor * smooth(decodes, context, chunks, prefill, seen)

        return lambda load, give_up=None, speed=1.0: Server(self.model, cost).serve(
            load, speed, give_up
        )

    def load(self, rate, requests, seed):
        return self.traffic.draw(self.run.at_rate(rate, requests).workload, seed, self.cache)

    def estimate(self, serve, is_known=True, repeats=1):
        estimator = CapacityEstimator(
            self.config, self.traffic, Start(self.model, is_known), 1, None
        )
        while repeats and not estimator.failure:
            self.probes.append(probe := estimator.next())
            load = self.load(probe.rate, probe.requests, seed=len(self.probes))
            found = serve(load, probe.give_up)
            self.seconds += found.seconds
            found = replace(found, levels=[steady(level) for level in found.levels])
            repeats -= estimator.tell(probe, load, found)[1]
        return estimator

    def attainment(self, serve, rate, requests=6000):
        """In the worst class of a long load, by no code of the estimator's."""
        sent = serve(self.load(rate, requests, seed=99)).levels[0].requests[requests // 10 : -100]
        groups = [[r for r in sent if r.group == group] for group in {r.group for r in sent}]
        return min(sum(met(r, self.config.slo) for r in own) / len(own) for own in groups)


def queue(seats, service, errors=0.0):
    """First come, first served by `seats` servers that each take `service` seconds."""

    def serve(load, give_up=None):
        free, requests, chance = [0.0] * seats, [], random.Random(load.seed)
        for start, (turn,), *_ in load.sessions:
            wait, first = max(heapq.heappop(free) - start, 0.0), service / turn.output_tokens
            heapq.heappush(free, start + wait + service)
            status = "error" if chance.random() < errors else "ok"
            times = start, wait + service, wait + first, service - first
            requests.append(Request(status, *times, *turn[:2]))
        seconds = max(request.end for request in requests)
        return Measurement([LoadLevel(requests, (0, seconds), rate=load.rate)], seconds)

    return serve


def one_seat_capacity(wait):
    """Where 95% of an M/D/1 queue wait under this many service times, by Erlang's formula."""

    def within(load):
        terms = ((load * (k - wait), k) for k in range(int(wait) + 1))
        return (1 - load) * sum(math.exp(-x) * x**k / math.factorial(k) for x, k in terms)

    return max(load / 1000 for load in range(1, 1000) if within(load / 1000) >= 0.95)


@pytest.mark.parametrize(
    ("slower", "is_known", "most_loads"), [(0.75, True, 3), (1.3, True, 3), (1.6, False, 4)]
)
def test_a_few_short_loads_find_the_edge_of_long_ones(slower, is_known, most_loads):
    bench = Bench()
    serve = bench.hidden(slower)

    estimator = bench.estimate(serve, is_known)

    found = estimator.estimate()
    assert bench.attainment(serve, 0.93 * found.rate) > 0.95
    assert bench.attainment(serve, 1.07 * found.rate) < 0.95
    assert len(bench.probes) <= most_loads
    assert found.error < 0.04
    assert not estimator.warnings


def test_it_needs_no_datasheet_for_a_machine_that_is_fifty_times_slower():
    bench = Bench(slo={"ttft": "40s", "tpot": "1250ms"})
    serve = bench.hidden(slower=50)

    rate = bench.estimate(serve, is_known=False).estimate().rate

    assert bench.attainment(serve, 0.9 * rate) > 0.95 > bench.attainment(serve, 1.1 * rate)


@pytest.mark.parametrize(
    "workload",
    [
        CHAT | {"prompt_tokens": 600, "turns": 3, "think_time": "1s"},
        CHAT | {"shared_prefix_tokens": 1024, "prefix_groups": 12, "burstiness": 0.5},
    ],
    ids=["sessions", "bursty-prefixes"],
)
@pytest.mark.slow
def test_it_follows_traffic_that_reuses_the_cache(workload):
    bench = Bench(workload)
    serve = bench.hidden()

    rate = bench.estimate(serve).estimate().rate

    assert bench.attainment(serve, 0.9 * rate) > 0.95 > bench.attainment(serve, 1.1 * rate)


def test_a_plain_queue_has_the_capacity_that_theory_gives():
    workload = {"prompt_tokens": 64, "output_tokens": 11}
    bench = Bench(workload, {"e2e": "600ms"}, {"max-num-seqs": 1})

    found = bench.estimate(queue(1, 0.1), is_known=False).estimate()

    assert found.rate == pytest.approx(10 * one_seat_capacity(5), rel=0.05)


@pytest.mark.slow
def test_a_bottleneck_that_the_simulator_lacks_is_found_by_more_loads_and_a_wide_interval():
    """Eight seats carry 20 requests a second, where the settings promise a thousand seats."""
    bench = Bench({"prompt_tokens": 64, "output_tokens": 11}, {"ttft": "1s"})

    estimator = bench.estimate(queue(8, 0.4), repeats=3)

    found = estimator.estimate()
    assert abs(math.log(found.rate / 18.7)) < min(2 * found.error, 0.35)
    assert [each.kind for each in estimator.warnings] == [TrialWarning.POOR_FIT]
    assert not estimator.is_within(0.02)
    assert len(bench.probes) <= MOST_PROBES + 3


def test_a_machine_whose_speed_wanders_gets_a_wide_interval():
    bench, speeds = Bench(), iter([1.0, 1.25, 0.95, 1.3, 1.0] * 2)
    serve = bench.hidden()

    estimator = bench.estimate(lambda load, give_up: serve(load, give_up, next(speeds)), repeats=3)

    assert estimator.estimate().error > 0.06
    assert [each.kind for each in estimator.warnings] == [TrialWarning.POOR_FIT]


def test_a_constraint_lowers_the_capacity_to_where_it_is_kept():
    limit = {"metric": "end_to_end_latency_ms", "statistic": "p99", "max": "1s"}
    free, bound = Bench(), Bench(optimization={"constraints": [limit]})
    serve = bound.hidden()

    found = bound.estimate(serve).estimate()

    def p99(factor):
        sent = serve(bound.load(factor * found.rate, 6000, seed=99)).levels[0].requests
        return sorted(request.latency for request in sent)[-60]

    assert found.rate < 0.9 * free.estimate(serve).estimate().rate
    assert p99(0.85) < 1 < p99(1.15)


@pytest.mark.parametrize(
    ("slo", "errors", "cause"),
    [
        ({"ttft": "1s", "tpot": "10ms"}, 0, "100% of the requests miss slo.tpot of 10 ms"),
        ({"ttft": "50ms", "tpot": "1s"}, 0, "slo.ttft of 50 ms"),
        ({"e2e": "5s"}, 1.0, "requests failed"),
        ({"e2e": "5s"}, 0.4, "requests failed"),
    ],
)
def test_no_load_meeting_the_slo_is_a_result_that_names_the_limit(slo, errors, cause):
    bench = Bench({"prompt_tokens": 64, "output_tokens": 11}, slo, {"max-num-seqs": 16})

    failure = bench.estimate(queue(16, 1.1, errors), is_known=False).failure

    assert failure.kind is FailureKind.MISSED_SLO
    assert cause in failure.message
    assert len(bench.probes) <= MOST_PROBES


def test_a_named_count_of_requests_is_sent_and_too_few_are_said_to_be():
    bench = Bench(CHAT | {"output_tokens": 400, "requests": 30})

    estimator = bench.estimate(bench.hidden())

    assert {probe.requests for probe in bench.probes} == {30}
    assert TrialWarning.UNFILLED in [each.kind for each in estimator.warnings]


def test_a_load_that_left_no_record_is_followed_by_a_lighter_one():
    bench = Bench()
    serve = bench.hidden()

    def forgetful(load, give_up):
        return serve(load, give_up) if bench.probes[1:] else Measurement([], 5.0, abandoned=True)

    assert bench.estimate(forgetful).estimate().rate > bench.probes[1].rate
    assert bench.probes[1].rate < bench.probes[0].rate / 2


def test_the_steady_window_leaves_out_ramp_up_and_drain_so_goodput_is_the_rate():
    (level,) = queue(500, 5.0)(Bench().load(40, 1200, seed=1)).levels

    def goodput(window):
        return sum(window[0] <= r.end <= window[1] for r in level.requests) / (
            window[1] - window[0]
        )

    assert goodput(level.window) < 35
    assert goodput(steady(level).window) == pytest.approx(40, rel=0.07)


def test_after_a_poor_fit_another_trial_starts_at_the_capacity_that_was_borne_out():
    bench = Bench()

    def first_rate(misfit):
        fit = Fit(bench.model, {}, misfit=misfit)
        start = Start(bench.model, True, fit, Expectation(rate=2.0, latency=1.0, pace=0.02))
        return CapacityEstimator(bench.config, bench.traffic, start, 1, None).next().rate

    assert first_rate(0.2) == 2.0 < first_rate(0.005) / 2


def test_on_a_cpu_the_fit_starts_from_a_step_that_grows_with_its_tokens():
    launch, facts = Bench().config.launch(), ServerFacts(0.0)
    eager = replace(launch, settings={**launch.settings, "enforce-eager": True})

    def growth(hardware):
        cost = step_cost(model_of(stand_in_planner(hardware), eager, facts).step)
        return cost(0, 0, 1, 64, 64) / cost(0, 0, 1, 16, 16)

    assert growth(Hardware(None, known=False)) < 1.2 < 2 < growth(Hardware(None))
