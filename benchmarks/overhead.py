"""Time one study under optiserve and then under vllm-optimizer, with the `vllm` on PATH.

Both get the same file: a baseline and `max-num-seqs` 1, 4 and 16, with no finalists. Each launch
has three repeats of 16 requests on 8 streams, with 64 tokens in and 16 out. vllm-optimizer is
installed from PyPI into an environment of its own.

Run `make bench-overhead` on an idle machine. docs/benchmarks.md has the figures.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any

import yaml

from optiserve.engines.vllm.download import DownloadSpec, fetch
from optiserve.engines.vllm.environment import SILENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = ["vllm-optimizer==0.1.0a21", "guidellm>=0.7,<0.8", "torch==2.13.0"]
SEATS, REPEATS = [1, 4, 16], 3
TARGET = 0.7
# optiserve would set these itself; the peer gets them too, so that both serve alike.
SERVER_ENVIRONMENT = SILENT | {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def study(model: str, output: Path) -> dict[str, Any]:
    run = {
        "name": "short",
        "profile": {"kind": "concurrent", "streams": 8},
        "constraints": [{"kind": "max_requests", "count": 16}],
        "data": [{"kind": "synthetic_text", "prompt_tokens": 64, "output_tokens": 16}],
    }
    return {
        "experiment": {"name": "overhead", "output_dir": str(output)},
        "server": {
            "model": model,
            "max-model-len": 1024,
            "dtype": "float32",
            "enforce-eager": True,
            "distributed-executor-backend": "uni",
        },
        "env": SERVER_ENVIRONMENT,
        "tune": {"max-num-seqs": {"values": SEATS}},
        "benchmark": {"runs": [run], "repeats": REPEATS, "min_repeats": REPEATS},
        "optimization": {"maximize": "output_tokens_per_second", "sampler": "grid"},
    }


def install_peer(folder: Path) -> Path:
    programs = folder.resolve() / "bin"
    if not (programs / "vllm-opt").exists():
        print(f"Installing {PEER[0]} into {folder}")
        venv.create(folder, with_pip=True)
        subprocess.run([programs / "python", "-m", "pip", "install", "--quiet", *PEER], check=True)
    return programs


def timed(name: str, command: list[str], content: dict[str, Any], path: str) -> float:
    """The study's wall seconds, once it is seen to have run every benchmark."""
    output = Path(content["experiment"]["output_dir"])
    file, log = output.with_suffix(".yaml"), output.with_suffix(".log")
    file.write_text(yaml.safe_dump(content))
    began = time.monotonic()
    with log.open("w") as lines:
        environment = {**os.environ, "PATH": path}
        done = subprocess.run([*command, file], stdout=lines, stderr=lines, env=environment)
    seconds = time.monotonic() - began

    loads = [benchmark["duration"] for benchmark in guidellm_benchmarks(output)]
    if done.returncode or len(loads) != (1 + len(SEATS)) * REPEATS:
        sys.exit(f"{name} ran {len(loads)} benchmarks and exited with {done.returncode}: see {log}")
    print(f"{name:15} {seconds:5.0f} s, the server under load for {sum(loads) / seconds:.0%} of it")
    return seconds


def guidellm_benchmarks(output: Path) -> list[dict[str, Any]]:
    """Both tools keep GuideLLM's own report of each repeat."""
    reports = (json.loads(path.read_text()) for path in output.glob("*/[0-9]*/trials/**/*.json"))
    return [
        benchmark
        for report in reports
        if isinstance(report, dict) and "metadata" in report and "benchmarks" in report
        for benchmark in report["benchmarks"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-environment", type=Path, default=Path(".venv-peer"))
    options = parser.parse_args()
    if shutil.which("vllm") is None:
        sys.exit("There is no `vllm` on PATH. `make bench-overhead` installs one.")
    peer = install_peer(options.peer_environment)
    model = fetch(DownloadSpec(repository=MODEL, revision=None, cache_dir=None, load_format="auto"))
    folder = Path(tempfile.mkdtemp(prefix="overhead-"))
    print(f"Runs and logs are in {folder}")

    # Ours goes first and with an empty cache of its own, so cold files count against it.
    os.environ["OPTISERVE_CACHE_DIR"] = str(folder / "cache")
    path = os.environ["PATH"]
    no_finalists = {"analysis": {"finalist_validation": False}}
    command = [sys.executable, "-m", "optiserve", "study"]
    ours = timed("optiserve", command, study(model, folder / "ours") | no_finalists, path)
    command = [str(peer / "vllm-opt"), "--config"]
    content = study(model, folder / "peer")
    theirs = timed("vllm-optimizer", command, content, f"{path}{os.pathsep}{peer}")
    print(f"ratio {ours / theirs:.2f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
