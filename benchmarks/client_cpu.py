"""Measure the CPU time that a request costs the client, for short and for very long prompts.

Real client processes load the tests' stand-in server over loopback. The tokenizer has 4,096 words,
so a request is as large as with a real model. Each process's CPU time is read when the first
request reaches the server and when the last one does, and is divided by the requests in between.
The server's prefill takes no time, so that long prompts do not add the client's idle seconds.
A `workload` is sent by optiserve's senders, and a run with a `profile` by GuideLLM's scheduler.

Run `python -m benchmarks.client_cpu [REQUESTS]`. docs/benchmarks.md has the figures.
"""

import importlib
import itertools
import json
import string
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
import tokenizers

from optiserve.engines.vllm.client import parse_state

TARGET_MS = 6.0
OUTPUT_TOKENS = 64
STREAMS = 8
WORKLOAD_LENGTHS = (128, 1024, 16_384, 131_072)
PROFILE_LENGTHS = (128, 1024)
"""GuideLLM's own synthetic text takes too long to make for longer prompts."""


def write_tokenizer(folder: Path) -> str:
    letters = itertools.islice(itertools.product(string.ascii_lowercase, repeat=5), 4096)
    words = ["<unk>", *("▁" + "".join(each) for each in letters)]
    vocabulary = {word: number for number, word in enumerate(words, 10_000)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return str(folder)


def options_of(key: str, prompt_tokens: int, requests: int) -> dict[str, Any]:
    lengths = {"prompt_tokens": prompt_tokens, "output_tokens": OUTPUT_TOKENS}
    if key == "workload":
        return {key: {**lengths, "requests": requests, "load": {"concurrency": STREAMS}}}
    return {
        key: {"kind": "concurrent", "streams": STREAMS},
        "constraints": [{"kind": "max_requests", "count": requests}],
        "data": [{"kind": "synthetic_text", **lengths}],
    }


def cpu_seconds(client: psutil.Process) -> dict[int, float]:
    family = [client, *client.children(recursive=True)]
    return {each.pid: sum(each.cpu_times()[:2]) for each in family}


def milliseconds_each(
    driver: Any, url: str, options: dict[str, Any], requests: int, tokenizer: str
) -> list[float]:
    """Return what a request costs each of the client's processes."""
    client = psutil.Process(driver.generator._child.process.pid)
    with ThreadPoolExecutor() as pool, httpx.Client(trust_env=False, timeout=60) as http:
        load = pool.submit(driver.run, url, options, timeout=900, tokenizer=tokenizer)

        def once_begun(count: int) -> tuple[int, dict[int, float]]:
            while not load.done():
                state = parse_state(http.get(f"{url}/metrics").text)
                if state and state.first_tokens >= count:
                    return state.first_tokens, cpu_seconds(client)
                time.sleep(0.02)
            sys.exit(f"The load ended early: {load.result().levels[0].requests[-1]}")

        (first, before), (last, after) = once_begun(1), once_begun(requests - 3 * STREAMS)
        if any(request.status != "ok" for request in load.result().levels[0].requests):
            sys.exit("A request failed.")
    return [1000 * (after[pid] - before[pid]) / (last - first) for pid in before.keys() & after]


def main(requests: int) -> None:
    drivers = importlib.import_module("tests.load.driver")
    harness = importlib.import_module("tests.standin.harness")
    rows = [("workload", length) for length in WORKLOAD_LENGTHS]
    rows += [("profile", length) for length in PROFILE_LENGTHS]
    flags = ("--max-model-len", "200000", "--max-num-seqs", "64", "--no-enable-prefix-caching")
    print(f"One sender, {STREAMS} streams, {requests} requests, {OUTPUT_TOKENS} output tokens.")
    print("run has   prompt tokens  busiest process, ms  whole client, ms")
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        standin, tokenizer = harness.StandIn(name), write_tokenizer(Path(name) / "tokenizer")
        with drivers.Driver("guidellm", standin, GUIDELLM__MAX_WORKER_PROCESSES="1") as driver:
            for key, length in rows:
                with drivers.serve(standin, *flags, STANDIN_PREFILL="0") as url:
                    options = options_of(key, length, requests)
                    each = milliseconds_each(driver, url, options, requests, tokenizer)
                standin.journal.write_text("")
                print(f"{key:<9} {length:>13,} {max(each):>20.1f} {sum(each):>17.1f}", flush=True)
                worst = max(worst, *each) if key == "workload" else worst
    print(f"A workload's worst is {worst:.1f} ms, and the target is {TARGET_MS:g} ms.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
