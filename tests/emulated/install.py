"""Make `.venv-emulated`: `.venv/bin/python -m tests.emulated.install`.

It lies over the development environment, whose torch it borrows, so nothing of CUDA is fetched.
"""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from huggingface_hub import hf_hub_download
from packaging.requirements import Requirement

from scripts.install_vllm import OFFICIAL, SITE_PACKAGES, ask, pip, requirements_of
from tests.emulated.machine import INSTALLATION, MODEL, PYTHON, ROOT

# Kernels, their compilers and media decoders, by how their names begin. None of them is called.
FOR_A_REAL_GPU = (
    *("torch", "nvidia", "pynv", "nvtx", "flashinfer", "tilelang", "tokenspeed"),
    *("quack", "humming", "fastsafetensors", "instanttensor"),
)
# Triton carries CUDA's compiler, and these work without it.
NEEDS_TRITON = ("xgrammar",)
TOKENIZER_OF = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
}
QWEN3_4B = {**QWEN3_8B, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}


def install_vllm():
    venv.create(INSTALLATION, with_pip=True, clear=True)
    site = Path(ask(PYTHON, SITE_PACKAGES))
    (site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    pip(PYTHON, "install", "--no-deps", OFFICIAL)
    asked = {line: Requirement(line).name.lower() for line in requirements_of(PYTHON, "vllm")}
    needed = [line for line, name in asked.items() if not name.startswith(FOR_A_REAL_GPU)]
    bare = [line for line in needed if asked[line] in NEEDS_TRITON]
    pip(PYTHON, "install", "--no-deps", *bare)
    pip(PYTHON, "install", "--no-warn-conflicts", *(line for line in needed if line not in bare))

    record = site / "emulated_gpu-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: emulated-gpu\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\nemulated = tests.emulated.plugin:register\n"
    (record / "entry_points.txt").write_text(entry)


def build_driver():
    library = INSTALLATION / "driver" / "libnvidia-ml.so.1"
    library.parent.mkdir(exist_ok=True)
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)


def cache_model(model, config):
    """A snapshot as the Hub's client leaves one, whose weights are an empty file."""
    repository, commit = INSTALLATION / "hub" / f"models--{model.replace('/', '--')}", "0" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True, exist_ok=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text(json.dumps(config))
    (snapshot / "model.safetensors").touch()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER_OF, name), snapshot / name)


if __name__ == "__main__":
    print(f"Installing {OFFICIAL} and the emulated GPU into {INSTALLATION.name}")
    install_vllm()
    build_driver()
    cache_model(MODEL, QWEN3_8B)
    cache_model("Qwen/Qwen3-4B", QWEN3_4B)
