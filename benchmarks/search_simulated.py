"""Three simulated studies, each swept whole once so that its best configuration is known."""

from collections.abc import Mapping

from optiserve.engines.replay.table import Row, Table
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.records.candidate import Candidate, FlagValue
from optiserve.records.failure import StepFailed
from optiserve.records.machine import Slot
from optiserve.scoring.metrics import summarize
from optiserve.search.space import Space
from optiserve.study.loading import parse_config

_MODEL = "Qwen/Qwen3-8B"
_SWITCHES: dict[str, list[FlagValue]] = {
    "kv-cache-dtype": ["auto", "fp8"],
    "enforce-eager": [False, True],
}

STUDIES: dict[str, dict[str, object]] = {
    "batch on an L4": {
        "engine": {"kind": "simulated", "gpu": "L4"},
        "server": {"model": _MODEL},
        "workload": {
            "prompt_tokens": 512,
            "output_tokens": 128,
            "requests": 192,
            "load": {"concurrency": 96},
        },
        "tune": {
            "gpu-memory-utilization": [0.92, 0.75, 0.85, 0.97],
            "max-num-seqs": [256, 16, 32, 64],
            "max-num-batched-tokens": [2048, 512, 8192],
            "max-model-len": [4096, 16384, 32768],
            **_SWITCHES,
        },
    },
    "chat on an H100": {
        "engine": {"kind": "simulated", "gpu": "H100"},
        "server": {"model": _MODEL, "max-model-len": 8192},
        "slo": {"ttft": "500ms", "tpot": "30ms"},
        "workload": {
            "prompt_tokens": 2048,
            "shared_prefix_tokens": 512,
            "output_tokens": 128,
            "requests": 256,
            "load": {"rate": 18},
        },
        "tune": {
            "gpu-memory-utilization": [0.92, 0.2, 0.3, 0.5],
            "max-num-seqs": [1024, 16, 32, 64],
            "max-num-batched-tokens": [8192, 512, 1024, 2048, 32768],
            "enable-prefix-caching": [True, False],
            **_SWITCHES,
        },
    },
    "long prompts on an A100": {
        "engine": {"kind": "simulated", "gpu": "A100-40GB"},
        "server": {"model": _MODEL, "max-model-len": 16384},
        "workload": {
            "prompt_tokens": 6144,
            "output_tokens": 256,
            "requests": 96,
            "load": {"concurrency": 48},
        },
        "tune": {
            "gpu-memory-utilization": [0.92, 0.5, 0.7, 0.97],
            "max-num-seqs": [256, 8, 16, 32],
            "max-num-batched-tokens": [2048, 512, 8192, 16384],
            "enable-chunked-prefill": [True, False],
            **_SWITCHES,
        },
    },
}
"""The first value of each setting makes the baseline: vLLM's default, where that can start."""


def swept(study: Mapping[str, object]) -> Table:
    """Goodput at every point of the study's grid, under one seed; the baseline comes first."""
    config = parse_config(dict(study))
    engine = simulated_factory(config)(Slot("sweep"), {}, lambda event: None)
    space = Space(config)
    tune = study["tune"]
    assert isinstance(tune, dict)
    baseline = {name: values[0] for name, values in tune.items()}
    candidates = [space.candidate(point) for point in space.grid()]
    candidates.sort(key=lambda candidate: candidate.params != baseline)

    def score(candidate: Candidate) -> float | None:
        try:
            engine.launch(config.launch(candidate), seed=0)
            levels = engine.measure(config.benchmark.runs[0], seed=0).levels
        except StepFailed:
            return None
        return summarize(levels, config.slo).goodput or None

    rows = [Row(i, candidate.params, score(candidate)) for i, candidate in enumerate(candidates)]
    return Table(list(tune), rows, [])
