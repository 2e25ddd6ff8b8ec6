"""The demo's promise: against vLLM's defaults, tuning finds a real gain."""

import pytest
import yaml

from tests.studies import ROOT, run_here


@pytest.mark.slow
def test_the_demo_runs_30_trials_on_two_workers_and_beats_the_defaults(tmp_path):
    study = yaml.safe_load((ROOT / "studies" / "demo.yaml").read_text())
    study["experiment"]["output_dir"] = str(tmp_path)

    run = run_here(study)

    tuned = [result for result in run.searched if result.launched and not result.trial.is_baseline]
    assert len(tuned) == 30
    assert len({result.worker for result in tuned}) == 2
    assert run.state.verdict.outcome == "better"
    assert run.state.verdict.gain_interval[0] > 0.2
