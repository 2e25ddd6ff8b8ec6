"""The step-time model follows the physics, whatever its constants come to."""

from itertools import pairwise

import pytest

from optiserve.config.slo import Slo
from optiserve.config.workload import Workload
from optiserve.flags.versions import NEWEST
from optiserve.gpus.catalogue import find_card
from optiserve.plan.architecture import shape_of
from optiserve.plan.engine_args import EngineArgs
from optiserve.plan.model import read_model
from optiserve.plan.speed import Lengths, expected_score, predict
from optiserve.plan.step_time import StepTime, ridge_point
from optiserve.traffic.workload import Traffic

DENSE = read_model("Qwen/Qwen3-8B", simulated=True)
SMALL = {
    "num_hidden_layers": 24,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 65536,
}
CHAT = Lengths(1024, 256)


def step(settings=None, gpu="H100", shape=DENSE):
    card = find_card(gpu)
    return StepTime(shape, card, EngineArgs(settings or {}, card, NEWEST, shape, {}))


@pytest.mark.parametrize(("gpu", "ridge"), [("H100", 296), ("A100", 153), ("L40S", 419)])
def test_ridge_points_are_the_published_ones(gpu, ridge):
    assert ridge_point(find_card(gpu)) == pytest.approx(ridge, abs=1)


@pytest.mark.parametrize("gpu", ["L4", "A100", "H100", "B200"])
def test_no_step_beats_the_datasheet_or_is_far_behind_it(gpu):
    card, matrices = find_card(gpu), DENSE.parameters - 2 * DENSE.embedding_parameters
    reading, multiplying = 2 * matrices / card.bandwidth, 2 * matrices * 4096 / card.flops()

    assert reading < step(gpu=gpu).seconds(1, 100) < 3 * reading
    assert multiplying < step(gpu=gpu).seconds(0, 0, 1, 4096, 4096**2 / 2) < 3 * multiplying


def test_batching_is_nearly_free_under_the_ridge_and_linear_over_it():
    seconds = step().seconds

    assert seconds(16, 0) < 1.2 * seconds(1, 0)
    assert seconds(0, 0, 1, 8192) == pytest.approx(2 * seconds(0, 0, 1, 4096), rel=0.05)


def test_narrower_weights_and_caches_read_faster():
    assert step({"quantization": "fp8"}).seconds(1, 100) < 0.75 * step().seconds(1, 100)
    assert step({"kv-cache-dtype": "fp8"}).seconds(64, 4e5) < 0.75 * step().seconds(64, 4e5)


def test_tensor_parallelism_pays_less_without_nvlink():
    def speedup(gpu):
        one, four = (step({"tensor-parallel-size": n}, gpu).seconds(0, 0, 1, 4096) for n in (1, 4))
        return one / four

    assert speedup("H100 PCIe") < speedup("H100") < 4


def test_a_small_batch_reads_only_the_experts_that_it_is_routed_to():
    experts = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
    seconds = step(shape=shape_of("moe", SMALL | experts)).seconds

    assert 2.5 * seconds(1, 0) < seconds(32, 0)
    assert seconds(64, 0) < 1.2 * seconds(32, 0)


def test_context_beyond_a_sliding_window_costs_nothing():
    shape = shape_of("windowed", SMALL | {"model_type": "mistral", "sliding_window": 1024})
    seconds = step(shape=shape).seconds

    assert seconds(8, 8 * 512) < seconds(8, 8 * 1024) == seconds(8, 8 * 30_000)


@pytest.mark.parametrize("lengths", [CHAT, Lengths(8192, 1), Lengths(1, 2), Lengths(16, 4096)])
def test_more_streams_are_each_slower(lengths):
    means = [predict(step(), lengths, streams, 400_000) for streams in (1, 4, 32, 256, 4096)]

    for fewer, more in pairwise(means):
        assert 0 < fewer.ttft_ms < more.ttft_ms
        assert 0 < fewer.tpot_ms <= more.tpot_ms * 1.05
    assert means[2].output_tokens_per_second > 0.9 * means[0].output_tokens_per_second


def test_streams_that_do_not_fit_the_cache_queue():
    roomy, tight = predict(step(), CHAT, 64, 400_000), predict(step(), CHAT, 64, 20_000)

    # By Little's law, this is the number of requests that are decoding at once.
    few, many = (x.output_tokens_per_second * x.tpot_ms / 1000 for x in (tight, roomy))
    assert few < 20 < many
    assert tight.ttft_ms > 10 * roomy.ttft_ms
    assert tight.tpot_ms < roomy.tpot_ms


def test_the_expected_score_ranks_by_capacity_and_knows_its_limits():
    chat = Traffic(Workload(prompt_tokens=1024, output_tokens=256))
    slo = Slo(ttft="500ms", tpot="50ms")
    capped = expected_score(step({"max-num-seqs": 16}), chat, slo)

    assert 0 < capped < 0.5 * expected_score(step(), chat, slo, 400_000)
    assert expected_score(step(), chat, Slo(tpot="1ms")) == 0


def test_the_expected_score_counts_what_sessions_find_in_the_cache():
    talk = Traffic(Workload(prompt_tokens=512, output_tokens=32, turns=8))
    slo = Slo(ttft="500ms", tpot="50ms")
    uncached = expected_score(step({"enable-prefix-caching": False}), talk, slo)

    assert 0 < uncached < 0.5 * expected_score(step(), talk, slo)
