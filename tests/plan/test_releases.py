"""What changed in vLLM 0.34 and 0.35."""

import pytest

from optiserve.flags.lossy import lossy_changes
from optiserve.gpus.catalogue import find_card
from optiserve.plan.families import parsers
from optiserve.plan.graphs import captured_graphs
from optiserve.plan.step_time import StepTime
from tests.plan.models import planner

NGRAM = {"speculative-config": {"method": "ngram", "num_speculative_tokens": 2}}


@pytest.mark.parametrize(
    ("version", "expected"), [("0.33.0", (False, 0.92, 16)), ("0.34.0", (True, 1.0, 64))]
)
def test_the_extensible_cache_came_in_0_34(version, expected):
    args = planner(version=version).args({})
    assert (args.extensible_cache, args.memory_fraction, args.block_size) == expected


@pytest.mark.parametrize(("version", "same"), [("0.33.0", False), ("0.34.0", True)])
def test_speculation_keeps_the_second_model_runner_from_0_34(version, same):
    plain, drafting = (planner(version=version).fit(flags) for flags in ({}, NGRAM))
    assert (plain.kv_cache_tokens == drafting.kv_cache_tokens) == same


def test_blackwell_captures_the_graphs_that_vllm_documents():
    # vLLM's own count: 54 sizes for prompts up to 8,192 tokens, and 64 for 1,024 requests.
    assert captured_graphs(planner(gpu="B200", version="0.35.0").args({}), find_card("B200")) == 118


@pytest.mark.parametrize(
    ("gpu", "version", "graphed"),
    [("B200", "0.35.0", True), ("B200", "0.32.0", False), ("H100", "0.35.0", False)],
)
def test_only_blackwell_replays_a_long_prompt_from_a_graph(gpu, version, graphed):
    model = planner(gpu=gpu, version=version)
    default, eager = (
        StepTime(model.shape, find_card(gpu), model.args(flags)).seconds(0, 0, 1, 2048, 0)
        for flags in ({}, {"enforce-eager": True})
    )
    assert (default < eager) == graphed


def test_no_parser_is_proposed_that_vllm_has_dropped():
    assert parsers("jamba", "ai21labs/Jamba-v0.1") == (None, None)


def test_scheduling_is_lossless_and_text_watermarking_is_not():
    changed = {
        "max-num-scheduled-tokens": 512,
        "prefill-schedule-interval": 2,
        "watermark": 0.05,
        "async-scheduling-depth": 3,
        "cache-aware-admission-window": 8,
        "watermark-config": {"algorithm": "gumbel"},
    }
    assert lossy_changes({}, changed) == ["watermark-config"]
