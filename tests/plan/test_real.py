"""The planner against the figure that real vLLM logs."""

import json
import shutil

import pytest
import yaml
from huggingface_hub import hf_hub_download

from tests.plan.models import folder, run_plan

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_BLOCK = 128


def planned_and_measured(tmp_path, **server):
    study = {
        # A fixed size makes the test exact on a GPU too.
        "server": {"enforce-eager": True, "kv-cache-memory-bytes": 2**30, **server},
        "env": {"VLLM_CPU_KVCACHE_SPACE": 1},
        "workload": {"prompt_tokens": 32, "output_tokens": 8, "load": {"concurrency": 1}},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    done = run_plan(tmp_path / "study.yaml", "--measure", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    answer = json.loads(done.stdout)
    print(server, answer["kv_cache_tokens"], answer["measured"])
    return answer["kv_cache_tokens"], answer["measured"]["kv_cache_tokens"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_kv_tokens_are_within_one_block(tmp_path, dtype):
    server = {"model": MODEL, "dtype": dtype, "max-model-len": 1024}
    planned, measured = planned_and_measured(tmp_path, **server)
    assert abs(planned - measured) <= CPU_BLOCK


TINY = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 128,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
}
WINDOWS = TINY | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 14,
    "hidden_size": 64,
    "sliding_window": 256,
}
STATES = TINY | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 8,
    "hidden_size": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "torch_dtype": "bfloat16",
}


@pytest.mark.long
@pytest.mark.parametrize(("config", "dtype"), [(WINDOWS, "float32"), (STATES, "auto")])
def test_mixed_layers_are_counted_as_vllm_counts_them(tmp_path, config, dtype):
    model = folder(tmp_path, config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), model)
    server = {"model": str(model), "load-format": "dummy", "dtype": dtype}
    server |= {"max-num-batched-tokens": 512, "max-num-seqs": 8}
    planned, measured = planned_and_measured(tmp_path, **server)
    assert abs(planned - measured) <= CPU_BLOCK
