import json
import os

import pytest

from tests.report.runs import small_run
from tests.studies import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_notebooks_are_committed_without_outputs():
    assert len(NOTEBOOKS) == 3
    for path in NOTEBOOKS:
        assert not any(cell.get("outputs") for cell in json.loads(path.read_text())["cells"])


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    """With no second run named, the comparison calls `run_study` inside its kernel."""
    import nbformat
    from nbclient import NotebookClient

    workload = {"load": "capacity", "requests": 200}
    stored = small_run(tmp_path, workload=workload, slo={"ttft": "300ms"}, benchmark={"repeats": 1})
    notebook = nbformat.read(path, as_version=4)
    environment = {**os.environ, "OPTISERVE_RUN": str(stored.layout.folder)}
    environment |= {"OPTISERVE_OTHER_RUN": "", "PLOTLY_RENDERER": "plotly_mimetype"}
    where = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=280, startup_timeout=120, resources=where).execute(
        env=environment
    )

    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    plots = [data[kind] for data in outputs for kind in data if "plotly" in kind]
    assert plots
    assert all(plot["data"] for plot in plots)
    assert any("simulated, completed" in data.get("text/plain", "") for data in outputs)
