"""GuideLLM's report as our request records, and as a file to keep."""

import math
from collections.abc import Mapping
from typing import Any

from optiserve.load.client import fail_if_short
from optiserve.records.request import LoadLevel, Request, RequestStatus

_STATUSES: dict[str, RequestStatus] = {
    "successful": "ok",
    "errored": "error",
    "incomplete": "cut_off",
}
_RECORDS_KEPT = 5
"""A record takes about 3 kB, and the requests are stored apart in any case."""


def level_of(benchmark: Any, tokens_due: Mapping[str, int]) -> LoadLevel:
    """Return every request that was sent, with GuideLLM's window, which leaves out any warm-up."""
    origin = benchmark.scheduler_metrics.request_start_time
    strategy = benchmark.config.strategy
    requests = [
        fail_if_short(
            _request(record, status, origin, strategy.defines_arrival_schedule),
            tokens_due.get(record.request_id),
        )
        for name, status in _STATUSES.items()
        for record in getattr(benchmark.requests, name)
        if status == "error" or record.info.timings.request_start is not None
    ]
    opens = benchmark.start_time - origin
    rate = getattr(strategy, "rate", None)
    return LoadLevel(
        requests=sorted(requests, key=lambda request: request.start),
        window=(opens, max(opens, benchmark.end_time - origin)),
        concurrency=strategy.requests_limit if rate is None else None,
        rate=rate,
        reported=reported(benchmark.metrics),
    )


def files_of(report: Any) -> dict[str, str]:
    """Return the report's file, with every summary, but only a few records of each status."""
    slim = []
    for benchmark in report.benchmarks:
        few = {name: getattr(benchmark.requests, name)[:_RECORDS_KEPT] for name in _STATUSES}
        requests = benchmark.requests.model_copy(update=few)
        slim.append(benchmark.model_copy(update={"requests": requests}))
    return {"guidellm.json": report.model_copy(update={"benchmarks": slim}).model_dump_json()}


def _request(record: Any, status: RequestStatus, origin: float, is_open_loop: bool) -> Request:
    timings = record.info.timings
    end = record.request_end_time
    start = record.request_start_time or end
    first, last = timings.first_token_iteration, timings.last_token_iteration
    # GuideLLM counts the think time before a conversation's later turn as its own delay.
    is_scheduled = is_open_loop and timings.predecessor_completed is None
    return Request(
        status=status,
        start=start - origin,
        latency=end - start,
        ttft=None if first is None else first - start,
        decode=None if first is None or last is None else last - first,
        prompt_tokens=record.prompt_tokens or 0,
        output_tokens=record.output_tokens or 0,
        dispatch_delay=max(0.0, record.request_dispatch_delay or 0.0) if is_scheduled else 0.0,
        error=record.info.error if status == "error" else None,
    )


def reported(metrics: Any) -> dict[str, float]:
    """Return each plain number, and each distribution's mean over the successful requests."""
    figures = {}
    for name, value in metrics:
        figure = getattr(getattr(value, "successful", None), "mean", value)
        if isinstance(figure, int | float) and math.isfinite(figure):
            figures[name] = float(figure)
    return figures
