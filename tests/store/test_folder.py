import csv
import io
import json
from dataclasses import replace

import pytest

from optiserve.records.candidate import Candidate
from optiserve.records.trial import Trial, TrialResult
from optiserve.scoring.metrics import summarize
from optiserve.store.files import read_record, write_record
from optiserve.store.tables import results_csv
from tests.scoring.samples import launch
from tests.studies import run_here, run_simulated, standin_study


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_simulated(tmp_path_factory.mktemp("runs"))


def test_result_json_has_the_documented_fields(run):
    result = json.loads(run.layout.result.read_text())
    head = {key: result[key] for key in ("format_version", "status", "engine", "objective")}
    assert head == {
        "format_version": 1,
        "status": "completed",
        "engine": "simulated",
        "objective": "goodput",
    }
    fields = {"number", "params", "env", "state", "reason", "score", "scores", "worker", "devices"}
    assert all(
        fields <= set(t) for t in [result["baseline"], *result["trials"], *result["finalists"]]
    )
    assert [t["params"]["max-num-seqs"] for t in result["trials"]] == [4, 16, 32]
    assert (result["verdict"]["outcome"], result["verdict"]["winner"]) == ("better", 3)
    assert len(result["verdict"]["gain_interval"]) == 2
    assert (run.layout.folder.parent / "latest").resolve() == run.layout.folder


def test_results_csv_has_a_row_a_repeat_with_its_own_metrics(run):
    rows = list(csv.DictReader(io.StringIO(run.layout.table.read_text())))
    scores = [score for result in (*run.searched, *run.reruns) for score in result.scores]
    assert [float(row["goodput"]) for row in rows] == scores
    assert len(set(scores)) == len(scores)
    assert {row["engine"] for row in rows} == {"simulated"}


def test_stored_requests_give_the_stored_metrics(run):
    for result in (run.searched[1], run.reruns[-1]):
        repeat = result.repeats[-1]
        assert summarize(run.levels(result, repeat), run.config.slo) == repeat.levels[0].metrics


def test_a_users_text_is_no_formula_in_a_spreadsheet():
    candidate = Candidate({"chat-template": '=HYPERLINK("x"),\n+1', "seed": -1})
    result = replace(launch(1), trial=Trial(1, candidate))
    (row,) = csv.DictReader(io.StringIO(results_csv([result], "vllm")))
    assert (row["tune.chat-template"], row["tune.seed"]) == ('\'=HYPERLINK("x"),\n+1', "-1")


def test_values_come_back_exactly(tmp_path):
    params = {"a": 1, "b": 1.0, "c": True, "d": "1", "e": 0.85, "f": None, "g": {"é": [1]}}
    write_record(tmp_path / "trial.json", TrialResult(Trial(1, Candidate(params))))
    assert read_record(tmp_path / "trial.json", TrialResult).candidate.key == Candidate(params).key


def test_no_stored_file_holds_a_secret(tmp_path, standin):
    key, token = "sk-very-secret-key", "hf_very_secret_token"
    study = standin_study(tmp_path, standin, server={"api-key": key}, env={"HF_TOKEN": token})
    run = run_here(study)
    assert [result.state for result in run.searched] == ["complete"] * 3
    files = [path for path in run.layout.folder.rglob("*") if path.is_file()]
    assert {"server.log", "command.txt", "study.db"} <= {path.name for path in files}
    leaks = [path for path in files for s in (key, token) if s.encode() in path.read_bytes()]
    assert leaks == []
