"""The settings as vLLM resolves them: typed, with its defaults for the card and version."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from optiserve.flags import versions
from optiserve.flags.json_fields import json_flag
from optiserve.flags.versions import Version
from optiserve.gpus.catalogue import Card
from optiserve.plan import quantization
from optiserve.plan.quantization import Quantization
from optiserve.plan.shape import ModelShape
from optiserve.records.candidate import Settings
from optiserve.records.errors import InputError

GIB = 2**30

_DTYPE_BYTES = {"half": 2, "float16": 2, "bfloat16": 2, "float": 4, "float32": 4}
_KV_BYTES = {"float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "fp8_inc": 1}
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": GIB}


@dataclass(frozen=True)
class EngineArgs:
    """Every setting that memory or speed depends on."""

    version: Version
    tensor_parallel: int
    pipeline_parallel: int
    data_parallel: int
    prefill_context_parallel: int
    decode_context_parallel: int
    expert_parallel: bool
    dtype_bytes: int
    kv_bytes: int | None
    """Per cached element. None: a cache format that the planner cannot size."""
    state_float32: bool
    quantization: Quantization | None
    max_model_len: int
    auto_fit: bool
    """`max-model-len: auto`, under which vLLM shortens `max_model_len` until it fits."""
    max_num_seqs: int
    max_num_batched_tokens: int
    batches_in_flight: int
    block_size: int
    chunked_prefill: bool
    prefix_caching: bool
    hybrid_cache: bool
    """Layers with a window give back the blocks that have left it."""
    performance_mode: str
    compiled: bool
    cuda_graphs: bool
    memory_fraction: float
    extensible_cache: bool
    kv_cache_bytes: int | None
    blocks_override: int | None
    offloaded_bytes: float
    encoders: bool
    lora_slots: int
    lora_rank: int
    speculative: bool

    @property
    def runner_v2(self) -> bool:
        """Whether vLLM uses its second model runner."""
        first = versions.ONLY_RUNNER_V2 if self.speculative else versions.RUNNER_V2
        return self.version >= first

    @property
    def gpus(self) -> int:
        return (
            self.tensor_parallel
            * self.pipeline_parallel
            * self.data_parallel
            * self.prefill_context_parallel
        )


def engine_args(
    settings: Settings,
    card: Card | None,
    version: Version,
    shape: ModelShape,
    env: Mapping[str, str] = {},
) -> EngineArgs:
    """Resolve `settings` for `card`, or for the CPU build if None.

    Raises `InputError` for a value that vLLM's parser would refuse.
    """
    given = {flag: value for flag, value in settings.items() if value not in (None, "None")}
    tensor = whole(given, "tensor-parallel-size") or 1
    pipeline = whole(given, "pipeline-parallel-size") or 1
    auto_fit = str(given.get("max-model-len")).lower() in ("auto", "-1")
    context = (None if auto_fit else whole(given, "max-model-len")) or shape.default_context
    chunked = switch(given, "chunked-prefill", True)
    seqs, budget = _batch_limits(
        given, default_batch_limits(card, version, tensor * pipeline), context, chunked
    )
    method = given.get("quantization")
    weights = quantization.from_flag(str(method), shape.quantization) if method else None
    weights = weights or shape.quantization
    dtype_bytes = _DTYPE_BYTES.get(str(given.get("dtype")), 2)
    cache_bytes = _fixed_cache_bytes(given, card, env)
    blocks = whole(given, "num-gpu-blocks-override")
    extensible = (
        card is not None
        and version >= versions.EXTENSIBLE_CACHE
        and switch(given, "extensible-kv-cache", True)
        and not (cache_bytes or blocks or "kv-transfer-config" in given)
    )
    compiled = not given.get("enforce-eager") and str(given.get("optimization-level")) != "0"
    asynchronous = card is not None and given.get("async-scheduling") is not False
    ahead = (whole(given, "async-scheduling-depth") or 2) - 1 if asynchronous else 0
    return EngineArgs(
        version=version,
        tensor_parallel=tensor,
        pipeline_parallel=pipeline,
        data_parallel=whole(given, "data-parallel-size") or 1,
        prefill_context_parallel=whole(given, "prefill-context-parallel-size") or 1,
        decode_context_parallel=whole(given, "decode-context-parallel-size") or 1,
        expert_parallel=switch(given, "expert-parallel", False),
        dtype_bytes=dtype_bytes,
        kv_bytes=_kv_bytes(given, weights, dtype_bytes),
        state_float32=given.get("mamba-ssm-cache-dtype") == "float32",
        quantization=weights,
        max_model_len=context,
        auto_fit=auto_fit,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        batches_in_flight=pipeline + ahead if version >= versions.RUNNER_V2 else 1,
        block_size=whole(given, "block-size") or _default_block_size(card, version, shape),
        chunked_prefill=chunked,
        prefix_caching=switch(given, "prefix-caching", True),
        hybrid_cache=switch(given, "hybrid-kv-cache-manager", True),
        performance_mode=str(given.get("performance-mode", "balanced")),
        compiled=compiled,
        cuda_graphs=compiled and card is not None and not _graphs_off(given),
        memory_fraction=_memory_fraction(given, version, extensible),
        extensible_cache=extensible,
        kv_cache_bytes=cache_bytes,
        blocks_override=blocks,
        offloaded_bytes=_number(given, "cpu-offload-gb", 0) * GIB,
        encoders=shape.multimodal and not _text_only(given),
        lora_slots=(whole(given, "max-loras") or 1) if switch(given, "lora", False) else 0,
        lora_rank=whole(given, "max-lora-rank") or 16,
        speculative=any(flag.startswith("speculative-config") for flag in given),
    )


def default_batch_limits(card: Card | None, version: Version, ranks: int = 1) -> tuple[int, int]:
    """The server's `max-num-seqs` and token budget, before performance mode and caps."""
    if card is None:
        return 128 * ranks, 2048 * ranks
    if card.memory_gib >= 160 and version >= versions.LARGE_CARD_BUDGET:
        return 1024, 16384
    if card.memory_gib >= 70 and not re.search("a100|gb10", card.name.lower()):
        return 1024, 8192
    return 256, 2048


def switch(settings: Settings, feature: str, default: bool) -> bool:
    """Whether a feature is on, by `enable-feature` or by its inverse, `disable-feature`."""
    if (enabled := settings.get(f"enable-{feature}")) is not None:
        return bool(enabled)
    if (disabled := settings.get(f"disable-{feature}")) is not None:
        return not disabled
    return default


def whole(settings: Settings, flag: str) -> int | None:
    """A flag's positive whole number, in which `8k` is 8000 and `8K` is 8192. None if unset."""
    value = settings.get(flag)
    if value is None:
        return None
    match = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kmgKMG])", str(value))
    number = 0
    if match:
        number = int(match[1]) if match[1] else int(float(match[2]) * _SUFFIXES[match[3]])
    if not 0 < number < 2**63:
        raise InputError(f"{flag} must be a positive whole number, not {value!r}.")
    return number


def _number(settings: Settings, flag: str, default: float) -> float:
    value = settings.get(flag, default)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{flag} must be a number of 0 or more, not {value!r}.")
    return number


def _batch_limits(
    given: Settings, defaults: tuple[int, int], context: int, chunked: bool
) -> tuple[int, int]:
    """An unset limit is doubled, raised and capped as vLLM does it; a set one is left alone."""
    factor = 2 if given.get("performance-mode") == "throughput" else 1
    set_seqs, budget = whole(given, "max-num-seqs"), whole(given, "max-num-batched-tokens")
    seqs = set_seqs or defaults[0] * factor
    if budget is None:
        budget = min(seqs * context, max(defaults[1] * factor, 0 if chunked else context))
    return set_seqs or min(seqs, budget), budget


def _memory_fraction(given: Settings, version: Version, extensible: bool) -> float:
    default = 1.0 if extensible else 0.92 if version >= versions.GRAPHS_COUNTED else 0.9
    fraction = _number(given, "gpu-memory-utilization", default)
    if not 0 < fraction <= 1:
        raise InputError(f"gpu-memory-utilization must be above 0 and at most 1, not {fraction:g}.")
    return fraction


def _fixed_cache_bytes(given: Settings, card: Card | None, env: Mapping[str, str]) -> int | None:
    space = env.get("VLLM_CPU_KVCACHE_SPACE", "")
    if card is None and space.isdecimal():
        return int(space) * GIB
    return whole(given, "kv-cache-memory-bytes") if given.get("kv-cache-memory-bytes") else None


def _kv_bytes(given: Settings, weights: Quantization | None, dtype_bytes: int) -> int | None:
    dtype = str(given.get("kv-cache-dtype", "auto"))
    if dtype == "auto":
        return 1 if weights and weights.fp8_cache else dtype_bytes
    return _KV_BYTES.get(dtype)


def _default_block_size(card: Card | None, version: Version, shape: ModelShape) -> int:
    if card is None:
        return 16 if shape.latent else 128
    return 64 if version >= versions.EXTENSIBLE_CACHE else 16


def _graphs_off(given: Settings) -> bool:
    return json_flag(given, "compilation-config").get("cudagraph_mode") in ("NONE", "none", 0)


def _text_only(given: Settings) -> bool:
    limits = json_flag(given, "limit-mm-per-prompt")
    return bool(given.get("language-model-only")) or (
        "image" in limits and not any(limits.values())
    )
