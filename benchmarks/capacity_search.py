"""Compare the capacity search with an exhaustive sweep of loads, on the simulated engine.

Run `python benchmarks/capacity_search.py`. docs/benchmarks.md has the method and the figures.
"""

import argparse
import math
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
import yaml

from optiserve.config.benchmark import BenchmarkRun
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.records.candidate import FlagValue
from optiserve.records.machine import Slot
from optiserve.report.notices import describe
from optiserve.scoring.capacity import LoadSearch
from optiserve.scoring.metrics import met, summarize
from optiserve.scoring.probe import steady
from optiserve.store.stored import read_run
from optiserve.study.loading import parse_config
from optiserve.study.observer import Observer
from optiserve.study.session import run_session

TOLERANCE = 0.05
MOST_PROBES = 5
SWEEP_REQUESTS = 12_000

CHAT = {"ttft": "500ms", "tpot": "50ms"}
STREAMING = {"ttft": "1s", "tpot": "15ms"}
SLOW = {"ttft": "3s", "tpot": "100ms"}
CASES: dict[str, tuple[str, tuple[int, int, int], dict[str, str], dict[str, FlagValue]]] = {
    # Card; prompt, output and shared tokens; SLO; settings. Each meets another wall first.
    "chat": ("H100", (1024, 256, 0), CHAT, {}),
    "small budget": ("H100", (1024, 256, 0), CHAT, {"max-num-batched-tokens": 1024}),
    "full batch": ("H100", (1024, 256, 0), CHAT, {"max-num-seqs": 64}),
    "tiny batch": ("H100", (512, 64, 0), CHAT, {"max-num-seqs": 8}),
    "full cache": ("H100", (1024, 256, 0), CHAT, {"gpu-memory-utilization": 0.4}),
    "tight TPOT": ("H100", (1024, 256, 0), STREAMING, {}),
    "eager": ("H100", (1024, 128, 0), {"ttft": "1s", "tpot": "25ms"}, {"enforce-eager": True}),
    "short requests": ("H100", (128, 32, 0), {"ttft": "200ms", "tpot": "40ms"}, {}),
    "shared prefix": ("H100", (2048, 128, 1792), CHAT, {}),
    "retrieval": ("H100", (6000, 128, 0), SLOW, {}),
    "end to end": ("A100", (512, 256, 0), {"e2e": "8s"}, {}),
    "TPOT only": ("L40S", (512, 128, 0), {"tpot": "200ms"}, {"max-num-seqs": 64}),
    "small card": ("L4", (512, 128, 0), SLOW, {}),
    "two replicas": ("L40S", (1024, 128, 0), {"ttft": "1s", "tpot": "60ms"}, {"dp": 2}),
}


@dataclass(frozen=True)
class Outcome:
    error: float
    """Of the rate found, relative to the sweep's."""
    probes: int
    attained: bool
    """Whether three fresh repeats at that rate met the SLO, pooled."""


class Case:
    """One launched configuration."""

    def __init__(self, name: str, requests: int | None = None) -> None:
        gpu, (prompt, output, shared), slo, settings = CASES[name]
        config = parse_config(
            {
                "server": {"model": "Qwen/Qwen3-8B", "max-model-len": 8192, **settings},
                "engine": {"kind": "simulated", "gpu": gpu, "count": 2},
                "workload": {
                    "prompt_tokens": prompt,
                    "output_tokens": output,
                    "shared_prefix_tokens": shared,
                    "requests": requests,
                },
                "slo": slo,
                "tune": {"block-size": {"values": [64]}},
            }
        )
        self.run: BenchmarkRun = config.benchmark.runs[0]
        assert config.slo is not None and self.run.workload is not None
        self.slo, self.workload = config.slo, self.run.workload
        self.engine = simulated_factory(config)(Slot("bench"), {}, lambda event: None)
        self.engine.launch(config.launch(), seed=0)

    def carries(self, rate: float, count: int) -> bool:
        """Judged on one long run, by code that the load search does not share."""
        requests = self.engine.measure(self.run.at_rate(rate, count), seed=0).levels[0].requests
        settled = requests[count // 10 : -count // 20]
        starts, latencies = [r.start for r in settled], [r.latency for r in settled]
        falls_behind = np.polyfit(starts, latencies, 1)[0] > 0.005
        return not falls_behind and fmean(met(r, self.slo) for r in settled) >= self.slo.attainment

    def sweep(self) -> float:
        """The highest rate carried: up in coarse steps, then by 1% until three in a row fail."""
        rate = 1.0
        for stride, count in ((1.25, SWEEP_REQUESTS // 12), (1.05, SWEEP_REQUESTS // 3)):
            while self.carries(rate * stride, count):
                rate *= stride
        while not self.carries(rate, SWEEP_REQUESTS):
            rate /= 1.04
        highest = rate
        while (rate := rate * 1.01) < highest * 1.035:
            highest = rate if self.carries(rate, SWEEP_REQUESTS) else highest
        return highest

    def search(self, start: float | None, truth: float, seeds: random.Random) -> Outcome:
        search, probes = LoadSearch(self.workload, self.slo, start), 0
        while (probe := search.next()) is not None:
            load = self.run.at_rate(probe.rate, probe.requests)
            search.tell(probe, self.engine.measure(load, seeds.getrandbits(31), probe.give_up))
            probes += 1
        found = search.result()
        if found is None:
            return Outcome(-1.0, probes, attained=False)
        load = self.run.at_rate(found.rate, found.requests)
        repeats = [self.engine.measure(load, seeds.getrandbits(31)).levels[0] for _ in range(3)]
        metrics = summarize([steady(level) for level in repeats], self.slo)
        return Outcome(found.rate / truth - 1, probes, metrics.attainment >= self.slo.attainment)


def probes_in_a_study(seed: int) -> list[int]:
    """For each launch of a short demo study, counting repeats withdrawn after a back-off."""
    study = yaml.safe_load((Path(__file__).parents[1] / "studies" / "demo.yaml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        study["experiment"] = {"output_dir": folder, "seed": seed}
        study["optimization"]["trials"] = 8
        study["analysis"] = {"finalist_validation": False}
        run = read_run(run_session(parse_config(study), Observer(), describe))
    launches = [result for result in run.searched if result.launched]
    return [sum(repeat.kind == "probe" for repeat in result.repeats) for result in launches]


def show(label: str, outcomes: list[Outcome]) -> None:
    errors = [outcome.error for outcome in outcomes]
    print(
        f"{label:34} {median(errors):+7.1%} {max(errors, key=abs):+7.1%}"
        f" {fmean(abs(error) <= TOLERANCE for error in errors):10.0%}"
        f" {median(outcome.probes for outcome in outcomes):7g}"
        f" {fmean(outcome.attained for outcome in outcomes):9.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2, help="searches for each case and start")
    parser.add_argument("--requests", type=int, help="hold every probe to this size")
    options = parser.parse_args()
    starts = {"a neighbour's, within 25%": 1.25, "a poor one, within 5 times": 5.0, "none": None}
    by_start: dict[str, list[Outcome]] = {name: [] for name in starts}
    print(f"{'':34} {'median':>7} {'worst':>7} {'within 5%':>10} {'probes':>7} {'attained':>9}")
    for name in CASES:
        case, seeds = Case(name, options.requests), random.Random(name)
        truth, outcomes = case.sweep(), []
        for kind, factor in [*starts.items()] * options.seeds:
            start = factor and truth * math.pow(factor, seeds.uniform(-1, 1))
            outcomes.append(case.search(start, truth, seeds))
            by_start[kind].append(outcomes[-1])
        show(f"{name} ({truth:.3g} req/s)", outcomes)
    print()
    for kind, outcomes in by_start.items():
        show(f"start: {kind}", outcomes)
    everything = [outcome for outcomes in by_start.values() for outcome in outcomes]
    show("all", everything)
    error = median(abs(outcome.error) for outcome in everything)
    print(f"\nMedian absolute error of {len(everything)} searches: {error:.1%}", flush=True)
    # A study's trials share their seeds, and so their luck: one study is only one sample.
    studies = [probes_in_a_study(seed) for seed in range(1, 7)]
    probes = [count for study in studies for count in study]
    each = ", ".join(f"{median(study):g}" for study in studies)
    print(f"Probes a trial in whole studies: median {median(probes):g} (by study: {each})")
    if error > TOLERANCE or median(probes) > MOST_PROBES:
        sys.exit("The median search misses its target.")


if __name__ == "__main__":
    main()
