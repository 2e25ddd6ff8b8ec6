"""Memory fit, vLLM's rules, and what counts as sure."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.config.workload import Workload
from optiserve.gpus.catalogue import CARDS
from optiserve.plan.architecture import shape_of
from optiserve.plan.hardware import Hardware
from optiserve.plan.planner import Planner
from optiserve.records.machine import Gpu
from optiserve.records.measurement import ServerFacts
from tests.plan.models import DENSE, GIB, HYBRID, LATENT, MULTIMODAL, SPARSE, WINDOWED, planner

SHORT = {"max-model-len": 8192}
FIXED = SHORT | {"kv-cache-memory-bytes": 8 * GIB}
VERSIONS = st.sampled_from(["0.15.0", "0.19.0", "0.32.0", "0.35.0"])
quick = settings(max_examples=200, derandomize=True, deadline=None)


def tokens(config=DENSE, version="0.32.0", base=SHORT, **flags):
    flags = {flag.replace("_", "-"): value for flag, value in flags.items()}
    return planner(config, version=version).fit(base | flags).kv_cache_tokens


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (DENSE, {}, 65536),
        (DENSE, {"kv_cache_dtype": "fp8"}, 2 * 65536),
        (DENSE, {"dtype": "float32"}, 65536 // 2),
        (DENSE, {"tensor_parallel_size": 8}, 8 * 65536),
        (DENSE, {"tensor_parallel_size": 16}, 8 * 65536),
        (DENSE, {"pipeline_parallel_size": 2}, 2 * 65536),
        (DENSE, {"pipeline_parallel_size": 3}, 8 * GIB // (11 * 4096 * 16) * 16),
        (DENSE, {"data_parallel_size": 2}, 65536),
        (DENSE, {"num_gpu_blocks_override": 1000}, 16000),
        (LATENT, {}, 8 * GIB // (32 * 576 * 2 * 16) * 16),
        (LATENT, {"tensor_parallel_size": 4}, 8 * GIB // (32 * 576 * 2 * 16) * 16),
    ],
)
def test_tokens_in_a_fixed_cache(config, flags, expected):
    assert tokens(config, base=FIXED, **flags) == expected


def test_windows_save_cache_and_releases_count_it_differently():
    blocks = 8 * GIB // (5 * 4096 * 16)
    assert tokens(WINDOWED, "0.19.0", FIXED) == blocks // 6 * 16
    # One full group, and five that hold a window, two steps in flight and a part block.
    request = 8192 // 16 + 5 * ((1024 + 2 * 1024) // 16 + 1)
    assert tokens(WINDOWED, base=FIXED, max_num_batched_tokens=1024) == blocks * 8192 // request
    whole = tokens(WINDOWED, base=FIXED, disable_hybrid_kv_cache_manager=True)
    assert whole == 8 * GIB // (30 * 4096 * 16) * 16


def test_recurrent_layers_cost_a_request_the_same_at_any_length():
    attention_only = 4 * 65536
    short, long = (tokens(HYBRID, base=FIXED, max_model_len=n) for n in (2048, 131072))
    assert short < 0.7 * attention_only < 0.97 * attention_only < long < attention_only


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cpu_build_takes_its_cache_from_the_environment(dtype):
    cpu = planner(gpu=None)
    plan = cpu.fit(SHORT | {"dtype": dtype}, {"VLLM_CPU_KVCACHE_SPACE": "3"})
    assert plan.kv_cache_tokens == {"float32": 12288, "bfloat16": 24576}[dtype]
    assert plan.args.block_size == 128
    assert cpu.fit(SHORT).fits is None
    assert "KV cache" in cpu.refusal({}, {"VLLM_CPU_KVCACHE_SPACE": "3"})


def test_what_takes_memory_from_the_cache():
    usual = tokens()
    assert tokens(max_num_batched_tokens=32768) < usual < tokens(max_num_batched_tokens=2048)
    assert tokens(enable_lora=True, max_loras=4) < tokens(enable_lora=True) < usual
    assert tokens(enforce_eager=True) > usual
    assert tokens(version="0.19.0", enforce_eager=True) == tokens(version="0.19.0")
    assert tokens(MULTIMODAL) < tokens(MULTIMODAL, language_model_only=True) == usual
    assert tokens(version="0.35.0") > tokens(version="0.35.0", gpu_memory_utilization=0.95) > usual


def test_replicas_share_experts_and_nothing_else():
    def weights(config, replicas):
        return planner(config).fit({"data-parallel-size": replicas}).weights_gib

    assert weights(DENSE, 2) == weights(DENSE, 1)
    assert weights(SPARSE, 1) - weights(SPARSE, 2) == pytest.approx(42)


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (DENSE, {"tensor-parallel-size": 3}, "32 attention heads"),
        (DENSE | {"num_attention_heads": 40}, {"tensor-parallel-size": 5}, "padded vocabulary"),
        (DENSE | {"num_attention_heads": 48}, {"tensor-parallel-size": 6}, "8 KV heads"),
        (DENSE, {"pipeline-parallel-size": 33}, "32 layers"),
        (DENSE, {"max-num-seqs": 512, "max-num-batched-tokens": 256}, "less than max-num-seqs"),
        (DENSE, {"max-num-seqs": 9000}, "less than max-num-seqs"),
        (DENSE, {"enable-chunked-prefill": False, "max-num-batched-tokens": 2048}, "chunked"),
        (DENSE, {"max-num-active-seqs": 2000}, "max-num-active-seqs"),
        (DENSE, {"max-model-len": 200_000}, "model's context"),
        (DENSE, {"enable-expert-parallel": True}, "experts"),
        (DENSE, {"gpu-memory-utilization": 1.0}, "is free"),
        (DENSE, {"kv-cache-memory-bytes": "70G"}, "Ask for less"),
        (WINDOWED, {"dtype": "float16"}, "float16"),
        (SPARSE, {}, "weights take"),
    ],
)
def test_refusals_give_their_reason(config, flags, words):
    assert words in planner(config).refusal(SHORT | flags, {})


def test_the_workload_must_fit_the_context():
    def refusal(prompt):
        return planner().refusal(SHORT, {}, [Workload(prompt_tokens=prompt, output_tokens=192)])

    assert refusal(8000) is None
    assert "context of 8192" in refusal(8001)


def test_too_few_gpus_or_cores():
    two = planner(count=2, physical_cores=3)
    assert "needs 4 GPUs" in two.fit({"tensor-parallel-size": 2, "data-parallel-size": 2}).reason
    assert "4 physical cores" in two.fit({"tensor-parallel-size": 2}).warnings[0]
    assert two.fit({}).warnings == ()


def test_what_is_in_doubt_is_launched():
    card = planner(gpu="RTX 4090")
    held = card.fit(SHORT).kv_cache_tokens
    close = {"max-model-len": held + 1000}
    assert card.fit(close).fits is False
    assert card.refusal(close, {}) is None
    assert card.refusal({"max-model-len": 2 * held}, {})
    assert card.refusal({"max-model-len": 2 * held, "offload-group-size": 4}, {}) is None
    assert card.fit({"kv-cache-dtype": "nvfp4"}).fits is None
    assert card.fit({"quantization": "novel"}).fits is None
    assert "first launch" in card.fit({"max-model-len": held - 1000}).warnings[0]


def test_tenants_take_memory_but_may_leave():
    busy = Hardware.of([Gpu(0, "u", "NVIDIA H100 80GB HBM3", 79.65, 10.0, tenants=1)])
    for version in ("0.32.0", "0.35.0"):
        crowded = Planner(shape_of("m", DENSE), busy, version)
        assert crowded.fit(SHORT).fits is False
        assert crowded.refusal(SHORT, {}) is None


def test_with_no_driver_only_rules_that_hold_anywhere_refuse():
    blind = Planner(shape_of("m", SPARSE), Hardware.of([]))
    assert blind.fit({}).fits is None
    assert blind.refusal({"max-num-seqs": 4096}, {}) is None
    assert blind.refusal({"tensor-parallel-size": 3}, {})


@pytest.mark.parametrize("config", [DENSE, WINDOWED, HYBRID])
@pytest.mark.parametrize("share", [0.8, 1.1])
def test_calibration_reproduces_the_baseline_and_carries_over(config, share):
    model = planner(config)
    other = SHORT | {"gpu-memory-utilization": 0.95}
    before = model.fit(SHORT).kv_cache_tokens, model.fit(other).kv_cache_tokens
    real = round(share * before[0])
    model.calibrate(SHORT, {}, ServerFacts(1.0, kv_cache_tokens=real))
    assert model.fit(SHORT).kv_cache_tokens == real
    gained = model.fit(other).kv_cache_tokens - real
    assert gained == pytest.approx(before[1] - before[0], rel=0.02)


def test_the_cpu_build_learns_its_cache_from_the_baseline_but_refuses_nothing_by_it():
    cpu = planner(gpu=None)
    cpu.calibrate(SHORT, {}, ServerFacts(1.0, kv_cache_tokens=32768))
    assert cpu.fit(SHORT | {"dtype": "float32"}).kv_cache_tokens == 16384
    assert cpu.refusal({}, {}) is None


def test_calibration_moves_what_is_sure():
    long = {"max-model-len": 100_000}
    smaller, larger = planner(), planner(gpu="RTX 4090")
    assert smaller.refusal(long, {}) is None
    assert larger.refusal(long, {})
    smaller.calibrate(SHORT, {}, ServerFacts(1.0, kv_cache_tokens=20_000))
    larger.calibrate(SHORT, {}, ServerFacts(1.0, kv_cache_tokens=120_000))
    assert smaller.refusal(long, {})
    assert larger.refusal(long, {}) is None


@st.composite
def cases(draw):
    """A dense or sparse model with its settings, and its bytes a GPU: weights, and one request."""
    layers, heads = draw(st.integers(8, 96)), 8 * draw(st.integers(1, 12))
    kv_heads, width = draw(st.sampled_from([1, 2, 8])), 1024 * draw(st.integers(1, 32))
    experts, vocabulary = draw(st.sampled_from([1, 8, 64])), 1024 * draw(st.integers(30, 256))
    hidden, context = 128 * heads, 1024 * draw(st.integers(1, 1024))
    ranks, fp8 = draw(st.sampled_from([1, 2, 4, 8])), draw(st.booleans())
    config = SPARSE | {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_local_experts": experts,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }
    flags = {
        "tensor-parallel-size": ranks,
        "quantization": "fp8" if fp8 else None,
        "enforce-eager": draw(st.booleans()),
        "gpu-memory-utilization": draw(st.sampled_from([None, 0.9, 0.99])),
    }
    matrices = layers * hidden * (2 * hidden + 256 * kv_heads + 3 * width * experts)
    weights = (matrices * (1 if fp8 else 2) + 4 * vocabulary * hidden) / ranks
    return config, flags, weights, context * layers * max(1, kv_heads // ranks) * 512


def on_card_of(config, size, version):
    card = replace(CARDS["H100"], memory_gib=size / GIB)
    return Planner(shape_of("m", config), Hardware(card), version)


@quick
@given(cases(), VERSIONS, st.floats(1.1, 3))
def test_weights_beyond_the_card_are_always_refused(case, version, excess):
    config, flags, weights, _ = case
    assert on_card_of(config, weights / excess, version).refusal(flags | {"max-model-len": 16}, {})


@quick
@given(cases(), VERSIONS, st.floats(1.1, 3))
def test_a_request_beyond_the_card_is_always_refused(case, version, excess):
    config, flags, _, request = case
    assert on_card_of(config, request / excess, version).refusal(flags, {})


@quick
@given(cases(), VERSIONS)
def test_a_card_with_room_to_spare_is_never_refused(case, version):
    config, flags, weights, request = case
    roomy = on_card_of(config, 1.2 * (weights + request) + 64 * GIB, version)
    assert roomy.fit(flags).fits is True
    assert roomy.refusal(flags, {}) is None
