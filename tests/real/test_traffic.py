"""Official vLLM, on the emulated GPU, is sent each kind of traffic as it was drawn."""

import pytest

from benchmarks.traffic_fidelity import CHAT, MIX, emulated, study_of
from tests.studies import ROOT

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

SHORT = {"requests": 30, "load": {"rate": 6}}
WORKLOADS = {
    "log": {"trace": str(ROOT / "studies/data/made-up-log.csv"), **SHORT},
    "agents": {
        "trace": str(ROOT / "studies/data/made-up-agents.jsonl"),
        **SHORT,
        "load": {"rate": 3},
    },
    "sessions": {**CHAT, "turns": 4, "think_time": "500ms", **SHORT},
    "mix": {"mix": MIX, **SHORT},
}


@pytest.fixture(scope="module")
def served(h100s):
    """Each workload's comparison, and what `traffic` then makes of the server's metrics."""
    with emulated(study_of(WORKLOADS, **{"num-gpu-blocks-override": 2000}), h100s) as server:
        found = {name: server.compare(name, seed=1) for name in WORKLOADS}
        return found, list(server.mean_lengths())


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_server_counts_the_traffics_tokens_and_hits_as_the_simulator_does(served, name):
    found = served[0][name]
    assert found.counted == pytest.approx(found.tokens, rel=0.01)
    hit, expected = found.hit_rates
    assert hit == pytest.approx(expected, abs=0.03)
    assert (hit > 0.3) == (name in ("agents", "sessions"))


def test_its_metrics_give_back_the_mean_lengths(served):
    for _, read, sent in served[1]:
        assert read == pytest.approx(sent, rel=0.05)
    assert len(served[1]) == 2
