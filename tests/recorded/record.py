"""Record the fixtures again, as after a change of vLLM's version: `make record`."""

import gzip
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from optiserve.flags.rendering import render_flags
from tests.emulated import machine
from tests.network_trace import confined
from tests.real.servers import cpu_environment, output_of, serving
from tests.real.studies import MODEL, SERVER
from tests.recorded import FOLDER

TUNED = {
    "enable-prefix-caching": False,
    "max-num-seqs": 24,
    "max-num-batched-tokens": "2K",
    "block-size": 128,
    "scheduling-policy": "priority",
    "stream-interval": 2,
    "compilation-config": {"cudagraph_mode": "PIECEWISE"},
}
SERVERS = {
    "official": {
        "tuned": {**TUNED, "kv-cache-dtype": "fp8", "dtype": "half", "gpu-memory-utilization": 0.8},
        "data-parallel": {"data-parallel-size": 2},
    },
    "cpu": {"tuned": {**TUNED, **SERVER, "model": None, "gpu-memory-utilization": 0.3}},
}
DEATHS = {
    "no-memory": {"gpu-memory-utilization": 0.25},
    "small-budget": {"max-num-seqs": 512, "max-num-batched-tokens": 256},
    "bad-choice": {"dtype": "float12"},
}
# The libraries are pretended into being, so that vLLM's own checks find no compiler for them.
KERNEL_CHECKS = """
from unittest.mock import patch
from vllm.logger import configure_logging
from vllm.config import LoggingConfig
from vllm.utils import deep_gemm, flashinfer
configure_logging(LoggingConfig())
flashinfer.has_flashinfer.cache_clear()
with patch("importlib.util.find_spec", lambda name: name == "flashinfer" or None), \\
        patch.object(flashinfer, "_flashinfer_nvcc_path", lambda: None):
    flashinfer.has_flashinfer()
with patch.object(deep_gemm, "current_platform"), \\
        patch.multiple(deep_gemm, has_deep_gemm=lambda: True, _deep_gemm_nvcc_path=lambda: None):
    deep_gemm.is_deep_gemm_supported.__wrapped__()
"""


def keep(build, name, text, scratch):
    for place in (machine.ROOT, scratch, sys.base_prefix, Path.home()):
        text = text.replace(f"{place}/", "/FOLDER/")
    path = FOLDER / build / f"{name}.gz"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(path.relative_to(machine.ROOT), flush=True)


def record(build, model, environment, scratch):
    def save(name, text):
        keep(build, name, text, scratch)

    shutil.rmtree(FOLDER / build, ignore_errors=True)
    environment = {**environment, "VLLM_SERVER_DEV_MODE": "1"}
    save("help.txt", output_of(["vllm", "serve", "--help=all"], environment))
    for name, settings in SERVERS[build].items():
        argv = ["vllm", "serve", model, *render_flags(settings), "--served-model-name", "m"]
        with serving(argv, environment) as server:
            server.generate()
            save(f"{name}.settings.json", json.dumps(settings))
            save(f"{name}.metrics", server.http.get("/metrics").text)
            save(f"{name}.config.json", json.dumps(server.config()))
            save(f"{name}.log", "\n".join(server.log))
    if build == "official":
        for name, settings in DEATHS.items():
            argv = ["vllm", "serve", model, *render_flags(settings), "--host=127.0.0.1", "--port=0"]
            save(f"{name}.log", output_of(argv, environment))
        warnings = output_of([machine.PYTHON, "-c", KERNEL_CHECKS], environment)
        assert re.search("FlashInfer.*DeepGEMM", warnings, re.S), warnings
        save("kernels-off.log", warnings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:] == ["official"]:
            h100s = machine.environment(scratch, "h100_instant", 2)
            record("official", machine.MODEL, h100s, scratch)
        else:
            # The data-parallel server listens on every interface and asks the name server.
            subprocess.run(confined([sys.executable, "-m", __spec__.name, "official"]), check=True)
            record("cpu", MODEL, cpu_environment(), scratch)
