"""The real `vllm bench serve` against the stand-in, and both generators against real vLLM."""

import json
import os
import shutil
import socket
import statistics
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from optiserve.engines.vllm.download import DownloadSpec, fetch
from optiserve.processes.process import Process
from optiserve.records.errors import InputError
from optiserve.records.events import Progress
from optiserve.records.load import Tokenizer
from optiserve.scoring.metrics import summarize
from optiserve.traffic.workload import load_of
from tests.load.driver import KEY, Driver, serve, statuses, workload

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def vllm():
    program = shutil.which("vllm")
    assert program, "these tests need `vllm` on PATH; `make test-real` sees to that"
    return [program]


@pytest.fixture
def real_bench(standin, vllm):
    with Driver("vllm", standin, command=vllm, **QUIET) as driver:
        yield driver


def test_fault_16_tpot_through_the_real_bench(real_bench, standin):
    flags = ("--api-key", KEY, "--lora-modules", "sql=a", "chat=b")
    speed = {"STANDIN_TTFT": "1", "STANDIN_TPOT": "0.01", "STANDIN_CROWDING": "0"}
    with serve(standin, *flags, **speed) as url:
        options = workload(output_tokens=11, adapters=["sql", "chat"])
        result = real_bench.run(url, options, api_key=KEY)
    (level,) = result.levels
    assert statuses(level) == {"ok": 8}
    assert min(request.ttft for request in level.requests) >= 1
    assert statistics.median(r.tpot for r in level.requests) == pytest.approx(0.01, rel=0.3)
    assert sorted(r["model"] for r in standin.requests()) == ["chat"] * 4 + ["sql"] * 4
    assert Progress("measuring", 8, 8) in real_bench.events
    assert KEY not in real_bench.log + result.files["vllm_bench.json"]


def test_fault_14_through_the_real_bench_with_a_chat_dataset(real_bench, standin, tmp_path):
    dataset = tmp_path / "prompts.jsonl"
    rows = ({"prompt": f"Question {n}?", "output_tokens": 3 + n % 4} for n in range(100))
    dataset.write_text("\n".join(map(json.dumps, rows)))
    options = workload(rate=100, requests=100, dataset=str(dataset))
    with serve(standin, STANDIN_FAULTS="stream_errors=3") as url:
        (level,) = real_bench.run(url, {**options, "request_format": "/v1/chat/completions"}).levels
    assert statuses(level) == {"ok": 97, "error": 3}
    assert len({request["prompt"] for request in standin.requests()}) == 100


def test_the_real_bench_sends_varied_lengths_as_drawn(standin, vllm):
    sizes = {"prompt_tokens": {"median": 90, "p95": 300}, "output_tokens": {"mean": 6, "stdev": 3}}
    options = workload(rate=20, burstiness=0.5, **sizes)
    with (
        Driver("vllm", standin, command=vllm, study=options, **QUIET) as bench,
        serve(standin) as url,
    ):
        bench.generator.check(Tokenizer(bench.model))
        (level,) = bench.run(url, options, seed=5).levels
    drawn = [each.turns[0] for each in load_of(bench.config.benchmark.runs[0], 5).sessions]
    sent = [(request.prompt_tokens, request.output_tokens) for request in level.requests]
    assert sent == [(turn.prompt_tokens, turn.output_tokens) for turn in drawn]


def test_an_option_that_the_real_bench_lacks_is_bad_input(real_bench, standin):
    with serve(standin) as url, pytest.raises(InputError, match="--num-promts"):
        real_bench.run(url, {"args": {"num-promts": 3}})


@pytest.fixture(scope="module")
def server(vllm):
    """The base URL and the model's folder."""
    folder = fetch(
        DownloadSpec(repository=MODEL, revision=None, cache_dir=None, load_format="auto")
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"""--host 127.0.0.1 --port {port} --served-model-name served --enforce-eager
        --dtype float32 --max-model-len 1024 --distributed-executor-backend uni"""
    environment = {**os.environ, **QUIET, "VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1"}
    url = f"http://127.0.0.1:{port}"
    with Process([*vllm, "serve", folder, *flags.split()], environment) as process:
        while not any("Application startup complete" in line for line in process.tail()):
            assert process.poll() is None, "\n".join(process.tail())
            time.sleep(0.5)
        yield url, folder


def cache_hits(url):
    text = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return sum(sample.value for sample in families["vllm:prefix_cache_hits"].samples)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["guidellm", "vllm"])
def test_fault_13_on_real_vllm_and_agreement_with_the_tool(engine, server, vllm, standin):
    url, folder = server

    def hits(seed, **fields):
        before = cache_hits(url)
        options = workload(2, requests=4, prompt_tokens=384, output_tokens=8, **fields)
        (level,) = driver.run(url, options, seed, timeout=600, tokenizer=folder).levels
        metrics, own = summarize([level], driver.config.slo), level.reported
        tpot = own.get("inter_token_latency_ms") or own["mean_tpot_ms"]
        assert (metrics.met, metrics.failed) == (4, 0), level
        assert metrics.goodput == pytest.approx(own["request_goodput"], rel=0.02)
        assert metrics.tpot.mean == pytest.approx(tpot, rel=0.02)
        assert [r.prompt_tokens for r in level.requests] == pytest.approx([384] * 4, abs=4)
        found = cache_hits(url) - before
        print(engine, seed, found, metrics.goodput, own["request_goodput"], metrics.tpot.mean, tpot)
        return found

    with Driver(engine, standin, command=vllm, study={"slo": {"e2e": "300s"}}, **QUIET) as driver:
        assert [hits(seed=1), hits(seed=2)] == [0, 0]
        # The first two requests start together, so only the last two are sure to find it.
        assert hits(seed=3, shared_prefix_tokens=272) >= 2 * 256
