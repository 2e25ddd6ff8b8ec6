"""A light `vllm bench serve`: its options, progress bar and result file, without torch.

Like the real one, it takes a stream that ends in an error object for a short success. On the
chat route it times the chunks that vLLM 0.35's does.
"""

import argparse
import asyncio
import itertools
import json
import math
import os
import random
import signal
import statistics
import string
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from tests.standin import faults, journal, wire
from tests.standin.main import start_child

DEFAULTS = {
    "backend": "openai",
    "base-url": "",
    "endpoint": "/v1/completions",
    "model": "",
    "served-model-name": "",
    "tokenizer": "",
    "tokenizer-mode": "auto",
    "dataset-name": "random",
    "dataset-path": "",
    "custom-output-len": 256,
    "random-input-len": 1024,
    "random-output-len": 128,
    "random-prefix-len": 0,
    "random-range-ratio": 0.0,
    "num-prompts": 1000,
    "num-warmups": 0,
    "max-concurrency": 0,
    "request-rate": math.inf,
    "burstiness": 1.0,
    "seed": 0,
    "temperature": 1.0,
    "extra-body": "{}",
    "lora-assignment": "random",
    "percentile-metrics": "ttft,tpot,itl",
    "metric-percentiles": "99",
    "result-dir": ".",
    "result-filename": "result.json",
}
SWITCHES = """save-result save-detailed disable-tqdm ignore-eos trust-remote-code no-oversample
    skip-chat-template disable-shuffle"""


def main(argv):
    journal.note("bench", argv=argv)
    parser = argparse.ArgumentParser(prog="vllm bench serve", usage="vllm bench serve [options]")
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("goodput", "lora-modules"):
        parser.add_argument(f"--{name}", nargs="+", default=[])
    args = parser.parse_args(argv)
    staged = faults.staged({}, bench=True)
    if "crashed_bench" in staged:
        sys.exit("RuntimeError: the stand-in's client was told to crash")
    if "hung_bench" in staged:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        start_child("child", stubborn=True)
        time.sleep(900)
    if not any(readable(Path(args.tokenizer, name)) for name in ("tokenizer.json", "tekken.json")):
        sys.exit(f"ValueError: Couldn't instantiate the backend tokenizer from {args.tokenizer}")
    random.seed(args.seed)
    result = asyncio.run(benchmark(args, sample(args)))
    if args.save_result:
        Path(args.result_dir, args.result_filename).write_text(json.dumps(result))


def readable(path):
    return path.is_file() and path.read_text().startswith("{")


def sample(args):
    """Each request's prompt and output length."""
    if args.dataset_name == "custom":
        rows = [json.loads(line) for line in Path(args.dataset_path).read_text().splitlines()]
        if not args.disable_shuffle:
            random.shuffle(rows)
        rows = itertools.islice(itertools.cycle(rows), args.num_prompts)
        own = args.custom_output_len == -1
        return [(r["prompt"], r["output_tokens"] if own else args.custom_output_len) for r in rows]

    def text(length):
        return "".join(random.choices(string.ascii_letters, k=length))

    prefix = text(args.random_prefix_len)
    prompts = (prefix + text(args.random_input_len) for _ in range(args.num_prompts))
    return [(prompt, args.random_output_len) for prompt in prompts]


async def benchmark(args, samples):
    total = len(samples)
    seats = asyncio.Semaphore(args.max_concurrency or total)
    models = itertools.cycle(args.lora_modules or [args.served_model_name or args.model])
    sums = list(itertools.accumulate(random.expovariate(1) for _ in samples))
    done = itertools.count(1)

    async def one(due, model, prompt, length):
        await asyncio.sleep(due - time.perf_counter())
        arrived = time.perf_counter()
        async with seats:
            record = await request(args, model, prompt, length)
        if not args.disable_tqdm:
            print(f"\r 50%|##   | {next(done)}/{total} [00:01<00:01]", end="", file=sys.stderr)
        return {**record, "queue_times": record["start_times"] - arrived}

    print("Starting main benchmark run...", flush=True)
    start = time.perf_counter()
    dues = [start + part / sums[-1] * total / args.request_rate for part in sums]
    records = await asyncio.gather(
        *(one(due, next(models), *asked) for due, asked in zip(dues, samples, strict=True))
    )
    return summarize(args, records, time.perf_counter() - start)


async def request(args, model, prompt, length):
    url = urlsplit(args.base_url)
    body = {"model": model, "prompt": prompt, "max_tokens": length, "stream": True}
    if "chat" in args.endpoint:
        messages = [{"role": "user", "content": prompt}]
        body = {"model": model, "messages": messages, "max_completion_tokens": length}
        body["stream"] = True
    data = json.dumps({**body, "temperature": args.temperature, **json.loads(args.extra_body)})
    key = os.environ.get("OPENAI_API_KEY", "")
    start, times, error, tokens = time.perf_counter(), [], "", 0
    try:
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        head = f"POST {args.endpoint} HTTP/1.1\r\nauthorization: Bearer {key}\r\n"
        writer.write(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
        (_, status, reason), _ = await wire.read_head(reader)
        if status == "200":
            async for chunk in wire.read_chunks(reader):
                event = json.loads(chunk[6:]) if chunk.startswith(b"data: {") else {}
                if any(map(is_timed, event.get("choices", []))):
                    times.append(time.perf_counter())
                tokens = event.get("usage", {}).get("completion_tokens", tokens)
            error = "" if times else "Never received a valid chunk to calculate TTFT."
        else:
            error = reason
        writer.close()
    except (OSError, asyncio.IncompleteReadError) as failure:
        error = f"Traceback (most recent call last):\n{type(failure).__name__}: {failure}\n"
    return {
        "input_lens": len(prompt),
        "output_lens": 0 if error else tokens or len(times),
        "ttfts": times[0] - start if times else 0.0,
        "itls": [later - earlier for earlier, later in itertools.pairwise(times)],
        "latencies": 0.0 if error else times[-1] - start,
        "start_times": start,
        "generated_texts": "x" * len(times),
        "errors": error,
    }


def is_timed(choice):
    delta = choice.get("delta")
    if delta is None or any(map(delta.get, ("content", "reasoning", "tool_calls"))):
        return True
    return delta.get("content") == "" and "role" not in delta


def summarize(args, records, duration):
    served = [record for record in records if not record["errors"]]
    latencies = {
        "ttft": [1000 * record["ttfts"] for record in served],
        "tpot": [1000 * statistics.fmean(record["itls"] or [0]) for record in served],
        "e2el": [1000 * record["latencies"] for record in served],
        "itl": [1000 * gap for record in served for gap in record["itls"]],
    }
    limits = [limit.split(":") for limit in args.goodput]
    good = sum(
        all(latencies[name][i] <= float(limit) for name, limit in limits)
        for i in range(len(served))
    )
    tokens_in, tokens_out = (sum(r[n] for r in served) for n in ("input_lens", "output_lens"))
    result = {
        "model_id": args.model,
        "num_prompts": args.num_prompts,
        "request_rate": args.request_rate if args.request_rate < math.inf else "inf",
        "burstiness": args.burstiness,
        "max_concurrency": args.max_concurrency or None,
        "duration": duration,
        "completed": len(served),
        "failed": len(records) - len(served),
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "request_throughput": len(served) / duration,
        "request_goodput": good / duration if limits else None,
        "output_throughput": tokens_out / duration,
        "total_token_throughput": (tokens_in + tokens_out) / duration,
    }
    for name in args.percentile_metrics.split(","):
        values = sorted(latencies[name]) or [0.0]
        result[f"mean_{name}_ms"] = statistics.fmean(values)
        result[f"median_{name}_ms"] = statistics.median(values)
        result[f"std_{name}_ms"] = statistics.pstdev(values)
        for share in args.metric_percentiles.split(","):
            result[f"p{share}_{name}_ms"] = values[round(float(share) / 100 * (len(values) - 1))]
    return result | {name: [record[name] for record in records] for name in records[0]}
