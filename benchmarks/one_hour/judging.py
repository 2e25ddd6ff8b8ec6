"""Whether a server carried a load. This shares no code with the product's scoring."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from optiserve.config.slo import Slo
from optiserve.records.request import Request

_MOST_GROWTH = 0.001
"""A queue is stable if the wait for a first token grows by less than this, a second."""


def margin(requests: Sequence[Request], slo: Slo) -> float:
    """Return the worst class's attainment less its target. At 0 or above, the load attains."""
    met: dict[str | None, list[bool]] = defaultdict(list)
    for request in requests:
        met[request.group].append(_meets(request, slo.of(request.group)))
    return min(fmean(each) - slo.of(group).attainment for group, each in met.items())


def is_stable(requests: Sequence[Request]) -> bool:
    """Compare the median wait of a long load's last quarter with that of its first."""
    quarter = len(requests) // 4
    first, last = requests[:quarter], requests[-quarter:]
    before, after = (median(r.ttft or r.latency for r in part) for part in (first, last))
    return after - before < _MOST_GROWTH * (last[0].start - first[0].start)


def _meets(request: Request, slo: Slo) -> bool:
    if request.status != "ok" or request.ttft is None:
        return False
    per_token = (request.latency - request.ttft) / max(1, request.output_tokens - 1)
    pairs = (request.ttft, slo.ttft), (per_token, slo.tpot), (request.latency, slo.e2e)
    return all(limit is None or seconds <= limit for seconds, limit in pairs)
