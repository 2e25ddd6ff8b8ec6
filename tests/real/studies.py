"""Studies on real vLLM that two CPU cores get through."""

import subprocess
from pathlib import Path

from optiserve.store.stored import read_run
from tests.studies import latest, merged, optiserve, write_study

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = {"model": MODEL, "max-model-len": 1024, "dtype": "float32", "enforce-eager": True}
SERVER["distributed-executor-backend"] = "uni"  # one process fewer to start


def real_study(folder, **sections):
    base = {
        "experiment": {"name": "real", "output_dir": str(Path(folder) / "runs"), "seed": 1},
        "server": SERVER,
        "env": {"VLLM_CPU_KVCACHE_SPACE": "1"},
        "workload": {
            "prompt_tokens": 32,
            "output_tokens": 8,
            "requests": 8,
            "load": {"concurrency": 4},
        },
        "slo": {"ttft": "60s", "tpot": "10s"},
        "tune": {"max-num-seqs": {"values": [2]}},
        "benchmark": {"repeats": 1},
        "analysis": {"finalist_validation": False},
    }
    return merged(base, sections)


def run_real(folder, study, timeout=1500, env=None, wrap=list):
    """Through the command line, as a user would."""
    Path(folder).mkdir(exist_ok=True)
    command = wrap(optiserve("study", write_study(folder, study)))
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)
    print(done.stderr, done.stdout)
    assert done.returncode == 0
    return read_run(latest(study))
