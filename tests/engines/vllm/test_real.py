"""One launch of real vLLM, for what the stand-in cannot vouch for."""

import psutil
import pytest

from optiserve.study.loading import parse_config
from tests.engines.vllm.rig import rig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.real
@pytest.mark.timeout(900)
def test_a_real_server_is_read_reset_and_ended():
    config = parse_config(
        {
            "server": {
                "model": MODEL,
                "enforce-eager": True,
                "dtype": "float32",
                "max-model-len": 1024,
            },
            "workload": {
                "prompt_tokens": 300,
                "output_tokens": 4,
                "requests": 3,
                "load": {"concurrency": 2},
            },
        }
    )
    with rig(config) as r:
        facts = r.launch()
        port_owner = next(
            c.pid for c in psutil.net_connections() if c.laddr.port == facts.port and c.pid
        )
        tree = [psutil.Process(port_owner), *psutil.Process(port_owner).children(recursive=True)]
        listeners = {c.laddr.ip for p in tree for c in p.net_connections() if c.status == "LISTEN"}
        counters = [r.engine.measure(r.run, 1).counters for _ in range(2)]
        first, again = r.engine.complete(["The capital of France is"] * 2, 4)
        r.engine.stop()
        assert [p for p in tree if p.is_running()] == []
    assert len(tree) > 1
    assert listeners == {"127.0.0.1"}
    assert facts.command[facts.command.index("--served-model-name") + 1] == MODEL
    assert (facts.max_model_len, facts.prefix_caching) == (1024, True)
    assert f"KV cache size: {facts.kv_cache_tokens:,} tokens" in r.log()
    assert [(c.prefix_queries >= 900, c.prefix_hits) for c in counters] == [(True, 0)] * 2
    assert first == again
    assert "Paris" in first.text
    assert [len(top) for top in first.top_logprobs] == [5] * 4
