"""What a server's own counters say of the load that it met."""

from dataclasses import dataclass
from statistics import fmean

from optiserve.config.dimension import is_number
from optiserve.records.metrics import Metrics
from optiserve.records.trial import Repeat
from optiserve.report.comparison import Side
from optiserve.store.stored import StoredRun

FULL_CACHE = 0.95


@dataclass(frozen=True)
class Pressure:
    """What one configuration's server went through under one benchmark run."""

    preemptions: int
    requests: int
    cache_peak: float
    running_mean: float
    running_peak: int
    waiting_mean: float
    hit_rate: float | None
    step_decodes: float
    """Tokens decoded in an average step of one replica, at the heaviest level."""
    step_tokens: float
    """The same with the prompts' tokens."""
    ceiling: int | None
    """The most requests that `max-num-seqs` lets run, over all replicas."""

    @property
    def cache_binds(self) -> bool:
        return self.cache_peak >= FULL_CACHE or self.preemptions > 0.01 * self.requests

    @property
    def ceiling_binds(self) -> bool:
        return self.ceiling is not None and self.running_peak >= self.ceiling


def pressure_on(stored: StoredRun, side: Side, run: str) -> Pressure | None:
    """None if the server reported no counters."""
    repeats = telling_repeats(side, run)
    counters = [repeat.counters for repeat in repeats if repeat.counters]
    if not counters:
        return None
    queries = sum(each.prefix_queries for each in counters)
    hit_rate = sum(each.prefix_hits for each in counters) / queries if queries else None
    settings = stored.state.effective | {k: v for k, v in side.settings.items() if v is not None}
    width, ceiling = settings.get("data-parallel-size"), settings.get("max-num-seqs")
    replicas = width if isinstance(width, int) else 1

    def per_step(prompt_share: float) -> float:
        loads = ([_step_tokens(each.metrics, prompt_share) for each in r.levels] for r in repeats)
        return fmean(map(max, loads)) / replicas

    return Pressure(
        preemptions=sum(each.preemptions for each in counters),
        requests=sum(level.metrics.judged for repeat in repeats for level in repeat.levels),
        cache_peak=max(each.kv_usage_peak for each in counters),
        running_mean=fmean(each.running_mean for each in counters),
        running_peak=max(each.running_peak for each in counters),
        waiting_mean=fmean(each.waiting_mean for each in counters),
        hit_rate=hit_rate,
        step_decodes=per_step(0),
        step_tokens=per_step(1 - (hit_rate or 0)),
        ceiling=ceiling * replicas if isinstance(ceiling, int) else None,
    )


def slack_limits(stored: StoredRun, side: Side) -> dict[str, str]:
    """The flags whose limit no benchmark run reached, each with the evidence."""
    runs = stored.config.benchmark.runs
    pressures = [each for run in runs if (each := pressure_on(stored, side, run.name))]
    if len(pressures) < len(runs):
        return {}
    slack = {}
    closed = [run.workload for run in runs if run.workload and run.workload.concurrency]
    streams = max(each.concurrency or 0 for each in closed) if len(closed) == len(runs) else None
    peak, ceiling = max(each.running_peak for each in pressures), pressures[0].ceiling
    # The gauge is sampled, so it may miss the very top.
    if ceiling and peak < 0.9 * ceiling:
        slack["max-num-seqs"] = f"at most {peak} requests ran at once, of the {ceiling} allowed"
    elif ceiling and streams and streams <= ceiling:
        slack["max-num-seqs"] = f"{streams} streams never need more than the {ceiling} allowed"
    if (cache := max(each.cache_peak for each in pressures)) < 0.5:
        for flag in ("gpu-memory-utilization", "kv-cache-memory-bytes"):
            slack[flag] = f"the KV cache was never more than {cache:.0%} full"
    budget = {**stored.state.effective, **side.settings}.get("max-num-batched-tokens")
    if streams and is_number(budget) and not any(each.dataset for each in closed):
        tokens = streams * max(each.prompt_tokens or 0 for each in closed)
        if tokens < budget:
            whole = f"all streams' prompts together are {tokens:,} tokens"
            slack["max-num-batched-tokens"] = f"{whole}, of the {budget:,} allowed in a step"
    return slack


def telling_repeats(side: Side, run: str) -> list[Repeat]:
    """The scored repeats. An overloaded probe fills the cache whatever the wall is."""
    if scored := [repeat for repeat in side.repeats(run) if repeat.levels]:
        return scored
    probes = [probe for probe in side.repeats(run, "probe") if probe.levels]
    return sorted(probes, key=lambda probe: probe.levels[0].rate or 0.0)[:1]


def _step_tokens(metrics: Metrics, prompt_share: float) -> float:
    """Every running request gains a token a step, so TPOT is the length of a step."""
    if metrics.tpot is None:
        return 0.0
    prompts = metrics.total_tokens_per_second - metrics.output_tokens_per_second
    return (metrics.output_tokens_per_second + prompts * prompt_share) * metrics.tpot.mean / 1000
