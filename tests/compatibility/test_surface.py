"""A program that was written against a release keeps working."""

import contextlib
import os
import signal
import time
from pathlib import Path

import plotly.graph_objects as go
import pytest

import optiserve
from optiserve.report import figures
from optiserve.study.observer import Observer
from tests.compatibility import observed, usage
from tests.compatibility.in_process import workers_in_process


@pytest.fixture
def files(tmp_path):
    usage.write_files(tmp_path)
    with contextlib.chdir(tmp_path), workers_in_process():
        yield


def test_functions_keep_their_parameters_and_gain_only_optional_ones(recorded):
    assert all(hasattr(optiserve, name) for name in recorded["names"])
    today = observed.signatures()
    for name, parameters in recorded["signatures"].items():
        assert today[name][: len(parameters)] == parameters
        assert all(default for _, _, default in today[name][len(parameters) :]), name


def test_every_option_is_still_there_and_is_called_below(recorded):
    today = observed.options()
    for name, options in recorded["options"].items():
        assert set(today[name]) >= set(options), name
        lines = [usage.words(line) for line in recorded["calls"] if line.startswith(name)]
        assert {word for line in lines for word in line} >= set(options), name


def test_commands_keep_their_exit_statuses_fields_and_columns(recorded, files):
    for line, seen in recorded["calls"].items():
        today = observed.call(line)
        assert today["status"] == seen["status"], line
        fields = today.get("fields", [])
        # A field that was null or empty may now hold a value.
        kept = {*fields, *(field.partition(":")[0].removesuffix("[]") for field in fields)}
        assert set(seen.get("fields", [])) - kept == set(), line


def test_every_study_key_means_what_it_did(recorded, files):
    for name, values in recorded["studies"].items():
        today = observed.study_values(name)
        assert {path: today.get(path) for path in values} == values, name


def test_a_program_runs_interrupts_and_resumes_a_study(files):
    class CtrlC(Observer):
        def started(self, worker, trial):
            if trial.number == 2:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.3)  # a simulated trial would be over before the signal is handled

    config = optiserve.load_config(path=Path("quick.yaml"))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optiserve.run_study(config=config, new=True, observer=CtrlC())
    finally:
        signal.signal(signal.SIGINT, handler)
    stopped = optiserve.load_run(folder="runs/quick")
    assert (stopped.status, stopped.verdict.outcome) == ("interrupted", "no_result")

    run = optiserve.run_study("quick.yaml", resume=stopped.folder)
    assert (run.folder, run.status, run.verdict.outcome) == (stopped.folder, "completed", "better")
    best = run.trials.nlargest(1, "score").iloc[0]
    assert (best.trial, best["tune.max-num-seqs"]) == (run.verdict.winner, 16)
    assert run.optuna_study.best_trial.number == run.verdict.winner


def test_every_figure_is_drawn(release, tmp_path):
    for name in ("capacity", "real"):
        observed.unpack(release / f"{name}.tar.xz", tmp_path / name)
    capacity, run = (optiserve.load_run(each) for each in sorted(tmp_path.glob("*/runs/chat")))
    drawn = [
        figures.history(run),
        figures.importance(run),
        figures.load_curve(capacity, metric="tpot", benchmark=None),
        figures.front(run, latency="ttft", benchmark=run.config.benchmark.runs[0].name),
        figures.finalists(run),
        figures.time_spent(run),
    ]
    assert all(isinstance(figure, go.Figure) and figure.data for figure in drawn)
    assert figures.objective_front(run).data == ()


def test_bad_input_is_an_input_error(files):
    for load, name in ((optiserve.load_config, "misspelt.yaml"), (optiserve.load_run, "earlier")):
        with pytest.raises(optiserve.InputError, match=name) as caught:
            load(name)
        assert isinstance(caught.value, optiserve.OptiserveError)
