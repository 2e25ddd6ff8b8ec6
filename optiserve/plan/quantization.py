"""How many bytes a quantized weight takes, and which weights are quantized."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any, Literal

Part = Literal["attention", "mlp", "experts"]
_EVERY_PART: frozenset[Part] = frozenset({"attention", "mlp", "experts"})
_NAME_DOUBT, CONTAINER_DOUBT = 0.03, 0.5
"""The `doubt` of a name that states a format, and of one that may hold 4 bits or 8."""


@dataclass(frozen=True)
class Quantization:
    """A weight format. Embeddings, the output head, norms and encoders are never in it."""

    method: str
    bits: float | None
    """The bits of a weight with its share of scales and zero points, or None if unknown."""
    compute: str = "16bit"
    """The precision of its matrix products on a card that has it: see `Card.flops`."""
    parts: frozenset[Part] = _EVERY_PART
    fp8_cache: bool = False
    """Whether the checkpoint asks for an FP8 KV cache, which `kv-cache-dtype: auto` follows."""
    doubt: float = 0.0
    """The share by which the weights may be smaller, when the format is known only by a name."""


def _grouped(bits: int, group: int | None, zero_points: bool) -> float:
    """Return the bits of an integer weight whose group shares a 16-bit scale and zero point."""
    return bits + ((16 + bits * zero_points) / group if group and group > 0 else 0)


_FP8 = Quantization("fp8", 8, "fp8")
_INT8 = Quantization("int8", 8, "int8")
_INT8_WEIGHTS = Quantization("int8", 8)
_INT4 = Quantization("int4", _grouped(4, 128, zero_points=False))
_AWQ = Quantization("awq", _grouped(4, 128, zero_points=True))
_NVFP4 = Quantization("nvfp4", 4 + 8 / 16, "fp4")
_MXFP4 = Quantization("mxfp4", 4 + 8 / 32, "fp4", frozenset({"experts"}))

# The first word found in a method's or a model's name decides.
_BY_WORD = {
    "experts_int8": replace(_INT8_WEIGHTS, parts=frozenset({"experts"})),
    "weight_only": _INT8_WEIGHTS,
    "mxfp4": _MXFP4,
    "mxfp8": replace(_FP8, bits=8 + 8 / 32),
    "nvfp4": _NVFP4,
    "fp4": _NVFP4,
    "w4a16": _INT4,
    "w4a8": _INT4,
    "w8a16": _INT8_WEIGHTS,
    "fp8": _FP8,
    "w8a8": _INT8,
    "int8": _INT8,
    "awq": _AWQ,
    "int4": _INT4,
    "gptq": _INT4,
    "wna16": _INT4,
    "bitsandbytes": replace(_INT4, bits=4.5),
    "bnb": replace(_INT4, bits=4.5),
}


def from_name(name: str) -> Quantization | None:
    """Return the format that a name such as `Llama-3.1-8B-quantized.w4a16` announces, if any."""
    text = re.sub(r"kv[-_.]?(cache[-_.]?)?fp8", "", name.lower())
    for word, known in _BY_WORD.items():
        if re.search(rf"(?<![a-z0-9]){word}(?![0-9])", text):
            return replace(known, doubt=_NAME_DOUBT)
    return None


def from_flag(method: str) -> Quantization:
    """Return the format that `--quantization` gives to an unquantized checkpoint."""
    if known := from_name(method):
        return replace(known, method=method)
    # These name a container for several formats, of which the 8-bit ones are the commonest.
    if method in ("compressed-tensors", "modelopt", "quark"):
        return replace(_FP8, method=method, doubt=CONTAINER_DOUBT)
    return Quantization(method, None)


def from_config(config: Mapping[str, Any]) -> Quantization:
    """Return the format in a `quantization_config` or in ModelOpt's `hf_quant_config.json`."""
    config = {**config, **(config.get("quantization") or {})}
    method = str(config.get("quant_method") or "modelopt").lower()
    found = _format(method, config)
    skipped = [
        str(pattern)
        for key in ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers")
        for pattern in config.get(key) or ()
    ]
    cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    return replace(
        found,
        method=method,
        parts=frozenset(part for part in found.parts if not _skips(skipped, part)),
        fp8_cache=bool(cache) and "fp4" not in str(cache).lower(),
        doubt=0.0,
    )


def _format(method: str, config: Mapping[str, Any]) -> Quantization:
    if groups := config.get("config_groups"):
        return _compressed(next(iter(groups.values())))
    if bits := config.get("bits") or config.get("w_bit"):
        group = config.get("group_size") or config.get("q_group_size")
        zero_points = "awq" in method or config.get("sym") is False
        return Quantization(method, _grouped(int(bits), group, zero_points))
    if config.get("load_in_8bit"):
        return _INT8
    return from_name(str(config.get("quant_algo") or method)) or Quantization(method, None)


def _compressed(group: Mapping[str, Any]) -> Quantization:
    weights = group.get("weights") or {}
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    activations = bool(group.get("input_activations"))
    if weights.get("type") == "float":
        stored = bits + (8 / size if size and size > 0 else 0)
        return Quantization("", stored, f"fp{bits}" if activations else "16bit")
    stored = _grouped(bits, size, zero_points=weights.get("symmetric") is False)
    return Quantization("", stored, "int8" if activations else "16bit")


_MODULES: dict[Part, tuple[str, ...]] = {
    "attention": ("self_attn.o_proj",),
    "mlp": ("mlp.down_proj", "mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"),
    "experts": ("mlp.experts.0.down_proj",),
}


def _skips(patterns: list[str], part: Part) -> bool:
    """Return whether a checkpoint leaves `part` unquantized, judged by a layer past the first."""
    names = [
        f"{prefix}model.layers.7.{module}"
        for prefix in ("", "language_model.")
        for module in _MODULES[part]
    ]
    return any(_matches(pattern, name) for pattern in patterns for name in names)


def _matches(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    return fnmatch(name, pattern) or fnmatch(f".{name}.", f"*.{pattern}.*")
