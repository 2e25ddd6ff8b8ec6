import contextlib
import functools
import re
import signal
import socket
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

import optiserve
from optiserve.records.errors import InputError
from optiserve.report.dashboard import dashboard_server
from optiserve.store.stored import read_run
from optiserve.study.observer import Observer
from tests import studies
from tests.report.runs import ONCE, command, quick_run
from tests.studies import folder_of


def api(url, path=""):
    """The study behind the dashboard's page, or something else on its server."""
    address = url.replace("/dashboard/", "/api/")
    response = httpx.get(httpx.URL(address).join(path), trust_env=False, timeout=60)
    return response.raise_for_status()


@contextlib.contextmanager
def serving(folder, storage=None):
    with dashboard_server(read_run(folder), 0, storage) as (server, url):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()


@pytest.mark.slow
def test_the_program_serves_trials_and_artifacts_on_loopback(copied):
    argv = studies.optiserve("dashboard", copied.layout.folder, "--port", 0)
    # A shell's background job, which pytest may be, passes on a SIGINT that is ignored.
    hears = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, preexec_fn=hears) as program:
        try:
            url = re.search(r"http://\S+", program.stdout.readline())[0]
            study = api(url).json()
            listening = psutil.Process(program.pid).net_connections()
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            assert study["objective_names"] == ["goodput"]
            assert "Trial 3 is better" in str(study["user_attrs"])
            best = study["trials"][3]
            assert best["values"] == copied.searched[3].values
            assert [(p["name"], p["param_external_value"]) for p in best["params"]] == [
                ("max-num-seqs", "32")
            ]
            (log,) = (each for each in best["artifacts"] if each["filename"] == "server.log")
            path = f"/artifacts/{best['study_id']}/{best['trial_id']}/{log['artifact_id']}"
            written = (folder_of(copied, copied.searched[3]) / "server.log").read_text()
            assert api(url, path).text == written
            assert "Optuna Dashboard" in api(url, "/dashboard").text
            program.send_signal(signal.SIGINT)
            assert program.wait(60) == 130
        finally:
            program.kill()


def test_it_serves_a_study_that_is_still_running(tmp_path):
    states = []

    class Visitor(Observer):
        def started(self, worker, trial):
            if trial.number == 2:
                with serving(tmp_path / "simulated") as url:
                    states.extend(trial["state"] for trial in api(url).json()["trials"])

    studies.run_here(studies.simulated_study(tmp_path, **ONCE), Visitor())
    assert states == ["Complete", "Complete", "Running"]


def test_a_password_that_was_not_stored_is_asked_for(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/shared.db"
    layout = quick_run(tmp_path, optimization={"storage": url}).layout
    redacted = "postgresql://me:<redacted>@localhost/tuning"
    layout.study.write_text(layout.study.read_text().replace(url, redacted))
    with pytest.raises(InputError, match="Set OPTISERVE_STORAGE"):
        command("dashboard", layout.folder)
    assert len(optiserve.load_run(layout.folder).optuna_study.trials) == 4

    monkeypatch.setenv("OPTISERVE_STORAGE", url)
    with serving(layout.folder) as page:
        assert api(page).json()["name"] == f"simulated/{layout.folder.name}"
    with pytest.raises(InputError, match="does not exist"):
        command("dashboard", layout.folder, "--storage", f"sqlite:///{tmp_path}/typo.db")


def test_a_missing_extra_and_a_busy_port_are_told(finished, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        command("dashboard", finished.layout.folder, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "optuna_dashboard", None)
    with pytest.raises(InputError, match="`dashboard` extra"):
        command("dashboard", finished.layout.folder)
