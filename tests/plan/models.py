"""Model folders for the planner's tests: a config, and if wanted safetensors headers."""

import json
import struct
import subprocess
import sys

from optiserve.gpus.catalogue import find_card
from optiserve.plan.architecture import shape_of
from optiserve.plan.hardware import Hardware
from optiserve.plan.planner import Planner

GIB = 2**30

# 8,030,261,248 parameters, and 128 KiB of 16-bit cache a token.
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
SPARSE = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
WINDOWED = DENSE | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 30,
    "head_dim": 128,
    "sliding_window": 1024,
}
LATENT = DENSE | {
    "model_type": "deepseek_v2",
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
HYBRID = DENSE | {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MULTIMODAL = {"model_type": "llava", "text_config": DENSE, "vision_config": {"hidden_size": 1152}}


def planner(config=DENSE, gpu="H100", version="0.32.0", **hardware):
    card = find_card(gpu) if gpu else None
    return Planner(shape_of("model", config), Hardware(card, **hardware), version)


def folder(parent, config=DENSE, name="model"):
    path = parent / name
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    return path


def header(tensors):
    """The start of a safetensors file, for `{name: (dtype, shape)}`."""
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]}
        for name, (dtype, shape) in tensors.items()
    }
    text = json.dumps({"__metadata__": {}, **entries}).encode()
    return struct.pack("<Q", len(text)) + text


def run_plan(*arguments, **options):
    command = [sys.executable, "-m", "optiserve", "plan", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
