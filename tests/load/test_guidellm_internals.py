"""Another release of GuideLLM, or one whose insides have moved, is refused aloud."""

import importlib.metadata
import os
import tomllib

import pytest
from guidellm.backends.openai.http import OpenAIHTTPBackend
from guidellm.benchmark.profiles import sweep

from optiserve.load.guidellm.internals import check_internals
from optiserve.records.errors import InputError, OptiserveError
from tests.engines.vllm.rig import rig, study_of
from tests.load.driver import Driver, serve, workload
from tests.studies import ROOT


def test_the_installed_release_is_the_pinned_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"guidellm=={importlib.metadata.version('guidellm')}" in project["dependencies"]


def test_another_release_is_refused_before_any_launch(standin, tmp_path, monkeypatch):
    record = tmp_path / "guidellm-0.8.7.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: guidellm\nVersion: 0.8.7\n")
    monkeypatch.syspath_prepend(tmp_path)
    with (
        rig(study_of(standin, benchmark={"engine": "guidellm"})) as made,
        pytest.raises(InputError, match=r"GuideLLM 0\.8\.7 is installed.*\n.*guidellm==0\.8\.1"),
    ):
        made.engine.prepare()
    with rig(study_of(standin, benchmark={"engine": "vllm"})) as made:
        assert made.engine.prepare().versions["guidellm"] == "0.8.7"


@pytest.mark.parametrize(
    ("owner", "method"),
    [(OpenAIHTTPBackend, "_aiter_lines"), (OpenAIHTTPBackend, "process_startup")],
)
def test_a_method_that_is_gone(monkeypatch, owner, method):
    monkeypatch.delattr(owner, method)
    with pytest.raises(OptiserveError, match=method):
        check_internals()


def test_a_reworded_error(monkeypatch, tmp_path):
    (tmp_path / "sweep.py").write_text('raise RuntimeError("The sweep has no rates.")\n')
    monkeypatch.setattr(sweep, "__file__", str(tmp_path / "sweep.py"))
    with pytest.raises(OptiserveError, match="no longer holds `Invalid rates in sweep`"):
        check_internals()


@pytest.mark.slow
def test_a_changed_guidellm_sends_no_load_and_ends_the_study(standin, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if any('guidellm.child' in word for word in sys.orig_argv):\n"
        "    from guidellm.scheduler import WorkerProcessGroup\n"
        "    del WorkerProcessGroup.request_updates\n"
    )
    with (
        Driver("guidellm", standin, {**os.environ, "PYTHONPATH": str(tmp_path)}) as driver,
        serve(standin) as url,
        pytest.raises(OptiserveError, match=r"request_updates is gone.\nRun `pip install"),
    ):
        driver.run(url, workload())
    assert standin.requests() == []
