"""A study that is stopped between its verdict and its report loses no launch."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import optiserve
from tests.compatibility.in_process import workers_in_process
from tests.compatibility.observed import command
from tests.studies import (
    ROOT,
    latest,
    local_pool,
    merged,
    result_of,
    simulated_study,
    write_study,
)
from tests.study.watch import Halted, Watch


@pytest.fixture
def study(tmp_path):
    with workers_in_process():
        yield simulated_study(
            tmp_path,
            workload={"requests": 32},
            tune={"max-num-seqs": [32]},
            benchmark={"repeats": 1},
        )


def has_verdict(study):
    state = latest(study) / "run.json"
    return state.exists() and json.loads(state.read_text())["verdict"] is not None


def fault_after_verdict(study, name, fault):
    """A context in which writing this file of the run meets a full disk, or Ctrl-C."""
    real_open = Path.open

    def faulty_open(path, *arguments, **options):
        if path.name == f".{name}.partial" and has_verdict(study):
            if fault == "ctrl-c":
                signal.raise_signal(signal.SIGINT)
            path = Path("/dev/full")
        return real_open(path, *arguments, **options)

    return mock.patch.object(Path, "open", faulty_open)


def assert_finished_with_no_launch(study, file):
    folder, watch = latest(study).resolve(), Watch()
    run = optiserve.run_study(file, observer=watch)
    assert (watch.launched, run.folder) == ([], folder)
    assert run.verdict.outcome == result_of(study)["verdict"]["outcome"] == "better"
    assert run.verdict.summary == run.optuna_study.user_attrs["verdict"]
    assert run.verdict.summary in (folder / "report.html").read_text()
    assert len((folder / "results.csv").read_text().splitlines()) == 1 + len(run.repeats)


@pytest.mark.parametrize(
    ("name", "fault", "status"),
    [
        ("report.html", "full", 1),
        ("report.html", "ctrl-c", 130),
        pytest.param("result.json", "full", 1, marks=pytest.mark.slow),
    ],
)
def test_the_same_command_writes_what_is_left(study, tmp_path, name, fault, status):
    file = write_study(tmp_path, study)
    # An earlier stop leaves a report, which must not pass for the final one.
    with pytest.raises(Halted):
        optiserve.run_study(file, observer=Watch(halt=2))
    with fault_after_verdict(study, name, fault):
        done = command("study", file)
    assert done.status == status
    assert "same command" in done.stderr
    assert_finished_with_no_launch(study, file)


@pytest.mark.slow
def test_ctrl_c_while_the_workers_end_loses_no_launch_and_a_later_study_is_new(study, tmp_path):
    @contextlib.contextmanager
    def slow_to_end(config, slots, factory):
        with local_pool(config, slots, factory) as workers:
            yield workers
        signal.raise_signal(signal.SIGINT)

    file = write_study(tmp_path, study)
    with mock.patch("optiserve.study.session.local_workers", slow_to_end):
        assert command("study", file).status == 130
    assert_finished_with_no_launch(study, file)
    with pytest.raises(Halted):
        optiserve.run_study(file, observer=Watch(halt=1))
    assert not has_verdict(study)


@pytest.mark.slow
def test_a_study_with_another_seed_gets_the_old_report_and_then_a_run_of_its_own(study, tmp_path):
    with fault_after_verdict(study, "report.html", "full"):
        assert command("study", write_study(tmp_path, study)).status == 1
    first = latest(study).resolve()
    run = optiserve.run_study(write_study(tmp_path, merged(study, {"experiment": {"seed": 2}})))
    assert run.folder != first
    assert (first / "report.html").exists()


KILLED_IN_THE_REPORT = """
import os, signal, sys
import optiserve, optiserve.report.html
from tests.compatibility.in_process import workers_in_process

optiserve.report.html.render_report = lambda stored: os.kill(os.getpid(), signal.SIGKILL)
with workers_in_process():
    optiserve.run_study(sys.argv[1])
"""


@pytest.mark.slow
def test_sigkill_in_the_report_loses_no_launch(study, tmp_path):
    file = write_study(tmp_path, study)
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_REPORT, file], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert_finished_with_no_launch(study, file)
