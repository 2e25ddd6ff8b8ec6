"""Defaults, effective and resolved settings, and which changes are lossy."""

import pytest

from optiserve.flags.lossy import lossy_changes
from optiserve.plan.assessment import assess
from optiserve.plan.families import parsers
from optiserve.plan.resolve import resolve_settings
from tests.plan.models import DENSE, HYBRID, MULTIMODAL, planner

LIMITS = {"max-num-seqs": 64, "max-num-batched-tokens": 1024}


@pytest.mark.parametrize(
    ("gpu", "version", "flags", "expected"),
    [
        ("L40S", "0.19.0", {}, (256, 2048, 0.9)),
        ("A100 80GB", "0.32.0", {}, (256, 2048, 0.92)),
        ("H100", "0.35.0", {}, (1024, 8192, 1.0)),
        ("H100", "0.35.0", {"enable-extensible-kv-cache": False}, (1024, 8192, 0.92)),
        ("B200", "0.27.1", {}, (1024, 8192, 0.92)),
        ("B200", "0.33.0", {}, (1024, 16384, 0.92)),
        ("L4", "0.33.0", {"performance-mode": "throughput"}, (512, 4096, 0.92)),
        ("L4", "0.33.0", {"performance-mode": "throughput", "max-num-seqs": 8}, (8, 4096, 0.92)),
        ("H100", "0.33.0", {"max-num-batched-tokens": 512}, (512, 512, 0.92)),
        ("H100", "0.33.0", {"max-num-seqs": 2, "max-model-len": "1K"}, (2, 2048, 0.92)),
        (None, "0.32.0+cpu", {"tensor-parallel-size": 2}, (256, 4096, 0.92)),
    ],
)
def test_defaults_by_card_and_version(gpu, version, flags, expected):
    args = planner(gpu=gpu, version=version).args(flags)
    assert (args.max_num_seqs, args.max_num_batched_tokens, args.memory_fraction) == expected


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"max-num-seqs": 1024, "max-num-batched-tokens": "8K", "quantization": None}),
        ({}, {"gpu-memory-utilization": 0.92, "enforce-eager": False, "kv-cache-dtype": "auto"}),
        ({}, {"enable-prefix-caching": True, "tensor-parallel-size": 1}),
        (
            {"performance-mode": "throughput"},
            {"max-num-seqs": 2048, "max-num-batched-tokens": 16384},
        ),
        (LIMITS, LIMITS | {"performance-mode": "throughput"}),
    ],
)
def test_equal_servers_compare_equal(one, other):
    assert planner().effective(one) == planner().effective(other)


@pytest.mark.parametrize(
    ("model", "one", "other"),
    [
        (planner(), LIMITS, LIMITS | {"performance-mode": "interactivity"}),
        (planner(), {}, {"performance-mode": "throughput"}),
        (planner(), {}, {"max-model-len": -1}),
        (planner(), {}, {"block-size": 16}),
        (planner(), {}, {"novel-flag": False}),
        (planner(version="0.35.0"), {}, {"gpu-memory-utilization": 0.92}),
        (planner(version="0.99.0"), {}, {"max-num-seqs": 1024}),
        (planner(known=False), {}, {"max-num-seqs": 1024}),
        (planner(HYBRID), {}, {"enable-prefix-caching": True}),
        (planner(MULTIMODAL), {}, {"max-num-batched-tokens": 8192}),
    ],
)
def test_servers_that_may_differ_stay_apart(model, one, other):
    assert model.effective(one) != model.effective(other)


def suggested(model, flags):
    return {each.flag: each.value for each in resolve_settings(model, flags)}


def test_the_context_is_the_full_one_or_the_longest_that_is_safe():
    assert suggested(planner(), {}) == {}
    small = planner(gpu="RTX 4090")
    context = suggested(small, {})["max-model-len"]
    assert small.fit({"max-model-len": context}).sure
    assert not small.fit({"max-model-len": context + 256}).sure
    assert suggested(small, {"max-model-len": 131072}) == {}
    assert assess(small, {"max-model-len": 131072}, {}).plan.fits is False


def test_the_fraction_follows_what_is_free():
    shared = planner(used_gib=30)
    fraction = suggested(shared, {})["gpu-memory-utilization"]
    assert 0.55 < fraction < (79.19 - 30) / 79.19
    assert assess(shared, {}, {}).plan.fits


def test_text_only_is_proposed_and_counted_only_where_needed():
    roomy = assess(planner(MULTIMODAL), {}, {})
    assert roomy.settings["language-model-only"] is True
    assert roomy.plan.args.encoders
    tight = assess(planner(MULTIMODAL, "RTX 4090"), {"gpu-memory-utilization": 0.72}, {})
    assert tight.plan.fits
    assert not tight.plan.args.encoders
    assert suggested(planner(MULTIMODAL), {"language-model-only": False}) == {}


def test_a_hybrid_model_gets_no_more_seats_than_states():
    found = assess(planner(HYBRID, "RTX 4090"), {"gpu-memory-utilization": 0.8}, {})
    assert found.plan.fits
    assert found.needed["max-num-seqs"] < 256


def test_parsers_follow_family_and_name_but_yield_to_the_user():
    assert parsers("llama", "meta-llama/Llama-3.1-8B-Instruct") == ("llama3_json", None)
    assert parsers("llama", "HuggingFaceTB/SmolLM2-135M-Instruct") == (None, None)
    assert parsers("qwen2", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B") == (None, "deepseek_r1")
    assert parsers("qwen3_moe", "Qwen/Qwen3-Coder-30B-A3B-Instruct") == ("qwen3_coder", None)
    qwen = planner(DENSE | {"model_type": "qwen3"})
    assert suggested(qwen, {})["tool-call-parser"] == "hermes"
    assert suggested(qwen, {"enable-auto-tool-choice": False}) == {"reasoning-parser": "qwen3"}


@pytest.mark.parametrize(
    ("after", "lossy"),
    [
        (LIMITS | {"enable-prefix-caching": False, "kv-cache-dtype": "auto"}, []),
        ({"speculative-config": {"method": "ngram", "num_speculative_tokens": 4}}, []),
        ({"speculative-config": {"method": "ngram", "relaxed": True}}, ["speculative-config"]),
        ({"speculative-config.method": "fly"}, ["speculative-config.method"]),
        ({"quantization": "fp8", "kv-cache-dtype": "fp8"}, ["kv-cache-dtype", "quantization"]),
        ({"novel-flag": 1}, ["novel-flag"]),
    ],
)
def test_lossy_changes(after, lossy):
    assert lossy_changes({"dtype": "half"}, {"dtype": "half"} | after) == lossy
