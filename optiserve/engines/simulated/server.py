"""A launched configuration: schedulers on the step-time model, and the counters that they show."""

import math
from dataclasses import dataclass

from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.traffic import Traffic
from optiserve.plan.engine_args import whole
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import Settings
from optiserve.records.measurement import Backlog, GpuUsage, Measurement, ServerCounters
from optiserve.records.notices import (
    Notice,
    TrialWarning,
)
from optiserve.records.request import LoadLevel, Request
from optiserve.simulation.client import Client, Frontend
from optiserve.simulation.scheduler import Limits, Scheduler

MODELLED = frozenset(
    {
        *("max-num-seqs", "max-num-active-seqs", "max-num-batched-tokens", "performance-mode"),
        *("enable-chunked-prefill", "disable-chunked-prefill", "long-prefill-token-threshold"),
        *("enable-prefix-caching", "disable-prefix-caching", "block-size", "max-model-len"),
        *("gpu-memory-utilization", "kv-cache-memory-bytes", "num-gpu-blocks-override"),
        *("kv-cache-dtype", "quantization", "cpu-offload-gb", "enforce-eager"),
        *("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"),
        *("enable-extensible-kv-cache", "language-model-only", "max-num-scheduled-tokens"),
    }
)


def unmodelled(config: StudyConfig) -> list[Notice]:
    """Return a warning for whatever the study tunes, or leans on, that simulated speed ignores."""
    tuned = [name for name in (*config.tune, *config.tune_env) if name not in MODELLED]
    given = {name.partition(".")[0] for name, value in config.server.items() if value}
    fixed = [name for name in ("speculative-config", "enable-lora") if name in given]
    warnings = [TrialWarning.UNMODELLED_TUNED(flag=name) for name in tuned]
    warnings += [TrialWarning.UNMODELLED_FIXED(flag=name) for name in fixed]
    return warnings


@dataclass(frozen=True)
class Server:
    step: StepTime
    limits: Limits
    max_model_len: int

    @classmethod
    def of(
        cls, step: StepTime, settings: Settings, kv_cache_tokens: int, max_model_len: int
    ) -> "Server":
        args = step.args

        def cap(flag: str) -> int | None:
            return whole(settings, flag) if settings.get(flag) else None

        scheduled = cap("max-num-scheduled-tokens") or args.max_num_batched_tokens
        limits = Limits(
            max_num_seqs=min(args.max_num_seqs, cap("max-num-active-seqs") or args.max_num_seqs),
            token_budget=min(step.token_budget, scheduled * args.pipeline_parallel),
            # Windowed layers let vLLM hold a longer request than its count of tokens suggests.
            blocks=math.ceil(max(kv_cache_tokens, max_model_len) / args.block_size),
            block_size=args.block_size,
            longest_chunk=cap("long-prefill-token-threshold"),
            chunked_prefill=args.chunked_prefill,
            prefix_caching=args.prefix_caching,
        )
        return cls(step, limits, max_model_len)

    def serve(
        self, levels: list[Traffic], seed: int, slowdown: float, give_up: Backlog | None = None
    ) -> Measurement:
        """Each level meets an idle server and a cold cache. Steps take `slowdown` times as long."""
        frontend = Frontend(self.step.constants.request_seconds, self.max_model_len)
        served: list[LoadLevel] = []
        used: list[Scheduler] = []
        seconds, abandoned = 0.0, False
        for index, traffic in enumerate(levels):
            replicas = [
                Scheduler(self.limits, self.step.seconds, slowdown)
                for _ in range(self.step.args.data_parallel)
            ]
            client = Client(replicas, frontend, traffic.streams)
            requests = client.run(traffic.sequences(seed + index), traffic.duration, give_up)
            window = _window(requests, traffic)
            streams = traffic.streams if traffic.rate is None else None
            served.append(LoadLevel(requests, window, streams, traffic.rate))
            seconds += max((request.end for request in requests), default=traffic.duration)
            used += replicas
            abandoned |= client.abandoned
        width = self.step.args.data_parallel
        busy = sum(replica.tally.busy_seconds for replica in used) / width
        gpu = GpuUsage(utilization_mean=min(1.0, busy / seconds))
        return Measurement(served, seconds, self._counters(used, seconds), gpu, abandoned)

    def _counters(self, used: list[Scheduler], seconds: float) -> ServerCounters:
        tallies, width = [replica.tally for replica in used], self.step.args.data_parallel
        return ServerCounters(
            preemptions=sum(tally.preemptions for tally in tallies),
            prefix_hits=sum(tally.prefix_hits for tally in tallies),
            prefix_queries=sum(tally.prefix_queries for tally in tallies),
            running_mean=sum(tally.running_seconds for tally in tallies) / seconds,
            running_peak=width * max(tally.running_peak for tally in tallies),
            waiting_mean=sum(tally.waiting_seconds for tally in tallies) / seconds,
            waiting_peak=width * max(tally.waiting_peak for tally in tallies),
            kv_usage_peak=max(tally.blocks_peak for tally in tallies) / self.limits.blocks,
        )


def _window(requests: list[Request], traffic: Traffic) -> tuple[float, float]:
    """From the first request to the last token, less the profile's warm-up and cool-down."""
    if not requests:
        return 0.0, traffic.duration
    opens, closes = requests[0].start, max(request.end for request in requests)
    if math.isfinite(traffic.duration):
        warm, cool = (
            x * traffic.duration if x < 1 else x for x in (traffic.warmup, traffic.cooldown)
        )
        trimmed = opens + warm, min(closes, traffic.duration - cool)
    else:
        count = len(requests)
        first, last = (int(x * count if x < 1 else x) for x in (traffic.warmup, traffic.cooldown))
        ends = sorted(request.end for request in requests)
        trimmed = requests[min(first, count - 1)].start, ends[max(count - 1 - last, 0)]
    return trimmed if trimmed[0] < trimmed[1] else (opens, closes)
