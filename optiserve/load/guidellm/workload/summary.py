"""Hands the senders' records to GuideLLM, for its report and the figures under its own names."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from guidellm.benchmark.schemas import (
    BenchmarkConfig,
    GenerativeBenchmark,
    GenerativeBenchmarkAccumulator,
    GenerativeBenchmarksReport,
)
from guidellm.scheduler import AsyncPoissonStrategy, ConcurrentStrategy, SchedulerState
from guidellm.schemas import GenerativeRequestStats, RequestInfo, UsageMetrics
from guidellm.schemas.base.info import RequestTimings

from optiserve.load.guidellm.job import Job
from optiserve.load.guidellm.report import files_of, reported
from optiserve.load.guidellm.scenario import scenario_of
from optiserve.load.guidellm.workload.sender import Sent
from optiserve.records.request import LoadLevel
from optiserve.records.traffic import Load

_STATUSES = {"ok": "completed", "error": "errored", "cut_off": "cancelled"}


def summarise(
    job: Job, load: Load, sent: Sequence[Sent], origin: float, processes: int
) -> tuple[list[LoadLevel], dict[str, str]]:
    """Return the one level, whose window runs from the first request to the end of the last."""
    sent = sorted(sent, key=lambda each: each.request.start)
    opens, closes = sent[0].request.start, max(each.request.end for each in sent)
    epoch = time.time() - time.monotonic()
    counts = Counter(each.request.status for each in sent)
    state = SchedulerState(
        num_processes=processes,
        start_time=epoch + origin,
        end_time=epoch + closes,
        start_requests_time=epoch + opens,
        end_requests_time=epoch + closes,
        created_requests=len(sent),
        processed_requests=len(sent),
        successful_requests=counts["ok"],
        errored_requests=counts["error"],
        cancelled_requests=counts["cut_off"],
    )
    scenario = scenario_of(job, load)
    accumulator = GenerativeBenchmarkAccumulator(config=_config(load, scenario.spec))
    timings = accumulator.timings
    timings.request_start = timings.measure_start = epoch + opens
    timings.request_end = timings.measure_end = epoch + closes
    kept = (accumulator.completed, accumulator.errored, accumulator.incomplete)
    by_status = dict(zip(_STATUSES, kept, strict=True))
    for number, each in enumerate(sent):
        stats = _stats(str(number), each, epoch)
        by_status[each.request.status].requests_stats.append(stats)
        accumulator.scheduler_metrics.update_estimate(state, stats)
    benchmark = GenerativeBenchmark.compile(accumulator, state)
    level = LoadLevel(
        requests=[replace(each.request, start=each.request.start - opens) for each in sent],
        window=(0.0, closes - opens),
        concurrency=load.streams,
        rate=load.rate,
        reported=reported(benchmark.metrics),
    )
    return [level], files_of(GenerativeBenchmarksReport(config=scenario, benchmarks=[benchmark]))


def _config(load: Load, spec: Any) -> Any:
    if load.rate is None:
        strategy = ConcurrentStrategy(streams=load.streams)
    else:
        strategy = AsyncPoissonStrategy(rate=load.rate)
    return BenchmarkConfig(
        run_id=str(uuid.uuid4()),
        run_index=0,
        strategy=strategy,
        constraints={"max_requests": {"count": load.requests}},
        sample_size=0,
        slo=spec.metrics.slo,
        confidence=None,
        warnings=[],
        profile=spec.profile.model_dump(),
        requests={},
        backend={},
        environment={},
    )


def _stats(name: str, sent: Sent, epoch: float) -> Any:
    request = sent.request
    start, end = epoch + request.start, epoch + request.end
    first = None if request.ttft is None else start + request.ttft
    timings = RequestTimings(
        targeted_start=start - request.dispatch_delay,
        **dict.fromkeys(("queued", "dequeued", "resolve_start", "request_start"), start),
        first_token_iteration=first,
        first_output_token_iteration=sent.first_output and epoch + sent.first_output,
        last_token_iteration=first and first + (request.decode or 0.0),
        request_iterations=sent.events,
        token_iterations=sent.token_events,
        **dict.fromkeys(("request_end", "resolve_end", "finalized"), end),
    )
    return GenerativeRequestStats(
        request_id=name,
        info=RequestInfo(
            request_id=name,
            turn_index=request.turn,
            status=_STATUSES[request.status],
            timings=timings,
            error=request.error,
        ),
        input_metrics=UsageMetrics(text_tokens=request.prompt_tokens),
        output_metrics=UsageMetrics(text_tokens=request.output_tokens),
    )
