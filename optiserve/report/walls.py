"""A configuration's bottleneck, or "wall": the cache's capacity, latency, compute or neither."""

from optiserve.gpus.catalogue import card_of, find_card
from optiserve.plan.step_time import ridge_point
from optiserve.records.failure import FailureKind
from optiserve.records.machine import is_cpu_build
from optiserve.report.classes import miss_text, weak_spot_of
from optiserve.report.comparison import Arm, chosen_trial
from optiserve.report.facts import run_suffix
from optiserve.report.finding import Finding, Wall
from optiserve.report.latency_advice import latency_advice
from optiserve.report.server_load import ServerLoad, representative_repeats, server_load
from optiserve.report.wording import count, number
from optiserve.store.stored import StoredRun

_NEAR_RIDGE = 0.75
"""From this share of the ridge point on, a step grows almost in proportion to its tokens."""
_PAST_RIDGE = 1.5
"""Prompts arrive in lumps, so with them counted the average step must lie this far past it."""
_STANDING_QUEUE = 0.5
"""A queue counts as lasting if this many requests wait on average."""
_HIGHEST_UTILIZATION = 0.95
"""From here on, raising `gpu-memory-utilization` is not advised."""
_COMPUTE_ADVICE = (
    "Scheduler limits now mostly trade TTFT against TPOT. More needs less arithmetic or more "
    "GPUs: quantized weights, shorter or shared prompts, or another replica."
)


def find_wall(stored: StoredRun, arm: Arm, run: str) -> Finding | None:
    """Return the wall in one run. An arm that served nothing has none, unless memory stopped it."""
    who, where = arm.phrase.capitalize(), run_suffix(stored.config, run, " in ")
    failure = arm.result.failure
    if failure and failure.kind in (FailureKind.OUT_OF_MEMORY, FailureKind.CANNOT_FIT):
        remedy = "Lower max-model-len, or give it more GPUs with tensor-parallel-size."
        return Finding("capacity", f"{who} is at the capacity wall", f"{failure}", remedy)
    if not representative_repeats(arm, run):
        return None
    if (load := server_load(stored, arm, run)) is None:
        return Finding(
            "unknown",
            f"{who}'s wall is not known{where}",
            "Its server reported no counters.",
            "Leave disable-log-stats off, so that /metrics shows the cache and the queue.",
        )
    ridge, spot = _ridge(stored, arm), weak_spot_of(stored.config, arm, run)
    missed = spot.limit if spot and spot.gave_way else None
    # Queued streams lose throughput even inside the SLO; a rate is served anyway.
    streams = all(level.rate is None for r in arm.repeats(run) for level in r.levels)
    step = max(load.step_decodes / _NEAR_RIDGE, load.step_tokens / _PAST_RIDGE)
    wall: Wall
    if load.cache_binds:
        wall, advice = "capacity", cache_advice(stored, arm)
    elif ridge and step >= ridge:
        wall, advice = "compute", _COMPUTE_ADVICE
    elif missed or (streams and load.max_running_binds and load.waiting_mean >= _STANDING_QUEUE):
        wall, advice = "latency", latency_advice(stored, arm, run, load, spot if missed else None)
    else:
        wall, advice = "neither", _headroom_advice(stored, arm)
    title = f"{who} is at {'' if wall == 'neither' else 'the '}{wall} wall{where}"
    evidence = _evidence(load, ridge)
    if missed and spot and spot.group and (slo := stored.config.slo):
        evidence += f" The class {spot.group} gives way first, {miss_text(slo, spot)}."
        advice += " Or give that class replicas of its own, where no other can slow it."
    elif missed:
        evidence += f" The limit that gives way is slo.{missed}."
    return Finding(wall, title, evidence, advice)


def _ridge(stored: StoredRun, arm: Arm) -> float | None:
    """Return the step size, in tokens, from which the card is compute-bound, if that is known."""
    machine = stored.state.machines.get(arm.launches[0].worker or "")
    if machine and machine.gpus:
        card = card_of(machine.gpus[0])
    elif name := stored.config.engine.gpu:
        card = find_card(name)
    else:
        return None
    return ridge_point(card) if card.catalogued else None


def _evidence(load: ServerLoad, ridge: float | None) -> str:
    preempted = count(load.preemptions, "preemption") if load.preemptions else "no preemption"
    ceiling = f", which is the max-num-seqs ceiling, with {load.waiting_mean:,.1f} waiting"
    step = f"A step held about {number(load.step_tokens)} tokens, prompts included"
    sentences = [
        f"The KV cache peaked at {load.cache_peak:.0%}, with {preempted} in "
        f"{count(load.requests, 'request')}",
        f"On average {load.running_mean:,.1f} requests ran at once, and "
        f"{load.running_peak} at most{ceiling if load.max_running_binds else ''}",
        f"{step}, against a ridge point of {ridge:.0f}"
        if ridge
        else f"{step}; this hardware's ridge point is not known, so compute is not ruled out",
    ]
    return ". ".join(sentences) + "."


def cache_advice(stored: StoredRun, arm: Arm) -> str:
    """Return the ways to a larger KV cache that this arm has not yet taken."""
    settings = {**stored.state.effective, **arm.settings}
    fraction = settings.get("gpu-memory-utilization")
    ways = []
    if settings.get("kv-cache-memory-bytes") or settings.get("num-gpu-blocks-override"):
        ways.append("raise or remove its fixed size")
    elif is_cpu_build(stored.state.versions.get("vllm")):
        ways.append("raise VLLM_CPU_KVCACHE_SPACE")
    elif isinstance(fraction, float) and fraction < _HIGHEST_UTILIZATION:
        ways.append(f"raise gpu-memory-utilization from {fraction:g}")
    if not str(settings.get("kv-cache-dtype")).startswith("fp8"):
        ways.append("set kv-cache-dtype to fp8 (about twice the tokens; check the output)")
    ways.append("spread the model over more GPUs with tensor-parallel-size")
    return f"Make room in the cache: {', or '.join(ways)}."


def _headroom_advice(stored: StoredRun, arm: Arm) -> str:
    advice, is_chosen = "Its limits need no change", chosen_trial(stored) is arm.result
    if is_chosen and arm.result.trial.is_baseline:
        advice = "Keep the defaults"
    elif is_chosen and stored.state.shown_verdict.outcome == "better":
        advice = "Keep these settings"
    if arm.result.estimates and stored.config.scores_capacity:
        return f"{advice}: a constraint or the queue's growth sets the capacity, and not the SLO."
    needed = "`load: capacity`" if stored.config.slo else "an slo and `load: capacity`"
    return f"{advice} for this load. To see how much more it carries, set {needed}."
