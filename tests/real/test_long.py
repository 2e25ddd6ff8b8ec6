"""Checks on real vLLM that take many minutes, or whose timings need an idle machine."""

import os
import shlex

import pytest

from optiserve.engines.vllm.download import DownloadSpec, fetch
from optiserve.report.notices import describe
from optiserve.scoring.quality import check_output
from optiserve.store.stored import read_run
from tests.network_trace import outside, traced_addresses
from tests.real.servers import serving
from tests.real.studies import MODEL, real_study, run_real
from tests.studies import latest, optiserve, result_of, run_program, write_study

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]

LENGTHS = {"prompt_tokens": 16, "output_tokens": 4}
SLO = {"ttft": "1s", "tpot": "400ms"}


def test_a_study_on_real_vllm_reaches_only_loopback(tmp_path):
    fetch(DownloadSpec(repository=MODEL, revision=None, cache_dir=None, load_format="auto"))
    study = real_study(tmp_path, baseline={"enabled": False})
    addresses = traced_addresses(optiserve("study", write_study(tmp_path, study)), tmp_path, 900)
    print({address: len(calls) for address, calls in addresses.items()})
    assert result_of(study)["trials"][0]["state"] == "complete"
    assert outside(addresses) == {}


def test_a_found_capacity_holds_at_085_times_and_not_at_15_times(tmp_path):
    study = real_study(
        tmp_path,
        workload={**LENGTHS, "requests": 100, "load": "capacity"},
        slo=SLO,
        tune="auto",
        optimization={"trials": 1},
    )
    run = run_real(tmp_path, study)
    assert sum(result.launched for result in run.searched) == 2
    (capacity,) = run.baseline.capacity.values()

    runs = [
        {"name": name, "workload": {**LENGTHS, "requests": 200, "load": {"rate": x * capacity}}}
        for name, x in (("under", 0.85), ("over", 1.5))
    ]
    check = real_study(
        tmp_path / "check",
        experiment={"seed": 2},
        workload=None,
        benchmark={"runs": runs},
        slo=SLO,
        tune=None,
    )
    run_program("study", write_study(tmp_path, check), timeout=900)
    under, over = (read_run(latest(check)).baseline.metrics[run["name"]] for run in runs)
    print(f"{capacity:.3g} req/s: {under.attainment:.1%} at 0.85x, {over.attainment:.1%} at 1.5x")
    assert under.attainment >= 0.95 > over.attainment


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """`safetensors` is what `auto` loads, so that finalist is the baseline under another name."""
    folder = tmp_path_factory.mktemp("quality")
    prompts = ["The capital of France is", "def add(a, b):", "Water boils at", "One, two, three,"]
    study = real_study(
        folder,
        server={"max-model-len": 512},
        tune={"load-format": {"values": ["safetensors", "dummy"]}},
        quality={"prompts": prompts, "max_tokens": 12},
        analysis={"finalist_validation": {"rounds": 1}, "drift_threshold": 10},
    )
    return run_real(folder, study)


def test_the_output_check_passes_the_same_weights_and_fails_random_ones(checked):
    launches = {r.candidate.params.get("load-format"): [r] for r in checked.reruns}
    same, damaged = (check_output(launches[None], launches[n]) for n in ("safetensors", "dummy"))
    print(same, damaged, sep="\n")
    assert same.passed
    assert not damaged.passed
    verdict = checked.state.verdict
    assert verdict.winner != launches["dummy"][0].number
    assert any("failed the output check" in note for note in verdict.worded(describe).notes)


@pytest.mark.parametrize("form", ["command", "vllm-config"])
def test_an_export_starts_a_server_with_its_trials_settings(checked, form, tmp_path):
    done = run_program("export", checked.layout.folder, "--format", form, "--trial", 1)
    assert done.returncode == 0, done.stderr
    line = done.stdout.strip()
    if form == "vllm-config":
        path = tmp_path / "vllm.yaml"
        path.write_text(done.stdout)
        line = f"VLLM_CPU_KVCACHE_SPACE=1 vllm serve --config {shlex.quote(str(path))}"
    with serving(line, {**os.environ, "HF_HUB_OFFLINE": "1"}) as server:
        models = server.http.get("/v1/models").json()
    assert models["data"][0]["max_model_len"] == 512
    assert any("'load_format': 'safetensors'" in entry for entry in server.log)
