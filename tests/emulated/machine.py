"""The environment of a machine that has emulated cards and official vLLM."""

import os
import sys
from pathlib import Path

from tests.emulated.card import load_card

ROOT = Path(__file__).parents[2]
INSTALLATION = ROOT / ".venv-emulated"
PYTHON = INSTALLATION / "bin" / "python"
VLLM = INSTALLATION / "bin" / "vllm"
MODEL = "Qwen/Qwen3-8B"


def environment(folder, card="h100", count=1):
    """Today's variables with the machine's laid over them. Its state is kept in `folder`."""
    if not VLLM.exists():
        raise RuntimeError("The emulated GPU is not installed. Run `make emulated-gpu`.")
    state, programs = Path(folder) / "gpus", Path(folder) / "bin"
    state.mkdir(parents=True, exist_ok=True)
    # The installation's own folder would bring its `python` along.
    programs.mkdir(exist_ok=True)
    if not (programs / "vllm").is_symlink():
        (programs / "vllm").symlink_to(VLLM)
    found = load_card(card)
    listing = "".join(f"GPU {index}: {found.name}\\n" for index in range(count))
    (programs / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -L ] && printf "{listing}"\n')
    (programs / "nvidia-smi").chmod(0o755)
    inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    return inherited | {
        "PATH": _before("PATH", programs, Path(sys.executable).parent),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", INSTALLATION / "driver"),
        "HF_HUB_CACHE": str(INSTALLATION / "hub"),
        "HF_HUB_OFFLINE": "1",
        # Nothing that an emulated card leaves behind belongs in the user's own caches.
        "XDG_CACHE_HOME": str(Path(folder) / "cache"),
        "VLLM_CACHE_ROOT": str(Path(folder) / "cache" / "vllm"),
        "EMULATED_CARD": card,
        "EMULATED_GPUS": str(count),
        "EMULATED_GPU_FOLDER": str(state),
        "EMULATED_GPU_NAME": found.name,
        "EMULATED_GPU_MIB": str(found.memory_mib),
        "EMULATED_GPU_DRIVER_MIB": str(found.driver_mib),
        "EMULATED_GPU_CAPABILITY": "{}.{}".format(*found.capability),
        "EMULATED_GPU_NVLINKS": str(found.nvlinks),
        "EMULATED_GPU_WATTS": str(found.watts),
    }


def _before(name, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
