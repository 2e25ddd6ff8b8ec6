"""Measure the CPU time that a long server log costs a study.

A study of only a baseline runs twice on the tests' stand-in server, through Ray. The second time,
the server prints a long log as it starts. The figure is the difference in the whole machine's CPU
time, which includes the stand-in's printing, so nothing else may be running.

Run `python -m benchmarks.server_log [MEGABYTES]`. docs/benchmarks.md has the figure.
"""

import importlib
import sys
import tempfile
from pathlib import Path

import psutil

LINES = (
    '(APIServer pid=70) INFO:     127.0.0.1:40112 - "POST /v1/completions HTTP/1.1" 200 OK\n'
    "(APIServer pid=70) INFO 12-01 10:00:00 [logger.py:49] Received request cmpl-1: params: "
    "SamplingParams(n=1, temperature=0.0, max_tokens=128, stop_token_ids=[], ignore_eos=True)\n"
    "(EngineCore pid=71) DEBUG 12-01 10:00:00 [core.py:900] EngineCore waiting for work.\n"
    "(APIServer pid=70) INFO 12-01 10:00:00 [loggers.py:259] Engine 000: Running: 12 reqs, "
    "Waiting: 0 reqs, GPU KV cache usage: 3.1%, Prefix cache hit rate: 0.0%\n"
)


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def study_seconds(megabytes: int) -> float:
    studies = importlib.import_module("tests.studies")
    harness = importlib.import_module("tests.standin.harness")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "log").write_text(LINES * (megabytes * 10**6 // len(LINES)))
        env = {"STANDIN_SAYS": str(folder / "log"), "HF_TOKEN": "a-secret-to-look-for"}
        env["VLLM_CACHE_ROOT"] = env["OPTISERVE_CACHE_DIR"] = str(folder / "cache")
        study = studies.standin_study(folder, harness.StandIn(folder), tune=None, env=env)
        before = busy_seconds()
        studies.run_program("study", studies.write_study(folder, study), check=True, timeout=900)
        seconds = busy_seconds() - before
        kept = (studies.latest(study) / "trials/0000/server.log").stat().st_size
        if kept < (folder / "log").stat().st_size:
            sys.exit("The run did not keep the whole log.")
        return seconds


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    study_seconds(0)  # warms the disk's cache
    quiet, loud = study_seconds(0), study_seconds(size)
    print(f"quiet {quiet:.1f}, with {size} MB {loud:.1f}: {loud - quiet:.1f} CPU seconds more")
