import pytest

from tests.network_trace import outside, traced_addresses
from tests.studies import optiserve, result_of, standin_study, write_study


@pytest.mark.slow
def test_a_study_through_ray_and_guidellm_reaches_only_loopback(tmp_path, standin):
    tune = {"max-num-seqs": {"values": [8]}}
    study = standin_study(tmp_path, standin, tune=tune, benchmark={"engine": "guidellm"})
    command = optiserve("study", write_study(tmp_path, study))
    addresses = traced_addresses(command, tmp_path, timeout=280)
    assert result_of(study)["trials"][0]["state"] == "complete"
    assert "127.0.0.1" in addresses
    assert outside(addresses) == {}
