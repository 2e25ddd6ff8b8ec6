"""Whole studies for tests: simulated ones in this process, and stand-in ones as a program."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from optiserve.cluster.local_worker import local_workers
from optiserve.report.notices import describe
from optiserve.store.stored import read_run
from optiserve.study.loading import parse_config
from optiserve.study.observer import Observer
from optiserve.study.session import run_session

ROOT = Path(__file__).parents[1]


def merged(base, changes):
    """`base` with each section of `changes` laid over it. None removes a section."""
    result = dict(base)
    for section, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(section), dict)
        result[section] = {**base[section], **value} if both and section != "tune" else value
    return {section: value for section, value in result.items() if value is not None}


def simulated_study(folder, **sections):
    """The file form of a small study in which raising `max-num-seqs` truly pays."""
    base = {
        "experiment": {"name": "simulated", "output_dir": str(folder), "seed": 1},
        "engine": {"kind": "simulated", "gpu": "H100"},
        "server": {"model": "Qwen/Qwen3-8B", "max-num-seqs": 8},
        "workload": {
            "prompt_tokens": 256,
            "output_tokens": 32,
            "requests": 96,
            "load": {"concurrency": 32},
        },
        "slo": {"ttft": "5s", "tpot": "100ms"},
        "tune": {"max-num-seqs": {"values": [4, 16, 32]}},
    }
    return merged(base, sections)


local_pool = local_workers


def run_here(study, observer=None, pool=local_pool, **options):
    """Run a study's file form with in-process workers, and read its folder back."""
    config = parse_config(study)
    return read_run(run_session(config, observer or Observer(), describe, pool=pool, **options))


def folder_of(stored, result):
    return stored.layout.trial(result.trial, stored.search_length)


def run_simulated(folder, **sections):
    return run_here(simulated_study(folder, **sections))


def standin_study(folder, standin, faults="", **sections):
    """The file form of a quick study on the stand-in, where 8 seats beat the default 4."""
    base = {
        "experiment": {"name": "standin", "output_dir": str(Path(folder) / "runs"), "seed": 1},
        "server": {"model": str(standin.model)},
        "env": {"STANDIN_FAULTS": faults},
        "workload": {
            "prompt_tokens": 16,
            "output_tokens": 8,
            "requests": 16,
            "load": {"concurrency": 8},
        },
        "slo": {"e2e": "20s"},
        "tune": {"max-num-seqs": {"values": [1, 8]}},
        "benchmark": {"engine": "vllm", "repeats": 1},
        "analysis": {"finalist_validation": False},
        "execution": {"vllm_command": standin.command, "shutdown_grace": 1},
    }
    return merged(base, sections)


def two_workers(first=(0,), second=(1,)):
    workers = [{"name": "a", "devices": list(first)}, {"name": "b", "devices": list(second)}]
    return {"mode": "local_parallel", "gpu_allocation": {"workers": workers}}


def write_study(folder, study):
    path = Path(folder) / "study.yaml"
    path.write_text(yaml.safe_dump(study, sort_keys=False), encoding="utf-8")
    return path


def optiserve(*arguments):
    return [sys.executable, "-m", "optiserve", *map(str, arguments)]


def run_program(*arguments, **options):
    options.setdefault("timeout", 280)
    return subprocess.run(optiserve(*arguments), capture_output=True, text=True, **options)


def latest(study):
    return Path(study["experiment"]["output_dir"]) / study["experiment"]["name"] / "latest"


def result_of(study):
    return json.loads((latest(study) / "result.json").read_text())
