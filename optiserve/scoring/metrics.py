"""The one definition of each metric, whichever tool sent the requests."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from optiserve.config.slo import Slo
from optiserve.records.metrics import Latency, Metrics
from optiserve.records.request import LoadLevel, Request

# A window often ends with its last request, and the two times are rounded apart.
_WINDOW_SLACK = 1e-4


def slo_ratios(request: Request, slo: Slo) -> dict[str, float]:
    """Return a request's latencies as multiples of their limits. This is the one SLO check.

    With no first token, it has waited for one all of its life. A one-token reply has no TPOT.
    """
    ttft = request.latency if request.ttft is None else request.ttft
    seen = {"ttft": ttft, "tpot": request.tpot or 0.0, "e2e": request.latency}
    return {name: seen[name] / limit for name, limit in slo.of(request.group).limits.items()}


def limits_missed(request: Request, slo: Slo | None) -> list[str]:
    """Return the limits that a request is past. A latency that equals its limit meets it."""
    return [name for name, ratio in slo_ratios(request, slo).items() if ratio > 1] if slo else []


def met(request: Request, slo: Slo | None) -> bool:
    """Return whether a request counts towards goodput."""
    return request.status == "ok" and not limits_missed(request, slo)


def measured(level: LoadLevel) -> list[Request]:
    """Return the requests that ended inside the window, and those that it cut off."""
    opens, closes = level.window
    closes += _WINDOW_SLACK
    return [
        request
        for request in level.requests
        if opens <= request.end
        and (request.start if request.status == "cut_off" else request.end) <= closes
    ]


def latencies(requests: Iterable[Request], name: str) -> list[float]:
    """Return the successful requests' `ttft`, `tpot` or `e2e`, in milliseconds."""
    attribute = "latency" if name == "e2e" else name
    seconds = (getattr(request, attribute) for request in requests if request.status == "ok")
    return [1000 * value for value in seconds if value is not None]


def summarize(levels: Sequence[LoadLevel], slo: Slo | None) -> Metrics:
    """Return the metrics of one level, or of the same level in several repeats, pooled."""
    requests = [request for level in levels for request in measured(level)]
    seconds = sum(level.window[1] - level.window[0] for level in levels)
    classes = {}
    for group in sorted({request.group for request in requests if request.group is not None}):
        own = _metrics([request for request in requests if request.group == group], seconds, slo)
        if slo is not None:
            own = replace(own, target=slo.of(group).attainment, limits=slo.of(group).limits)
        classes[group] = own
    return replace(_metrics(requests, seconds, slo), classes=classes)


def _metrics(requests: list[Request], seconds: float, slo: Slo | None) -> Metrics:
    succeeded = [request for request in requests if request.status == "ok"]

    misses: Counter[str] = Counter()
    good = judged = 0
    for request in requests:
        missed = ["errors"] if request.status == "error" else limits_missed(request, slo)
        if missed:
            misses.update(missed)
            judged += 1
        elif request.status == "ok":
            good += 1
            judged += 1

    def per_second(count: int) -> float:
        return count / seconds if seconds > 0 else 0.0

    output_tokens = sum(request.output_tokens for request in succeeded)
    prompt_tokens = sum(request.prompt_tokens for request in succeeded)
    return Metrics(
        succeeded=len(succeeded),
        failed=misses["errors"],
        cut_off=len(requests) - len(succeeded) - misses["errors"],
        seconds=seconds,
        requests_per_second=per_second(len(succeeded)),
        output_tokens_per_second=per_second(output_tokens),
        total_tokens_per_second=per_second(prompt_tokens + output_tokens),
        ttft=_latency(latencies(succeeded, "ttft")),
        tpot=_latency(latencies(succeeded, "tpot")),
        e2e=_latency(latencies(succeeded, "e2e")),
        goodput=per_second(good),
        met=good,
        judged=judged,
        misses=dict(misses),
    )


def _latency(milliseconds: list[float]) -> Latency | None:
    if not milliseconds:
        return None
    if len(milliseconds) == 1:
        return Latency(*milliseconds * 4)
    p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
    return Latency(sum(milliseconds) / len(milliseconds), p50, p95, p99)
