"""`validate` and `init`, the shipped studies, and the reference of keys."""

import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from optiserve.cli.init import init
from optiserve.cli.validate import validate
from optiserve.config.fields import Section
from optiserve.config.loading import SECTIONS
from optiserve.config.study import StudyConfig
from optiserve.config.workload import Pacing, Requests, TrafficClass, Workload
from optiserve.records.errors import InputError
from optiserve.study.loading import load_config
from tests.config.files import write
from tests.standin.harness import StandIn

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """No vLLM, no GPU and no Hub, whatever the machine has."""
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    for name, value in {"PATH": "", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OPTISERVE_CACHE_DIR", str(tmp_path / "cache"))


PYTHON = sys.executable


def validated(path, capsys):
    validate(path, as_json=True)
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("path", sorted((ROOT / "studies").glob("*.yaml")), ids=lambda p: p.stem)
def test_a_shipped_study_is_valid_and_has_something_to_search(path, capsys, tmp_path):
    found = validated(path, capsys)
    assert 1 < found["trials"] <= found["space_size"]
    assert found["commands"][0]["label"] == "baseline"
    assert load_config(path).notices == ()
    assert not (tmp_path / "runs").exists()


def test_a_missing_vllm_or_gpu_is_a_notice_and_no_secret_is_shown(tmp_path, capsys):
    text = """
        server: {model: org/model, api-key: hush-hush}
        tune: {enforce-eager: [true, false]}
        workload: {prompt_tokens: 64, output_tokens: 16, load: {rate: 2}}
        benchmark: {engine: vllm}
    """
    validate(write(tmp_path, text))
    shown = capsys.readouterr().out
    assert "`vllm` was not found" in shown and "No GPU was found" in shown
    assert "--no-enforce-eager" in shown and "--request-rate 2.0" in shown
    assert "2 of 2 candidates" in shown and "hush" not in shown


def test_a_flag_that_the_installed_vllm_lacks_is_a_notice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.executable", PYTHON)
    standin = StandIn(tmp_path)
    execution = json.dumps({"vllm_command": standin.command})
    text = f"tune:\n  max-num-sequences: [1, 2]\nexecution: {execution}"
    notices = validated(write(tmp_path, text), capsys)["notices"]
    assert any(re.search(r"chat.yaml:2: .*Did you mean --max-num-seqs\?", each) for each in notices)
    assert standin.launches() == []


def test_validating_a_trillion_points_loads_nothing_heavy(tmp_path):
    ranges = ", ".join(f"flag-{n}: {{min: 1, max: 1000, step: 1}}" for n in range(4))
    path = write(tmp_path, f"tune: {{{ranges}}}\noptimization: {{trials: 5}}")
    argv = [PYTHON, "-X", "importtime", "-m", "optiserve", "validate", path, "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["space_size"] == 10**12
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "optuna", "pandas", "scipy"}


def test_init_writes_the_planners_settings_and_space_with_reasons(tmp_path):
    path = tmp_path / "big.yaml"
    init(path, model="Qwen/Qwen3-32B", gpu="l40s", prompt_tokens=2000)
    config, lines = load_config(path), path.read_text().splitlines()
    assert config.server["tensor-parallel-size"] == 2
    assert config.benchmark.runs[0].workload.prompt_tokens == 2000
    assert "max-num-batched-tokens" in config.tune
    for name in (*config.server, *config.tune):
        at = next(n for n, line in enumerate(lines) if line.startswith(f"  {name}:"))
        assert lines[at - 1].startswith("  # ")


def test_init_without_a_card_leaves_the_space_to_the_study(tmp_path, capsys):
    init(model="Qwen/Qwen3-8B")
    shown = capsys.readouterr()
    (tmp_path / "s.yaml").write_text(shown.out)
    assert load_config(tmp_path / "s.yaml").auto_tune
    assert "--gpu NAME" in shown.err


def test_init_replaces_a_file_only_when_forced(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("mine")
    with pytest.raises(InputError, match="--force"):
        init(path, source="vllm serve org/model")
    assert path.read_text() == "mine"
    init(path, source="vllm serve org/model", force=True)
    assert load_config(path).model == "org/model"


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def keys_of(model, place):
    for key in model.written_keys():
        yield f"{place}.{key}"
        field = model.model_fields.get(key)
        for inner in sections_in(field.annotation) if field and key != "workload" else ():
            yield from keys_of(inner, f"{place}.{key}")


def test_the_reference_has_every_key_and_no_other():
    fields = StudyConfig.model_fields
    models = {name: fields[name].annotation for name in SECTIONS & fields.keys() - {"tune_env"}}
    keys = {
        re.sub(rf"^benchmark\.runs\.(?={'|'.join(Workload.model_fields)})", "workload.", key)
        for name, annotation in models.items()
        for model in sections_in(annotation)
        for key in keys_of(model, name)
    }
    keys |= {f"workload.load.{key}" for key in Pacing.model_fields}
    keys |= {
        f"workload.mix.{key}" for key in TrafficClass.model_fields.keys() - Requests.model_fields
    }
    keys |= {"server.model", "server.config"}
    page = (ROOT / "docs/study-file.md").read_text()
    documented = set()
    for cell in re.findall(r"(?m)^\| (`[^|]+) \|", page):
        first, *siblings = (re.sub(r"\[\]|\.FLAG", "", key) for key in re.findall("`(.*?)`", cell))
        documented |= {first, *(first.rpartition(".")[0] + key for key in siblings)}
    parents = {key.rpartition(".")[0] for key in keys}
    assert keys - parents - documented == set()
    assert documented - keys == SECTIONS
