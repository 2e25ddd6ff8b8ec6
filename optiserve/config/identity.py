"""What makes two runs the same study, so that their results may be mixed."""

import hashlib
import json
from pathlib import Path

from optiserve.config.benchmark import DATA_PATH_KEYS
from optiserve.config.dump import config_data
from optiserve.config.study import StudyConfig

_WEIGHTS = {".safetensors", ".bin", ".pt", ".gguf"}


def study_identity(config: StudyConfig) -> dict[str, str]:
    """A digest of each thing whose change makes earlier results incomparable, by its plain name.

    Secrets are left out, so a key may be rotated. So are the budget, the sampler, the analysis
    and the machinery, which change what is measured next but not what was measured.
    """
    data = config_data(config)
    benchmark = data["benchmark"]
    policy = ("repeats", "min_repeats", "warmup_repeats", "max_failure_percentage")
    server = {k: v for k, v in data["server"].items() if k not in ("model", "host", "port")}
    space = {
        f"{place}.{name}": entry if name == "auto" else {**entry, "reason": None}
        for place in ("tune", "tune_env")
        for name, entry in data.get(place, {}).items()
    }
    files = _data_files(config)
    parts = {
        "model": [config.model, _model_files(Path(config.model))],
        "server settings": server,
        "env": data.get("env"),
        "search space": space,
        "workload": [_unplaced(benchmark["runs"], files), [_content(path) for path in files]],
        "slo": data.get("slo"),
        "load generator": benchmark["engine"],
        "objective": [each.model_dump() for each in config.objectives],
        "constraints": data["optimization"].get("constraints"),
        "repeats or failure policy": [benchmark[key] for key in policy],
        "engine": [config.engine.kind, config.engine.gpu],
        "baseline": config.baseline.enabled,
    }
    return {
        name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()
        for name, part in parts.items()
    }


def _model_files(folder: Path) -> list[tuple[str, str | int]]:
    """Weights count by size: reading them would take minutes."""
    if not folder.is_absolute() or not folder.is_dir():
        return []
    return [
        (path.name, _content(path) if path.name == "config.json" else path.stat().st_size)
        for path in sorted(folder.iterdir())
        if path.is_file() and (path.name == "config.json" or path.suffix in _WEIGHTS)
    ]


def _data_files(config: StudyConfig) -> list[Path]:
    names: list[object] = []
    for run in config.benchmark.runs:
        names.append(run.workload and run.workload.dataset)
        names += [options.get(key) for options in (*run.data, run.args) for key in DATA_PATH_KEYS]
    return [Path(name) for name in names if isinstance(name, str) and Path(name).is_file()]


def _unplaced(value: object, files: list[Path]) -> object:
    """With each dataset's folder left out: it counts by its content, and may be moved."""
    if isinstance(value, dict):
        return {key: _unplaced(item, files) for key, item in value.items()}
    if isinstance(value, list):
        return [_unplaced(item, files) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value) in files else value


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
