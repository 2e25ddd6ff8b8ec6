"""Compare official vLLM, on the emulated GPU, with the traffic and with the simulator.

One server is sent the Azure trace, the Mooncake trace, sessions and a mix. The simulator is given
the same loads and the emulated card's own step times, and none of optiserve's. Nothing else may be
running, since the server's timing is real.

Run `python -m benchmarks.traffic_fidelity DATA [SEED]`. docs/benchmarks.md has the figures.
"""

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from optiserve.api import describe_traffic
from optiserve.config.study import StudyConfig
from optiserve.engines.vllm.engine import VllmEngine
from optiserve.plan.speed_constants import SpeedConstants
from optiserve.records.fit import Limits
from optiserve.records.machine import Slot
from optiserve.records.measurement import Measurement
from optiserve.records.request import Request
from optiserve.records.traffic import Load, Session
from optiserve.simulation.client import Client, Frontend, run_load
from optiserve.simulation.scheduler import Scheduler, StepCost
from optiserve.study.loading import parse_config
from optiserve.study.traffic import study_traffic

MODEL = "Qwen/Qwen3-8B"
TOLERANCES = {"tokens": 0.01, "hit rate": 0.03, "TTFT": 0.1, "TPOT": 0.1, "mean": 0.05}
CHAT = {"prompt_tokens": {"median": 600, "p95": 3000}, "output_tokens": {"median": 120, "p95": 400}}
SESSIONS = {
    "prompt_tokens": {"median": 1200, "p95": 3000},
    "output_tokens": {"median": 100, "p95": 300},
    "shared_prefix_tokens": 512,
    "prefix_groups": 4,
    "turns": {"median": 6, "p95": 14},
    "think_time": {"median": "6s", "p95": "30s"},
}
BATCH = {"prompt_tokens": {"mean": 6000, "stdev": 2000}, "output_tokens": 64, "burstiness": 0.5}
MIX = [{"name": "chat", "share": 0.8, **CHAT}, {"name": "batch", "share": 0.2, **BATCH}]


def workloads(data: Path) -> dict[str, dict[str, Any]]:
    """Return the four workloads, each for two minutes at a rate that keeps the server busy."""
    kinds: dict[str, tuple[dict[str, Any], float]] = {
        "Azure": ({"trace": str(data / "traces/azure2023_conv.csv")}, 8),
        "Mooncake": ({"trace": str(data / "traces/mooncake_conversation.jsonl")}, 1.5),
        "sessions": (SESSIONS, 6),
        "mix": ({"mix": MIX}, 6),
    }
    return {
        name: {**kind, "load": {"rate": rate}, "requests": round(120 * rate)}
        for name, (kind, rate) in kinds.items()
    }


def study_of(by_name: Mapping[str, Mapping[str, Any]], **settings: object) -> StudyConfig:
    runs = [{"name": name, "workload": workload} for name, workload in by_name.items()]
    return parse_config({"server": {"model": MODEL, **settings}, "benchmark": {"runs": runs}})


@dataclass(frozen=True)
class Comparison:
    """One load as the traffic has it, as the server took it, and as the simulator did."""

    load: Load
    measured: Measurement
    counted: tuple[float, float]
    """The server's prompt and output tokens, less those that the warm-up was to have."""
    simulated: Client

    @property
    def tokens(self) -> tuple[int, int]:
        return _tokens(self.load.sessions)

    @property
    def hit_rates(self) -> tuple[float, float]:
        """The server's prefix hit rate, and the simulator's."""
        assert self.measured.counters is not None
        stats = self.simulated.replicas[0].stats
        return self.measured.counters.prefix_hit_rate or 0, stats.prefix_hits / stats.prefix_queries

    def rows(self) -> Iterator[tuple[str, float, float, float]]:
        """Yield each figure's name, the server's value, ours, and our error."""
        for name, theirs, ours in zip(("prompt", "output"), self.counted, self.tokens, strict=True):
            yield f"{name} tokens", theirs, ours, ours / theirs - 1
        hit, expected = self.hit_rates
        yield "hit rate", hit, expected, expected - hit
        for name in ("TTFT", "TPOT"):
            for rank in (50, 95):
                real = _percentile(self.measured.levels[0].requests, name, rank)
                simulated = _percentile(self.simulated.requests, name, rank)
                yield f"p{rank} {name}", real, simulated, simulated / real - 1


class EmulatedServer:
    """A study's baseline on official vLLM, launched and loaded as a trial's is."""

    def __init__(self, config: StudyConfig, engine: VllmEngine, card: str) -> None:
        self._config, self._engine = config, engine
        self._sent: tuple[Session, ...] = ()
        self.traffic = study_traffic(config)
        facts = engine.launch(config.launch(), seed=0)
        assert facts.kv_cache_tokens and facts.block_size and facts.max_model_len
        self.url = f"http://127.0.0.1:{facts.port}"
        resolved = self._get("/server_info?config_format=json").json()["vllm_config"]
        scheduler, graphs = resolved["scheduler_config"], resolved["compilation_config"]
        budget, blocks = (
            scheduler["max_num_batched_tokens"],
            facts.kv_cache_tokens // facts.block_size,
        )
        self._limits = Limits(scheduler["max_num_seqs"], budget, blocks, facts.block_size)
        sizes = graphs["prefill_cudagraph_capture_token_sizes"] or graphs["cudagraph_capture_sizes"]
        self._cost = card_cost(card, budget, max(sizes))
        self._frontend = Frontend(SpeedConstants().request_seconds, facts.max_model_len)

    def compare(self, name: str, seed: int) -> Comparison:
        traffic, limits = self.traffic[name], self._limits
        load = traffic.draw(traffic.workload, seed, limits.blocks * limits.block_size)
        load = _whole(load)
        (run,) = (each for each in self._config.benchmark.runs if each.name == name)
        self._sent += load.warmup + load.sessions
        before = self._counted()
        measured = self._engine.measure(run.with_value("drawn", load), seed)
        prompt, output = self._counted() - before - _tokens(load.warmup)
        simulated, _ = run_load([Scheduler(limits, self._cost)], self._frontend, load)
        return Comparison(load, measured, (prompt, output), simulated)

    def mean_lengths(self) -> Iterator[tuple[str, float, float]]:
        """Yield each mean length: as `optiserve traffic` reads it from the server, and as sent."""
        described, count = describe_traffic(self.url), sum(len(each.turns) for each in self._sent)
        for key, sent in zip(("prompt_tokens", "output_tokens"), _tokens(self._sent), strict=True):
            yield key, described[key]["mean"], sent / count

    def _get(self, path: str) -> httpx.Response:
        return httpx.get(self.url + path, trust_env=False).raise_for_status()

    def _counted(self) -> Any:
        families = text_string_to_metric_families(self._get("/metrics").text)
        totals = {each.name: each.value for family in families for each in family.samples}
        return np.array([totals[f"vllm:{kind}_tokens_total"] for kind in ("prompt", "generation")])


@contextlib.contextmanager
def emulated(config: StudyConfig, environment: Mapping[str, str]) -> Iterator[EmulatedServer]:
    engine = VllmEngine(config, Slot("fidelity"), environment, lambda event: None)
    with contextlib.closing(engine):
        yield EmulatedServer(config, engine, environment["EMULATED_CARD"])


def card_cost(name: str, token_budget: int, graph_tokens: int) -> StepCost:
    """Return the card's step time for Qwen3-8B, taking the requests of a step as all alike."""
    cards = importlib.import_module("tests.emulated.card")
    card, layers, hidden, kv_width = cards.load_card(name), 36, 4096, 1024
    layer = 2 * hidden * (hidden + kv_width) + 3 * hidden * 12_288
    deployment = cards.Deployment(
        *(layers, hidden, hidden, 2 * 151_936 * hidden + layers * layer),
        expert_parameters=0,
        routed_share=0.0,
        weight_bytes=2,
        kv_bytes_per_token=2 * layers * kv_width * 2,
        tensor_parallel=1,
        pipeline_parallel=1,
        token_budget=token_budget,
        graph_tokens=graph_tokens,
    )

    def cost(
        decodes: float, context: float, chunks: int = 0, prefill: float = 0, seen: float = 0
    ) -> float:
        work = [(context / decodes, 1.0)] * int(decodes) if decodes else []
        if chunks:
            work += [(seen / prefill - prefill / chunks / 2, prefill / chunks)] * chunks
        return float(card.step_seconds(deployment, work))

    return cost


def _whole(load: Load) -> Load:
    """Keep the turns that are due within the load, so that timing cannot change which are sent."""
    assert load.rate is not None
    seconds, sessions = load.requests / load.rate * 1.000001, []
    for session in load.sessions:
        due = session.start + np.cumsum([0, *(turn.pause + 1 for turn in session.turns[1:])])
        if kept := session.turns[: int((due <= seconds).sum())]:
            sessions.append(session._replace(turns=kept))
    return replace(load, sessions=tuple(sessions), requests=sum(len(s.turns) for s in sessions))


def _tokens(sessions: tuple[Session, ...]) -> tuple[int, int]:
    turns = [turn for session in sessions for turn in session.turns]
    return sum(turn.prompt_tokens for turn in turns), sum(turn.output_tokens for turn in turns)


def _percentile(requests: list[Request], name: str, rank: int) -> float:
    values = [getattr(request, name.lower()) for request in requests]
    return 1000 * float(np.percentile([each for each in values if each is not None], rank))


def main(data: Path, seed: int) -> None:
    machine = importlib.import_module("tests.emulated.machine")
    by_name, misses = workloads(data.resolve()), 0
    with (
        tempfile.TemporaryDirectory() as folder,
        emulated(study_of(by_name), machine.environment(folder)) as server,
    ):
        for name in by_name:
            found = server.compare(name, seed)
            load = found.load
            print(f"\n{name}: {load.requests} requests, after {len(load.warmup)} of warm-up")
            print(f"{found.measured.delayed or '':14}{'server':>14}{'ours':>14}{'error':>8}")
            for figure, theirs, ours, error in found.rows():
                missed = any(key in figure and abs(error) > x for key, x in TOLERANCES.items())
                misses += missed
                print(f"{figure:14}{theirs:14,.3f}{ours:14,.3f}{error:+8.1%}{'  missed' * missed}")
            sys.stdout.flush()
        for key, read, sent in server.mean_lengths():
            misses += abs(read / sent - 1) > TOLERANCES["mean"]
            print(f"Mean {key} by /metrics: {read:,.1f}, and {sent:,.1f} were sent.")
    if misses:
        sys.exit(f"{misses} figures are outside their tolerance.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1)
