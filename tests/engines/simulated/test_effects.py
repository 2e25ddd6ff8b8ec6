"""What vLLM's settings are known to do, the simulator does."""

import pytest

from optiserve.gpus.catalogue import find_card
from optiserve.plan.planner import Planner
from optiserve.plan.speed import Lengths, predict
from optiserve.plan.step_time import StepTime
from optiserve.records.machine import Machine
from tests.engines.simulated.rig import Launched, workload


def test_a_smaller_token_budget_steadies_tpot_and_delays_first_tokens():
    load = workload(prompt=4096, requests=300, rate=3.5)
    small = Launched({"max-num-batched-tokens": 512, "max-num-seqs": 64}, workload=load).metrics()
    large = Launched({"max-num-batched-tokens": 8192, "max-num-seqs": 64}, workload=load).metrics()

    assert small.tpot.p99 < 0.7 * large.tpot.p99
    assert small.tpot.p99 / small.tpot.p50 < large.tpot.p99 / large.tpot.p50
    assert small.ttft.p50 > 1.1 * large.ttft.p50


def test_a_lower_limit_on_scheduled_tokens_acts_as_a_smaller_budget():
    load = workload(prompt=4096, requests=100, rate=3.5)
    capped = Launched({"max-num-scheduled-tokens": 512, "max-num-seqs": 64}, workload=load)
    free = Launched({"max-num-seqs": 64}, workload=load)

    assert capped.metrics().tpot.p99 < 0.7 * free.metrics().tpot.p99


def test_an_fp8_cache_doubles_the_tokens_that_fit():
    plain, narrow = Launched().facts, Launched({"kv-cache-dtype": "fp8"}).facts

    assert narrow.kv_cache_tokens == pytest.approx(2 * plain.kv_cache_tokens, rel=0.01)


def test_an_fp8_cache_holds_twice_the_requests():
    settings, load = {"kv-cache-memory-bytes": 2**32}, workload(2048, 32, concurrency=64)
    settings["max-num-batched-tokens"] = 32768
    plain = Launched(settings, workload=load).measure().counters
    narrow = Launched(settings | {"kv-cache-dtype": "fp8"}, workload=load).measure().counters

    assert narrow.running_peak == pytest.approx(2 * plain.running_peak, abs=1)


def test_a_small_cache_preempts_and_still_serves_everything():
    load = workload(prompt=256, output=1024, requests=64, concurrency=32)
    small = Launched({"kv-cache-memory-bytes": 2**31}, workload=load).measure()
    ample = Launched(workload=load).measure()

    assert ample.counters.preemptions == 0 < small.counters.preemptions
    assert ample.counters.kv_usage_peak < 0.2 < 0.99 < small.counters.kv_usage_peak <= 1
    assert [r.output_tokens for r in small.levels[0].requests] == [1024] * 64
    assert small.seconds > 1.3 * ample.seconds


def test_a_shared_prefix_shortens_ttft_only_with_prefix_caching():
    shared, unique = workload(4096, shared=3840, rate=2), workload(4096, rate=2)
    cached = Launched(workload=shared)
    uncached = Launched({"enable-prefix-caching": False}, workload=shared)

    assert cached.metrics().ttft.p50 < 0.3 * uncached.metrics().ttft.p50
    assert uncached.metrics().ttft == Launched(workload=unique).metrics().ttft
    # Every repeat starts cold, so each has one miss.
    for _ in range(2):
        assert cached.measure().counters.prefix_hits == 199 * 3840
    assert Launched(workload=unique).measure().counters.prefix_hit_rate == 0


def test_eager_mode_slows_decoding_and_starts_sooner():
    load = workload(prompt=128, concurrency=4, requests=16)
    eager, graphs = Launched({"enforce-eager": True}, workload=load), Launched(workload=load)

    assert eager.metrics().tpot.p50 > 1.3 * graphs.metrics().tpot.p50
    assert eager.facts.seconds < graphs.facts.seconds


def test_max_num_seqs_caps_the_batch_and_lengthens_the_queue():
    capped, free = Launched({"max-num-seqs": 4}), Launched()

    assert capped.measure().counters.running_peak == 4
    assert capped.measure().counters.waiting_peak >= 12
    assert capped.metrics().tpot.p50 < free.metrics().tpot.p50
    assert capped.metrics().ttft.p50 > 3 * free.metrics().ttft.p50


def test_only_tensor_parallelism_speeds_up_a_lone_request_but_all_layouts_carry_more():
    def run(flag, load):
        return Launched({flag: 2} if flag else {}, count=2, workload=load).metrics()

    lone, crowd = workload(requests=4, concurrency=1), workload(requests=512, concurrency=128)
    tpot, rate = run(None, lone).tpot.mean, run(None, crowd).requests_per_second

    assert 0.5 * tpot < run("tp", lone).tpot.mean < 0.8 * tpot
    assert run("pp", lone).tpot.mean == pytest.approx(tpot, rel=0.02)
    assert run("dp", lone).tpot.mean == pytest.approx(tpot, rel=0.02)
    for flag in ("tp", "pp", "dp"):
        assert 1.3 * rate < run(flag, crowd).requests_per_second < 2.05 * rate


def test_data_parallel_replicas_share_an_open_load():
    one = Launched(workload=workload(requests=400, rate=15)).metrics()
    two = Launched({"dp": 2}, count=2, workload=workload(requests=800, rate=30)).metrics()

    assert two.tpot.p50 == pytest.approx(one.tpot.p50, rel=0.15)


@pytest.mark.parametrize("streams", [1, 16, 128])
def test_the_simulator_and_the_planner_agree_on_throughput(streams):
    launched = Launched(workload=workload(1024, 256, 10 * streams, concurrency=streams))
    planner = Planner.for_study(launched.config, Machine())
    plan = planner.fit(launched.config.server)
    step = StepTime(planner.shape, find_card("H100"), plan.args)

    predicted = predict(step, Lengths(1024, 256), streams, plan.kv_cache_tokens)

    simulated = launched.metrics().output_tokens_per_second
    assert predicted.output_tokens_per_second == pytest.approx(simulated, rel=0.1)
