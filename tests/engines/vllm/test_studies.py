"""What a study makes of a server that is not as it was asked to be, or of a broken machine."""

import json
from dataclasses import replace

import pytest

from optiserve.records.errors import OptiserveError
from optiserve.report.diagnosis import diagnose
from optiserve.report.notices import describe
from optiserve.store.stored import read_run
from tests import recorded
from tests.report.runs import command, rewrite
from tests.studies import latest, result_of, run_here, standin_study

ONE_TRIAL = {"max-num-seqs": {"values": [8]}}


def wrapped(standin, folder, edit):
    """A wrapper that passes its arguments through a sed expression."""
    wrapper = folder / "wrapper"
    wrapper.write_text(f"#!/bin/sh\nexec {standin.program} $(echo \"$@\" | sed -e '{edit}')\n")
    wrapper.chmod(0o755)
    return {"vllm_command": [str(wrapper)]}


def test_false_turns_a_feature_off_in_the_server_and_in_the_export(tmp_path, standin):
    tune = {"enable-prefix-caching": [False], "disable-chunked-prefill": [True]}
    study = standin_study(tmp_path, standin, tune=tune)
    baseline, trial = run_here(study).searched
    assert (baseline.server.prefix_caching, trial.server.prefix_caching) == (True, False)
    assert standin.launches()[1]["flags"]["enable-chunked-prefill"] is False
    exported = command("export", latest(study), "--trial", 1).stdout
    assert "--no-enable-chunked-prefill --no-enable-prefix-caching" in exported


@pytest.mark.parametrize(
    ("tune", "edit", "words"),
    [
        (
            {"enable-prefix-caching": [False]},
            "s/--no-enable-prefix-caching//",
            "--enable-prefix-caching was set to false, but the server reports true",
        ),
        (
            {"max-num-seqs": [8, 9]},
            "s/seqs [89]/seqs 2/",
            "--max-num-seqs was set to [89], but the server reports 2",
        ),
    ],
)
def test_a_server_with_other_settings_stops_the_study(tmp_path, standin, tune, edit, words):
    study = standin_study(tmp_path, standin, tune=tune, execution=wrapped(standin, tmp_path, edit))
    with pytest.raises(OptiserveError, match=words):
        run_here(study)
    result = result_of(study)
    assert (result["status"], result["trials"]) == ("failed", [])
    assert result["baseline"]["state"] == "complete"
    assert "wrapper" in result["verdict"]["summary"]
    assert len(standin.launches()) == 2
    assert len(standin.events("bench")) == 1


@pytest.mark.parametrize(
    ("line", "launches", "remedy"),
    [
        (
            "AssertionError: Error in memory profiling. Initial free memory 70.1 GiB",
            2,
            "nvidia-smi",
        ),
        ("Error while creating shared memory segment /dev/shm/nccl-a1 (size 7340384)", 1, "--ipc"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC", 1, "Install a C"),
        ("RuntimeError: cudaGetDeviceCount() Error 802: system not yet initialized", 2, "fabric"),
        ("RuntimeError: Error 803: system has unsupported display driver", 1, "Reboot"),
    ],
)
def test_a_machines_fault_is_not_held_against_the_settings(
    tmp_path, standin, line, launches, remedy
):
    study = standin_study(
        tmp_path,
        standin,
        f"crash={line}",
        tune=None,
        execution={"retry": {"max_attempts": 2}},
    )
    run_here(study)
    baseline = result_of(study)["baseline"]
    assert (baseline["state"], len(standin.launches())) == ("failed", launches)
    assert line in baseline["reason"]
    assert remedy in baseline["reason"]


def test_kernels_that_are_off_are_named_in_the_result_the_report_and_the_export(tmp_path, standin):
    (tmp_path / "says").write_text(recorded.text("official", "kernels-off.log") + "\n")
    env = {"STANDIN_SAYS": str(tmp_path / "says")}
    study = standin_study(tmp_path, standin, tune=ONE_TRIAL, env=env)
    run_here(study)
    warnings = json.dumps(result_of(study)["baseline"]["warnings"])
    assert "FlashInfer kernels are disabled" in warnings
    assert "DeepGEMM kernels are disabled" in warnings
    assert "vllm download-kernels" in command("export", latest(study), "--format", "docker").stderr
    command("report", latest(study))
    page = read_run(latest(study)).layout.report.read_text()
    assert "vLLM ran without some of its kernels</" in page


def test_a_run_whose_servers_never_got_a_switch_says_so_and_exports_it(tmp_path, standin):
    """It is rewritten into what format 1 first stored for vLLM 0.35."""
    study = standin_study(tmp_path, standin, tune={"enable-prefix-caching": [False]})
    run = run_here(study)
    assert "unsent" not in [finding.kind for finding in diagnose(run)]

    def without_flag(result):
        words = [word for word in result.server.command if word != "--no-enable-prefix-caching"]
        return replace(result, server=replace(result.server, command=words))

    switch = {"name": "enable-prefix-caching", "takes": "nothing", "negative": False}
    flags = {"enable-prefix-caching": switch, "disable-prefix-caching": switch}
    run.layout.vllm_flags.write_text(json.dumps({"flags": flags}))
    assert "unsent" in [finding.kind for finding in diagnose(rewrite(run, without_flag))]
    exported = command("export", latest(study), "--trial", 1)
    assert "--no-enable-prefix-caching" in exported.stdout
    assert "without --no-enable-prefix-caching" in exported.stderr


@pytest.mark.parametrize("place", ["server", "tune"])
def test_a_block_size_that_vllm_raises_is_a_warning_unless_it_is_tuned(tmp_path, standin, place):
    env = {"STANDIN_SMALLEST_BLOCK": "528"}
    sections = {"tune": None, place: {"block-size": 32 if place == "server" else [32]}}
    study = standin_study(tmp_path, standin, env=env, **sections)
    words = "--block-size was set to 32, but vLLM changed it to 528."
    if place == "tune":
        with pytest.raises(OptiserveError, match=words):
            run_here(study)
    else:
        assert list(map(describe, run_here(study).baseline.warnings)) == [words]
