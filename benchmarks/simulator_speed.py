"""Simulated requests for each second of CPU time: 1,024 tokens in, 128 out, 64 streams.

python benchmarks/simulator_speed.py
"""

import sys
import time
from statistics import median

from optiserve.engines.simulated.engine import simulated_factory
from optiserve.records.machine import Slot
from optiserve.study.loading import parse_config

TARGET = 5000
REQUESTS = 20_000


def requests_per_cpu_second(load: dict[str, int]) -> float:
    config = parse_config(
        {
            "server": {"model": "Qwen/Qwen3-8B"},
            "engine": {"kind": "simulated", "gpu": "H100"},
            "workload": {
                "prompt_tokens": 1024,
                "output_tokens": 128,
                "requests": REQUESTS,
                "load": load,
            },
            "tune": {"max-num-seqs": {"values": [256]}},
        }
    )
    engine = simulated_factory(config)(Slot("bench"), {}, lambda event: None)
    engine.launch(config.launch(), seed=0)
    speeds = []
    for seed in range(5):
        began = time.process_time()
        requests = engine.measure(config.benchmark.runs[0], seed).levels[0].requests
        seconds = time.process_time() - began
        speeds.append(sum(request.status == "ok" for request in requests) / seconds)
    return median(speeds)


def main() -> None:
    closed = requests_per_cpu_second({"concurrency": 64})
    print(f"64 streams:        {closed:8,.0f} requests a CPU second (target {TARGET:,})")
    print(f"Poisson, 20 req/s: {requests_per_cpu_second({'rate': 20}):8,.0f}")
    if closed < TARGET:
        sys.exit("The simulator is under its target.")


if __name__ == "__main__":
    main()
