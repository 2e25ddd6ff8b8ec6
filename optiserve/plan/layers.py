"""The decoder blocks that a config describes: each one's token mixer and feed-forward part."""

import re
from dataclasses import replace

from optiserve.plan.families import FAMILIES
from optiserve.plan.hf_config import HfConfig
from optiserve.plan.shape import Attention, Layer, State, UnknownModel

_NEMOTRON_BLOCKS = {"M": "mamba", "*": "full_attention", "-": "mlp", "E": "moe"}
_MOST_LAYERS = 2000
"""A config with more layers than this is taken to be damaged."""


def read_layers(config: HfConfig, family: str) -> tuple[Layer, ...]:
    """Return every block in order. Raises `UnknownModel` for a kind that cannot be sized."""
    kinds = enumerate(_kinds(config, family))
    return tuple(_layer(config.of_layer(index), family, index, kind) for index, kind in kinds)


def head_size(config: HfConfig) -> int:
    if config.get("kv_lora_rank"):
        return config.count("qk_nope_head_dim") + config.count("qk_rope_head_dim")
    heads = config.count("num_attention_heads", 0) or 1
    return config.count("head_dim", config.count("hidden_size") // heads)


def kv_heads(config: HfConfig) -> int:
    if config.get("multi_query") or config.get("kv_lora_rank"):
        return 1
    return config.count("num_key_value_heads", 0) or config.count("num_attention_heads", 0) or 1


def _mlp_width(config: HfConfig) -> int:
    usual = config.count("intermediate_size", 4 * config.count("hidden_size"))
    return config.count("intermediate_size_mlp", usual)


def expert_width(config: HfConfig) -> int:
    return config.count("moe_intermediate_size", 0) or config.count("intermediate_size")


def _kinds(config: HfConfig, family: str) -> list[str]:
    if pattern := config.get("hybrid_override_pattern"):
        return [_NEMOTRON_BLOCKS.get(letter, letter) for letter in pattern]
    listed = config.get("layer_types", ())
    count = config.count("num_hidden_layers", len(listed) or None)
    if count > _MOST_LAYERS:
        raise UnknownModel(f"its config.json gives {count} layers")
    if len(listed) >= count:
        return [str(kind) for kind in listed[:count]]
    return [_kind(config, family, index) for index in range(count)]


def _kind(config: HfConfig, family: str, index: int) -> str:
    """Return the kind of one layer, for configs that give a rule in place of a list."""
    if "mamba" in family:
        return "mamba"
    if family == "bamba":
        return "full_attention" if index in config.get("attn_layer_indices", ()) else "mamba"
    if family == "jamba":
        attends = index % config.count("attn_layer_period") == config.count("attn_layer_offset", 0)
        return "full_attention" if attends else "mamba"
    if interval := config.count("full_attention_interval", 0):
        return "linear_attention" if (index + 1) % interval else "full_attention"
    if config.get("attention_chunk_size"):
        return "chunked_attention" if (index + 1) % 4 else "full_attention"
    return "sliding_attention" if _slides(config, family, index) else "full_attention"


def _slides(config: HfConfig, family: str, index: int) -> bool:
    if not config.get("sliding_window"):
        return False
    if family.startswith("qwen") or config.get("use_sliding_window") is not None:
        return bool(config.get("use_sliding_window")) and (
            index >= config.count("max_window_layers", 0)
        )
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str):
        return pattern[index % len(pattern)] == "L"
    return not pattern or (index + 1) % pattern != 0


def _layer(config: HfConfig, family: str, index: int, kind: str) -> Layer:
    hidden = config.count("hidden_size")
    if kind in ("mlp", "moe"):
        return _with_feed_forward(Layer(None, unquantized=hidden), config, family, kind == "moe")
    mixer = _mixer(config, kind)
    sharing = config.count("num_kv_shared_layers", 0)
    shares_cache = sharing and index >= config.count("num_hidden_layers") - sharing
    if shares_cache:
        mixer = replace(mixer, cache=None)
    if family == "nemotron_h" or "mamba" in family:
        return replace(mixer, unquantized=hidden)
    layer = replace(mixer, unquantized=2 * hidden)
    layer = _with_feed_forward(layer, config, family, _is_sparse(config, index))
    if shares_cache and config.get("use_double_wide_mlp"):
        return replace(layer, mlp=2 * layer.mlp)
    return layer


def _mixer(config: HfConfig, kind: str) -> Layer:
    if kind == "linear_attention" and config.get("linear_num_value_heads"):
        return _gated_delta_net(config)
    if kind in ("mamba", "linear_attention"):
        return _mamba2(config) if config.get("mamba_n_heads") else _mamba1(config)
    if not re.fullmatch("((chunked|full|indexed|sliding)_)?attention", kind):
        raise UnknownModel(f"it has layers of the kind {kind!r}")
    return _latent_attention(config) if config.get("kv_lora_rank") else _attention(config, kind)


def _attention(config: HfConfig, kind: str) -> Layer:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    size, groups = head_size(config), kv_heads(config)
    if kind == "sliding_attention":
        cache = Attention(groups, 2 * size, config.count("sliding_window"), "sliding")
    elif kind == "chunked_attention":
        cache = Attention(groups, 2 * size, config.count("attention_chunk_size"), "chunked")
    else:
        size = config.count("global_head_dim", size)
        groups = config.count("num_global_key_value_heads", groups)
        cache = Attention(groups, 2 * size)
    # Attention that stands between gated delta nets has an output gate as wide as its queries.
    query_sized = 3 if config.get("linear_num_value_heads") else 2
    kv_projection = 2 * hidden * groups * size
    return Layer(cache, query_sized * hidden * heads * size + kv_projection, kv_projection)


def _latent_attention(config: HfConfig) -> Layer:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    rank, query_rank = config.count("kv_lora_rank"), config.count("q_lora_rank", 0)
    plain, rotary = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    value = config.count("v_head_dim")
    replicated = hidden * (rank + rotary + query_rank)
    entry = rank + rotary
    if index_size := config.count("index_head_dim", 0):
        # Sparse attention's indexer caches an 8-bit key and a 32-bit scale for each token.
        entry += (index_size + 4) // 2
        replicated += (query_rank * config.count("index_n_heads") + hidden) * index_size
    per_head = (query_rank or hidden) * (plain + rotary) + rank * (plain + value) + value * hidden
    return Layer(Attention(1, entry, latent=True), heads * per_head + replicated, 0, replicated)


def _gated_delta_net(config: HfConfig) -> Layer:
    key_size = config.count("linear_key_head_dim")
    value_heads = config.count("linear_num_value_heads")
    values = value_heads * config.count("linear_value_head_dim")
    mixed = 2 * config.count("linear_num_key_heads") * key_size + values
    state = State(
        convolution=mixed * (config.count("linear_conv_kernel_dim") - 1),
        recurrent=values * key_size,
        float32=config.get("mamba_ssm_dtype") == "float32",
    )
    return Layer(state, config.count("hidden_size") * (mixed + 2 * values + 2 * value_heads))


def _mamba2(config: HfConfig) -> Layer:
    hidden, heads = config.count("hidden_size"), config.count("mamba_n_heads")
    size = config.get("mamba_d_head")
    inner = heads * size if isinstance(size, int) else config.count("mamba_expand", 2) * hidden
    depth = config.count("mamba_d_state")
    mixed = inner + 2 * config.count("mamba_n_groups", 1) * depth
    state = State(
        convolution=mixed * (config.count("mamba_d_conv", 4) - 1),
        recurrent=inner * depth,
        float32=config.get("mamba_ssm_cache_dtype") == "float32",
    )
    return Layer(state, hidden * (mixed + 2 * inner + heads))


def _mamba1(config: HfConfig) -> Layer:
    hidden, depth = config.count("hidden_size"), config.count("mamba_d_state")
    inner = config.count("mamba_expand", 2) * hidden
    if config.get("time_step_rank"):
        inner = config.count("intermediate_size", inner)
    state = State(inner * (config.count("mamba_d_conv", 4) - 1), inner * depth)
    return Layer(state, inner * (3 * hidden + 2 * (hidden // 16) + 3 * depth))


def _is_sparse(config: HfConfig, index: int) -> bool:
    if config.count("num_experts", 0) < 2 or config.get("enable_moe_block") is False:
        return False
    if index < len(listed := config.get("mlp_layer_types", ())):
        return bool(listed[index] == "sparse")
    if period := config.count("expert_layer_period", 0):
        return index % period == config.count("expert_layer_offset", 0)
    step = config.count("decoder_sparse_step", 0) or config.count("interleave_moe_layer_step", 0)
    return (
        index >= config.count("first_k_dense_replace", 0)
        and index not in config.get("mlp_only_layers", ())
        and (index + 1) % (step or 1) == 0
    )


def _with_feed_forward(layer: Layer, config: HfConfig, family: str, sparse: bool) -> Layer:
    hidden = config.count("hidden_size")
    matrices = 3 if FAMILIES[family].gated else 2
    shared = config.count("shared_expert_intermediate_size", 0)
    if not sparse:
        width = shared if family == "granitemoehybrid" and shared else _mlp_width(config)
        return replace(layer, mlp=matrices * hidden * width)
    experts, width = config.count("num_experts"), expert_width(config)
    always_on = {"llama4_text": width, "gemma4_text": _mlp_width(config)}
    shared = shared or always_on.get(family, config.count("n_shared_experts", 0) * width)
    return replace(
        layer,
        mlp=matrices * hidden * shared,
        experts=matrices * config.count("moe_latent_size", hidden) * width * experts,
        unquantized=layer.unquantized + hidden * experts,
    )
