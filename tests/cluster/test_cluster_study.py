"""A whole study, as a program, over two Ray nodes and a PostgreSQL server."""

import os
import subprocess

import optuna
import pytest

from tests.cluster.postgres import postgres
from tests.cluster.ray_cluster import ray_cluster
from tests.studies import latest, optiserve, result_of, standin_study, write_study

PASSWORD = "c0rrect-horse-battery"
SEATS = [1, 2, 3, 6, 8]


@pytest.mark.slow
def test_a_study_that_loses_a_node_midway_ends_complete(standin, tmp_path):
    with postgres(PASSWORD) as url, ray_cluster(head=(1, "L4"), doomed=(1, "L4")) as cluster:
        study = standin_study(
            tmp_path,
            standin,
            "slow_start once if STANDIN_NODE=doomed and launch>1",
            tune={"max-num-seqs": {"values": SEATS}},
            optimization={"storage": url},
            analysis={"finalist_validation": {"top_k": 1, "rounds": 2}},
            execution={"mode": "cluster", "address": cluster.address},
        )
        with subprocess.Popen(
            optiserve("study", write_study(tmp_path, study)),
            env={**os.environ, "RAY_AUTH_TOKEN": cluster.token},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as driver:
            try:
                held = standin.wait_for("fault", timeout=200)["pid"]
                cluster.kill_node("doomed")
                output = driver.communicate()[0]
            finally:
                driver.kill()
        assert driver.returncode == 0, output
        assert standin.survivors(within=20) == []
        storage = optuna.storages.RDBStorage(url.replace("postgresql:", "postgresql+psycopg:"))
        (name,) = optuna.get_all_study_names(storage)
        stored = optuna.load_study(study_name=name, storage=storage).trials
        storage.engine.dispose()

    result = result_of(study)
    assert result["status"] == "completed"
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * len(SEATS)
    assert sorted(trial["params"]["max-num-seqs"] for trial in result["trials"]) == SEATS
    assert [trial.state.name for trial in stored] == ["COMPLETE"] * (1 + len(SEATS))
    (lost,) = [launch for launch in standin.launches() if launch["pid"] == held]
    seats = lost["flags"]["max-num-seqs"]
    attempts = [each for each in standin.launches() if each["flags"].get("max-num-seqs") == seats]
    assert [launch["env"]["STANDIN_NODE"] for launch in attempts[:2]] == ["doomed", "head"]
    assert "(raylet)" not in output
    files = [path.read_bytes() for path in latest(study).resolve().rglob("*") if path.is_file()]
    for secret in (PASSWORD, cluster.token):
        assert not any(secret.encode() in text for text in (*files, output.encode()))
