"""The simulated server: the scheduler on the planner's step time, and the counters it shows."""

import math
from itertools import starmap

from optiserve.config.study import StudyConfig
from optiserve.plan.engine_args import whole
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import Settings
from optiserve.records.measurement import Backlog, GpuUsage, Measurement, ServerCounters
from optiserve.records.notices import Notice, TrialWarning
from optiserve.records.request import LoadLevel, Request
from optiserve.simulation.client import Client, Frontend
from optiserve.simulation.scheduler import Limits, Scheduler, SchedulerStats
from optiserve.simulation.sequence import Sequence
from optiserve.traffic.synthetic import Traffic

MODELLED = frozenset(
    {
        *("max-num-seqs", "max-num-active-seqs", "max-num-batched-tokens", "performance-mode"),
        *("enable-chunked-prefill", "long-prefill-token-threshold"),
        *("enable-prefix-caching", "block-size", "max-model-len"),
        *("gpu-memory-utilization", "kv-cache-memory-bytes", "num-gpu-blocks-override"),
        *("kv-cache-dtype", "quantization", "cpu-offload-gb", "enforce-eager"),
        *("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"),
        *("enable-extensible-kv-cache", "language-model-only", "max-num-scheduled-tokens"),
    }
)
"""The flags that the simulated speed follows."""


def unmodelled(config: StudyConfig) -> list[Notice]:
    """Return a warning for whatever the study tunes, or leans on, that simulated speed ignores."""
    tuned = [name for name in (*config.tune, *config.tune_env) if name not in MODELLED]
    given = {name.partition(".")[0] for name, value in config.server.items() if value}
    fixed = [name for name in ("speculative-config", "enable-lora") if name in given]
    warnings = [TrialWarning.UNMODELLED_TUNED(flag=name) for name in tuned]
    warnings += [TrialWarning.UNMODELLED_FIXED(flag=name) for name in fixed]
    return warnings


class Server:
    """A launched configuration, with one scheduler for each data-parallel replica."""

    def __init__(self, step: StepTime, settings: Settings, kv_tokens: int, context: int) -> None:
        args = step.args
        self._cost, self._replicas = step.seconds, args.data_parallel
        self._frontend = Frontend(step.constants.request_seconds, context)

        def cap(flag: str) -> int | None:
            return whole(settings, flag) if settings.get(flag) else None

        scheduled = cap("max-num-scheduled-tokens") or args.max_num_batched_tokens
        self._limits = Limits(
            max_num_seqs=min(args.max_num_seqs, cap("max-num-active-seqs") or args.max_num_seqs),
            token_budget=min(step.token_budget, scheduled * args.pipeline_parallel),
            # Windowed layers let vLLM hold a longer request than its count of tokens suggests.
            blocks=math.ceil(max(kv_tokens, context) / args.block_size),
            block_size=args.block_size,
            longest_chunk=cap("long-prefill-token-threshold"),
            chunked_prefill=args.chunked_prefill,
            prefix_caching=args.prefix_caching,
        )

    def serve(
        self, levels: list[Traffic], seed: int, slowdown: float, give_up: Backlog | None = None
    ) -> Measurement:
        """Run each level on an idle server with a cold cache. `slowdown` stretches each step."""
        served: list[LoadLevel] = []
        stats: list[SchedulerStats] = []
        seconds, abandoned = 0.0, False
        for index, traffic in enumerate(levels):
            replicas = [
                Scheduler(self._limits, self._cost, slowdown) for _ in range(self._replicas)
            ]
            client = Client(replicas, self._frontend, traffic.streams)
            sequences = starmap(Sequence, traffic.arrivals(seed + index))
            requests = client.run(sequences, traffic.duration, give_up)
            window = _window(requests, traffic)
            streams = traffic.streams if traffic.rate is None else None
            served.append(LoadLevel(requests, window, streams, traffic.rate))
            seconds += max((request.end for request in requests), default=traffic.duration)
            stats += [replica.stats for replica in replicas]
            abandoned |= client.abandoned
        busy = sum(each.busy_seconds for each in stats) / self._replicas
        gpu = GpuUsage(utilization_mean=min(1.0, busy / seconds))
        return Measurement(served, seconds, self._counters(stats, seconds), gpu, abandoned)

    def _counters(self, stats: list[SchedulerStats], seconds: float) -> ServerCounters:
        return ServerCounters(
            preemptions=sum(each.preemptions for each in stats),
            prefix_hits=sum(each.prefix_hits for each in stats),
            prefix_queries=sum(each.prefix_queries for each in stats),
            running_mean=sum(each.running_seconds for each in stats) / seconds,
            running_peak=self._replicas * max(each.running_peak for each in stats),
            waiting_mean=sum(each.waiting_seconds for each in stats) / seconds,
            waiting_peak=self._replicas * max(each.waiting_peak for each in stats),
            kv_usage_peak=max(each.blocks_peak for each in stats) / self._limits.blocks,
        )


def _window(requests: list[Request], traffic: Traffic) -> tuple[float, float]:
    """Return the span from the first request to the last token, less warm-up and cool-down."""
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
