"""Which wall a configuration is against: capacity, latency, compute or neither."""

from collections import Counter
from dataclasses import dataclass

from optiserve.gpus.catalogue import card_of, find_card
from optiserve.plan.step_time import ridge_point
from optiserve.records.failure import FailureKind
from optiserve.records.metrics import Metrics
from optiserve.records.trial import Repeat
from optiserve.report.comparison import Side
from optiserve.report.finding import Finding
from optiserve.report.wording import count, number
from optiserve.store.stored import StoredRun

FULL_CACHE = 0.95
NEAR_RIDGE = 0.75
"""From this share of the ridge point on, a step grows almost in proportion to its tokens."""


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
    step_tokens: float
    """Decoded and prefilled in an average step of one replica, at the heaviest level."""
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
    repeats = _telling_repeats(side, run)
    counters = [repeat.counters for repeat in repeats if repeat.counters]
    if not counters:
        return None
    queries = sum(each.prefix_queries for each in counters)
    hit_rate = sum(each.prefix_hits for each in counters) / queries if queries else None
    settings = stored.state.effective | {k: v for k, v in side.settings.items() if v is not None}
    replicas, ceiling = settings.get("data-parallel-size"), settings.get("max-num-seqs")
    replicas = replicas if isinstance(replicas, int) else 1
    heaviest = [
        max(_step_tokens(level.metrics, hit_rate or 0.0) for level in repeat.levels)
        for repeat in repeats
    ]
    return Pressure(
        preemptions=sum(each.preemptions for each in counters),
        requests=sum(level.metrics.judged for repeat in repeats for level in repeat.levels),
        cache_peak=max(each.kv_usage_peak for each in counters),
        running_mean=sum(each.running_mean for each in counters) / len(counters),
        running_peak=max(each.running_peak for each in counters),
        waiting_mean=sum(each.waiting_mean for each in counters) / len(counters),
        hit_rate=hit_rate,
        step_tokens=sum(heaviest) / len(heaviest) / replicas,
        ceiling=ceiling * replicas if isinstance(ceiling, int) else None,
    )


def find_wall(stored: StoredRun, side: Side, run: str) -> Finding | None:
    """None for a configuration that served nothing, unless it was memory that stopped it."""
    who = "The baseline" if side.result.trial.is_baseline else side.name.capitalize()
    where = f" in {run}" if len(stored.config.benchmark.runs) > 1 else ""
    failure = side.result.failure
    if failure and failure.kind in (FailureKind.OUT_OF_MEMORY, FailureKind.CANNOT_FIT):
        remedy = "Lower max-model-len, or give it more GPUs with tensor-parallel-size."
        return Finding("capacity", f"{who} is at the capacity wall", f"{failure}", remedy)
    if not _telling_repeats(side, run):
        return None
    pressure = pressure_on(stored, side, run)
    if pressure is None:
        return Finding(
            "unknown",
            f"{who}'s wall is not known{where}",
            "Its server reported no counters.",
            "Leave disable-log-stats off, so that /metrics shows the cache and the queue.",
        )
    ridge, missed = _ridge(stored, side), _missed_limit(stored, side, run)
    evidence = _evidence(pressure, ridge, missed)
    if pressure.cache_binds:
        title = f"{who} is at the capacity wall{where}"
        return Finding("capacity", title, evidence, _more_cache(stored, side))
    if ridge and pressure.step_tokens >= NEAR_RIDGE * ridge:
        return Finding("compute", f"{who} is at the compute wall{where}", evidence, _LESS_WORK)
    # Streams that wait for a seat lose throughput even inside the SLO; a rate is served anyway.
    streams = all(level.rate is None for r in side.repeats(run) for level in r.levels)
    if missed or (streams and pressure.ceiling_binds and pressure.waiting_mean >= 0.5):
        title = f"{who} is at the latency wall{where}"
        return Finding("latency", title, evidence, _faster(pressure, missed))
    return Finding("neither", f"{who} is at neither wall{where}", evidence, _stay(stored, side))


_LESS_WORK = (
    "Scheduler limits can now only trade TTFT against TPOT. More needs less arithmetic or more "
    "GPUs: quantized weights, shorter or shared prompts, or another replica."
)


def _telling_repeats(side: Side, run: str) -> list[Repeat]:
    """The scored repeats. An overloaded probe fills the cache whatever the wall is."""
    if scored := [repeat for repeat in side.repeats(run) if repeat.levels]:
        return scored
    probes = [probe for probe in side.repeats(run, "probe") if probe.levels]
    return sorted(probes, key=lambda probe: probe.levels[0].rate or 0.0)[:1]


def _step_tokens(metrics: Metrics, hit_rate: float) -> float:
    """Every running request gains a token a step, so TPOT is the length of a step."""
    if metrics.tpot is None:
        return 0.0
    prompts = metrics.total_tokens_per_second - metrics.output_tokens_per_second
    return (metrics.output_tokens_per_second + prompts * (1 - hit_rate)) * metrics.tpot.mean / 1000


def _ridge(stored: StoredRun, side: Side) -> float | None:
    engine = stored.config.engine
    machine = stored.state.machines.get(side.launches[0].worker or "")
    if machine and machine.gpus:
        card = card_of(machine.gpus[0])
    elif engine.gpu:
        card = find_card(engine.gpu)
    else:
        return None
    return ridge_point(card) if card.catalogued else None


def _missed_limit(stored: StoredRun, side: Side, run: str) -> str | None:
    """The limit that gives way first, if this load or a heavier one that was tried misses it."""
    slo = stored.config.slo
    if slo is None:
        return None
    misses: Counter[str] = Counter()
    by_load: dict[tuple[float, ...], list[Metrics]] = {}
    for repeat in (*side.repeats(run), *side.repeats(run, "probe")):
        for level in repeat.levels:
            by_load.setdefault((level.rate or 0, level.concurrency or 0), []).append(level.metrics)
    for _, pooled in sorted(by_load.items()):
        for metrics in pooled:
            misses.update({name: n for name, n in metrics.misses.items() if name != "errors"})
        if sum(each.met for each in pooled) < slo.attainment * sum(each.judged for each in pooled):
            break
    else:
        if side.capacity(run) is None:
            return None
    return misses.most_common(1)[0][0] if misses else None


def _evidence(pressure: Pressure, ridge: float | None, missed: str | None) -> str:
    preempted = (
        count(pressure.preemptions, "preemption") if pressure.preemptions else "no preemption"
    )
    ceiling = f", which is the max-num-seqs ceiling, with {number(pressure.waiting_mean)} waiting"
    step = f"A step held about {number(pressure.step_tokens)} tokens, prompts included"
    sentences = [
        f"The KV cache peaked at {pressure.cache_peak:.0%}, with {preempted} in "
        f"{count(pressure.requests, 'request')}",
        f"{number(pressure.running_mean)} requests ran at once on average and "
        f"{pressure.running_peak} at most{ceiling if pressure.ceiling_binds else ''}",
        f"{step}, against a ridge point of {ridge:.0f}"
        if ridge
        else f"{step}; this hardware's ridge point is not known, so compute is not ruled out",
    ]
    if missed:
        sentences.append(f"The limit that gives way is slo.{missed}")
    return ". ".join(sentences) + "."


def _more_cache(stored: StoredRun, side: Side) -> str:
    settings = stored.state.effective | side.settings
    fraction = settings.get("gpu-memory-utilization")
    ways = []
    if settings.get("kv-cache-memory-bytes") or settings.get("num-gpu-blocks-override"):
        ways.append("raise or remove its fixed size")
    elif stored.state.versions.get("vllm", "").endswith("+cpu"):
        ways.append("raise VLLM_CPU_KVCACHE_SPACE")
    elif isinstance(fraction, float) and fraction < 0.95:
        ways.append(f"raise gpu-memory-utilization from {fraction:g}")
    if not str(settings.get("kv-cache-dtype")).startswith("fp8"):
        ways.append("set kv-cache-dtype to fp8 (about twice the tokens; check the output)")
    ways.append("spread the model over more GPUs with tensor-parallel-size")
    return f"Make room in the cache: {', or '.join(ways)}."


def _faster(pressure: Pressure, missed: str | None) -> str:
    if pressure.ceiling_binds and missed != "tpot":
        return "Requests queue behind max-num-seqs while the cache has room: raise it."
    if missed == "ttft":
        return "Raise max-num-batched-tokens, so that a prompt is read in fewer steps."
    return (
        "Shorten the step: lower max-num-batched-tokens or max-num-seqs. If one request alone is "
        "too slow, try tensor-parallel-size, quantized weights or speculative decoding."
    )


def _stay(stored: StoredRun, side: Side) -> str:
    verdict = stored.state.verdict
    advice = "Keep the defaults" if side.result.trial.is_baseline else "Keep these settings"
    if verdict and verdict.outcome == "better" and verdict.winner != side.result.number:
        advice = "Its limits need no change"
    needed = "`load: capacity`" if stored.config.slo else "an slo and `load: capacity`"
    return f"{advice} for this load. To see how much more it carries, set {needed}."
