"""The demo's promise: against vLLM's defaults, tuning finds a real gain inside a GPU-hour."""

import pytest
import yaml

from tests.studies import ROOT, result_of, run_here


@pytest.mark.slow
def test_the_demo_confirms_a_gain_from_one_changed_setting_in_a_gpu_hour(tmp_path):
    study = yaml.safe_load((ROOT / "studies" / "demo.yaml").read_text())
    study["experiment"] |= {"output_dir": str(tmp_path), "name": "demo"}

    run = run_here(study)

    verdict = run.state.verdict
    winner = next(result for result in run.searched if result.number == verdict.winner)
    assert verdict.outcome == "better"
    assert verdict.gain_interval[0] > 0.2
    assert list(winner.candidate.params) == ["max-num-batched-tokens"]
    assert 5 * 60 < result_of(study)["gpu_seconds"] < 3600
