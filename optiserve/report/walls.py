"""Which wall a configuration is against: capacity, latency, compute or neither."""

from collections import Counter

from optiserve.gpus.catalogue import card_of, find_card
from optiserve.plan.step_time import ridge_point
from optiserve.records.failure import FailureKind
from optiserve.records.machine import is_cpu_build
from optiserve.records.metrics import Metrics
from optiserve.report.comparison import Side
from optiserve.report.finding import Finding
from optiserve.report.pressure import Pressure, pressure_on, telling_repeats
from optiserve.report.wording import count, number
from optiserve.store.stored import StoredRun

NEAR_RIDGE = 0.75
"""From this share of the ridge point on, a step grows almost in proportion to its tokens."""
PAST_RIDGE = 1.5
"""Prompts arrive in lumps, so with them counted the average step must lie this far past it."""
_LESS_WORK = (
    "Scheduler limits now mostly trade TTFT against TPOT. More needs less arithmetic or more "
    "GPUs: quantized weights, shorter or shared prompts, or another replica."
)


def find_wall(stored: StoredRun, side: Side, run: str) -> Finding | None:
    """None for a configuration that served nothing, unless it was memory that stopped it."""
    who = side.phrase.capitalize()
    where = f" in {run}" if len(stored.config.benchmark.runs) > 1 else ""
    failure = side.result.failure
    if failure and failure.kind in (FailureKind.OUT_OF_MEMORY, FailureKind.CANNOT_FIT):
        remedy = "Lower max-model-len, or give it more GPUs with tensor-parallel-size."
        return Finding("capacity", f"{who} is at the capacity wall", f"{failure}", remedy)
    if not telling_repeats(side, run):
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
    if ridge and (
        pressure.step_decodes >= NEAR_RIDGE * ridge or pressure.step_tokens >= PAST_RIDGE * ridge
    ):
        return Finding("compute", f"{who} is at the compute wall{where}", evidence, _LESS_WORK)
    # Streams that wait for a seat lose throughput even inside the SLO; a rate is served anyway.
    streams = all(level.rate is None for r in side.repeats(run) for level in r.levels)
    if missed or (streams and pressure.ceiling_binds and pressure.waiting_mean >= 0.5):
        title = f"{who} is at the latency wall{where}"
        return Finding("latency", title, evidence, _faster(pressure, missed))
    return Finding("neither", f"{who} is at neither wall{where}", evidence, _stay(stored, side))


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
    ceiling = f", which is the max-num-seqs ceiling, with {pressure.waiting_mean:,.1f} waiting"
    step = f"A step held about {number(pressure.step_tokens)} tokens, prompts included"
    sentences = [
        f"The KV cache peaked at {pressure.cache_peak:.0%}, with {preempted} in "
        f"{count(pressure.requests, 'request')}",
        f"On average {pressure.running_mean:,.1f} requests ran at once, and "
        f"{pressure.running_peak} at most{ceiling if pressure.ceiling_binds else ''}",
        f"{step}, against a ridge point of {ridge:.0f}"
        if ridge
        else f"{step}; this hardware's ridge point is not known, so compute is not ruled out",
    ]
    if missed:
        sentences.append(f"The limit that gives way is slo.{missed}")
    return ". ".join(sentences) + "."


def _more_cache(stored: StoredRun, side: Side) -> str:
    settings = {**stored.state.effective, **side.settings}
    fraction = settings.get("gpu-memory-utilization")
    ways = []
    if settings.get("kv-cache-memory-bytes") or settings.get("num-gpu-blocks-override"):
        ways.append("raise or remove its fixed size")
    elif is_cpu_build(stored.state.versions.get("vllm")):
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
