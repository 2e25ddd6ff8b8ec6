"""The sizes that a card needs, read from vLLM's resolved configuration."""

import torch

from tests.emulated.card import Deployment

_FOUR_BIT = ("awq", "gptq", "fp4")


def kv_dtype(config):
    name = config.cache_config.cache_dtype
    if name == "auto":
        return config.model_config.dtype
    return torch.uint8 if name.startswith("fp8") else getattr(torch, name)


def deployment_of(config):
    """Every model is taken for a decoder with full attention and gated feed-forward layers."""
    model, parallel = config.model_config, config.parallel_config
    text = model.hf_text_config
    layers, hidden, head = text.num_hidden_layers, text.hidden_size, model.get_head_size()
    width = text.num_attention_heads * head
    attention = 2 * hidden * (width + model.get_total_num_kv_heads() * head)
    experts = model.get_num_experts()
    inner = (experts and getattr(text, "moe_intermediate_size", 0)) or text.intermediate_size
    feed_forward = 3 * hidden * inner
    embeddings = text.vocab_size * hidden * (1 if text.tie_word_embeddings else 2)

    weight_bytes = model.dtype.itemsize
    if model.quantization:
        weight_bytes = 0.53 if any(name in model.quantization for name in _FOUR_BIT) else 1
    kv_values = 2 * model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * head
    graphs = config.compilation_config
    return Deployment(
        layers=layers,
        hidden_size=hidden,
        attention_width=width,
        shared_parameters=embeddings + layers * (attention + (0 if experts else feed_forward)),
        expert_parameters=layers * experts * feed_forward,
        routed_share=text.num_experts_per_tok / experts if experts else 0.0,
        weight_bytes=weight_bytes,
        kv_bytes_per_token=kv_values * kv_dtype(config).itemsize,
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        token_budget=config.scheduler_config.max_num_batched_tokens,
        graph_tokens=max(
            graphs.prefill_cudagraph_capture_token_sizes or graphs.cudagraph_capture_sizes or [0]
        ),
    )
