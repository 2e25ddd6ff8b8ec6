"""What a whole study makes of each fault, with the stand-in server and client as real processes."""

import json
import sqlite3
import threading

import pytest

from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind
from optiserve.store import database
from optiserve.study.loading import parse_config
from optiserve.study.observer import Observer
from tests.studies import folder_of, latest, result_of, run_here, simulated_study, standin_study

ONE_TRIAL = {"max-num-seqs": {"values": [8]}}


def test_fault_05_a_port_race_is_retried_and_scored(tmp_path, standin):
    faults = "address_in_use once if max-num-seqs=8"
    run = run_here(standin_study(tmp_path, standin, faults, tune=ONE_TRIAL))
    trial = run.searched[1]
    assert (trial.state, trial.attempts, run.state.verdict.winner) == ("complete", 2, 1)
    assert "already in use" in (folder_of(run, trial) / "attempt-1/server.log").read_text()


def test_fault_10_out_of_memory_under_load_is_never_recommended(tmp_path, standin):
    faults = "oom_under_load=30 if max-num-seqs=8"
    study = standin_study(tmp_path, standin, faults, tune=ONE_TRIAL, benchmark={"repeats": 2})
    run = run_here(study)
    (trial,) = result_of(study)["trials"]
    assert len(run.searched[1].repeats) == 1
    assert (trial["state"], trial["score"], trial["scores"]) == ("pruned", None, [])
    assert "CUDA out of memory" in trial["reason"]
    assert (run.state.verdict.outcome, run.state.verdict.winner) == ("inconclusive", 0)


def test_fault_11_a_hung_client_is_blamed_and_the_study_goes_on(tmp_path, standin):
    class HangOnce(Observer):
        """The client's environment is the same in every trial, so the test stages it."""

        def started(self, worker, trial):
            program = standin.program.read_text().replace(hang, "")
            staged = program.replace("main()", f"{hang}main()") if trial.number == 1 else program
            standin.program.write_text(staged)

    hang = "os.environ['STANDIN_FAULTS'] = 'hung_bench'\n"
    execution = {"retry": {"max_attempts": 1}}
    study = standin_study(tmp_path, standin, timeouts={"benchmark": 6}, execution=execution)
    run = run_here(study, HangOnce())
    assert [trial.state for trial in run.searched] == ["complete", "failed", "complete"]
    assert run.searched[1].failure.kind is FailureKind.CLIENT_HUNG
    assert standin.events("child")


def test_fault_14_two_errors_in_100_pass_a_2_percent_limit_and_three_do_not(tmp_path, standin):
    faults = "stream_errors=2 if max-num-seqs=8; stream_errors=3 if max-num-seqs=9"
    study = standin_study(
        tmp_path,
        standin,
        faults,
        workload={"requests": 100},
        benchmark={"max_failure_percentage": 2},
        baseline={"enabled": False},
        tune={"max-num-seqs": {"values": [8, 9]}},
    )
    run = run_here(study)
    accepted, pruned = run.searched
    (metrics,) = accepted.metrics.values()
    assert (accepted.state, metrics.failed) == ("complete", 2)
    assert accepted.score == pytest.approx(98 / metrics.seconds)
    assert (pruned.failure.kind, pruned.score) == (FailureKind.FAILED_REQUESTS, None)
    (failed,) = folder_of(run, pruned).rglob("failed_requests.json")
    assert len(json.loads(failed.read_text())) == 3


def test_fault_17_every_request_fails_and_the_client_exits_0(tmp_path, standin):
    study = standin_study(
        tmp_path,
        standin,
        "fail_requests if max-num-seqs=8",
        tune=ONE_TRIAL,
        benchmark={"accept_any_request_failures": True},
    )
    trial = run_here(study).searched[1]
    assert (trial.state, trial.score) == ("pruned", None)
    assert "16 of 16 requests failed" in trial.failure.message


def test_fault_19_a_flag_that_vllm_lacks_stops_the_study_before_anything_exists(tmp_path, standin):
    study = standin_study(tmp_path, standin, server={"max-num-sequences": 4})
    with pytest.raises(InputError, match=r"(?s)max-num-sequences.*max-num-seqs"):
        run_here(study)
    assert standin.launches() == []
    assert not latest(study).parent.exists()


def test_fault_23_one_reason_for_every_launch_stops_the_study_early(tmp_path, standin):
    faults = "crash=RuntimeError: libcudart is missing"
    tune = {"max-num-seqs": {"min": 5, "max": 54, "step": 1}}
    run = run_here(standin_study(tmp_path, standin, faults, tune=tune))
    assert len(standin.launches()) == 4
    assert (run.state.status, run.state.verdict.winner) == ("failed", None)
    assert "libcudart is missing" in run.state.verdict.summary
    assert "--max-num-seqs 5" in (folder_of(run, run.searched[1]) / "server.log").read_text()


class LockDatabase(Observer):
    """Holds SQLite's write lock from another connection when the first tuned trial ends."""

    def __init__(self, seconds):
        self.seconds = seconds

    def opened(self, config, folder, finished_trials):
        self.path = folder / "study.db"

    def finished(self, result):
        if result.number == 1 and result.trial.round is None:
            connection = sqlite3.connect(self.path, check_same_thread=False)
            connection.execute("BEGIN EXCLUSIVE")
            self.release = threading.Timer(self.seconds, connection.close)
            self.release.start()


def optuna_states(study):
    with database.open_study(
        parse_config(study), run_here(study, resume=latest(study)).layout
    ) as s:
        return [trial.state.name for trial in s.trials]


@pytest.mark.slow
def test_fault_25_a_database_locked_for_10_seconds_loses_nothing(tmp_path):
    study = simulated_study(tmp_path)
    assert run_here(study, LockDatabase(10)).state.verdict.outcome == "better"
    assert optuna_states(study) == ["COMPLETE"] * 4


def test_fault_25_a_second_driver_is_refused(tmp_path):
    class SecondDriver(Observer):
        def opened(self, config, folder, finished_trials):
            with pytest.raises(InputError, match=r"Another optiserve \(process \d+\) is running"):
                run_here(study)
            refusals.append(folder)

    study, refusals = simulated_study(tmp_path), []
    assert [run_here(study, SecondDriver()).layout.folder] == refusals
