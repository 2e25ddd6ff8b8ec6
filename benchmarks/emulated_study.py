"""A whole study on official vLLM and an emulated card, against long loads of that card.

python -m benchmarks.emulated_study FOLDER [--card NAME] [--seed N]

The study runs in FOLDER, unless one has finished there. The references are 20,000 requests through
the simulator over the card's own step times, which the product is never told.
"""

import argparse
import importlib
import itertools
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import yaml

from benchmarks.one_hour.judging import is_stable, margin
from benchmarks.search_figures import judged
from benchmarks.traffic_fidelity import card_cost
from optiserve.plan.graphs import largest_graph
from optiserve.plan.hardware import Hardware
from optiserve.plan.model import read_model
from optiserve.plan.planner import Planner
from optiserve.plan.speed_constants import FITTED
from optiserve.records.candidate import BASELINE, Candidate
from optiserve.records.fit import Limits
from optiserve.simulation.client import Frontend, run_load
from optiserve.simulation.scheduler import Scheduler
from optiserve.store.result import gpu_seconds
from optiserve.store.stored import StoredRun, read_run
from optiserve.study.traffic import study_traffic

STUDY = {
    "server": {"model": "Qwen/Qwen3-8B"},
    "workload": {
        "prompt_tokens": {"median": 2400, "p95": 6000},
        "output_tokens": {"median": 80, "p95": 200},
    },
    "slo": {"ttft": "3s", "tpot": "60ms"},
    "tune": "auto",
    "optimization": {"budget": "40m"},
}
_REQUESTS, _EDGE, _PRECISION = 20_000, 500, 0.005
_SWEPT = ("max-num-batched-tokens", "max-num-seqs")
"""No other setting of the proposed space changes the emulated card's step."""


class References:
    def __init__(self, run: StoredRun, card: str) -> None:
        self._run, self._card = run, card
        (traffic,) = study_traffic(run.config).values()
        workload = run.config.benchmark.runs[0].at_rate(1.0, _REQUESTS).workload
        assert workload is not None
        self._load = traffic.draw(workload, seed=20_011)
        hardware = Hardware.of_machine(next(iter(run.state.machines.values())))
        self._planner = Planner(read_model(run.config.model, simulated=True), hardware)

    def carries(self, candidate: Candidate, rate: float) -> bool:
        config, baseline = self._run.config, self._run.baseline
        facts = baseline.server if baseline else None
        assert config.slo and facts and facts.block_size
        assert facts.kv_cache_tokens and facts.max_model_len and self._planner.hardware.card
        args = self._planner.args(config.launch(candidate).settings)
        seqs, budget = args.max_num_seqs, args.max_num_batched_tokens
        if seqs > budget:
            return False
        limits = Limits(seqs, budget, facts.kv_cache_tokens // facts.block_size, facts.block_size)
        cost = card_cost(self._card, budget, largest_graph(args, self._planner.hardware.card))
        sessions = tuple(each._replace(start=each.start / rate) for each in self._load.sessions)
        frontend = Frontend(FITTED.request_seconds, facts.max_model_len)
        client, _ = run_load(
            [Scheduler(limits, cost)], frontend, replace(self._load, sessions=sessions)
        )
        requests = client.requests[_EDGE:-_EDGE]
        return margin(requests, config.slo) >= 0 and is_stable(requests)

    def capacity(self, candidate: Candidate, near: float) -> float:
        low, high = near / 2, near * 2
        while high / low > 1 + _PRECISION:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.carries(candidate, middle) else (low, middle)
        return low

    def best(self, leader: Candidate, capacity: float) -> tuple[Candidate, float]:
        """Return the best of the space, given one candidate and its capacity."""
        tune = self._run.config.tune
        for values in itertools.product(*(tune[flag].values or () for flag in _SWEPT)):
            candidate = Candidate(dict(zip(_SWEPT, values, strict=True)))
            if self.carries(candidate, capacity * (1 + _PRECISION)):
                leader, capacity = candidate, self.capacity(candidate, capacity)
        return leader, capacity


def _study(folder: Path, card: str, seed: int) -> StoredRun:
    runs = folder / "runs" / "study"
    if not (runs / "latest" / "report.html").exists():
        machine = importlib.import_module("tests.emulated.machine")
        environment = machine.environment(folder / "machine", card)
        (folder / "study.yaml").write_text(yaml.safe_dump(STUDY | {"experiment": {"seed": seed}}))
        command = [sys.executable, "-m", "optiserve", "study", "study.yaml"]
        subprocess.run(command, cwd=folder, env=environment, check=True)
    return read_run(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description="A whole study on an emulated card.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--card", default="l40s")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    run = _study(args.folder.resolve(), args.card, args.seed)
    verdict, references = run.state.shown_verdict, References(run, args.card)
    minutes = gpu_seconds(run.state, [*run.searched, *run.reruns]) / 60
    print(f"{minutes:.0f} GPU-minutes. {verdict.summary}", flush=True)

    pick = next(each.candidate for each in run.searched if each.number == verdict.winner)
    truths = {}
    for name, candidate in (("baseline", BASELINE), ("pick", pick)):
        launches = [each for each in run.reruns or run.searched if each.candidate == candidate]
        stated = fmean(rate for each in launches for rate in each.capacity.values())
        truths[name] = truth = references.capacity(candidate, stated)
        near = judged(abs(stated / truth - 1) <= 0.05, "within 5%")
        print(
            f"{candidate}: {stated:.4g} req/s against {truth:.4g}, {stated / truth - 1:+.1%} {near}"
        )
    best, most = references.best(pick, truths["pick"])
    short, gain = 1 - truths["pick"] / most, truths["pick"] / truths["baseline"] - 1
    print(f"The true gain is {gain:+.1%}. The best is {best}.")
    print(f"The pick is {short:.1%} short of it {judged(short <= 0.03, 'within 3%')}")


if __name__ == "__main__":
    main()
