"""The dimensions of a few well-known models, for simulation and for use without the Hub."""

_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)
_LLAMA_8B = ("llama", 32, 4096, 14_336, 32, 8, 128_256, 131_072)
_LLAMA_70B = ("llama", 80, 8192, 28_672, 64, 8, 128_256, 131_072)
_DIMENSIONS = {
    "meta-llama/llama-3.1-8b": _LLAMA_8B,
    "meta-llama/llama-3.1-8b-instruct": _LLAMA_8B,
    "meta-llama/llama-3.1-70b-instruct": _LLAMA_70B,
    "meta-llama/llama-3.3-70b-instruct": _LLAMA_70B,
    "qwen/qwen2.5-7b-instruct": ("qwen2", 28, 3584, 18_944, 28, 4, 152_064, 32_768),
    "qwen/qwen3-8b": ("qwen3", 36, 4096, 12_288, 32, 8, 151_936, 40_960),
    "qwen/qwen3-14b": ("qwen3", 40, 5120, 17_408, 40, 8, 151_936, 40_960),
    "qwen/qwen3-32b": ("qwen3", 64, 5120, 25_600, 64, 8, 151_936, 40_960),
}


def builtin_config(model: str) -> dict[str, object] | None:
    """Return as much of a Hub model's config as the planner reads, or None if it is not listed."""
    dimensions = _DIMENSIONS.get(model.lower())
    return dict(zip(_KEYS, dimensions, strict=True)) if dimensions else None
