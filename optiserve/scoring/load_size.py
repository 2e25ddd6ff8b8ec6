"""How much real load a capacity estimate takes, and when a load is so hopeless as to be cut off."""

import math
from dataclasses import dataclass

from optiserve.config.limits import MAX_REQUESTS
from optiserve.config.slo import Slo
from optiserve.config.workload import Workload
from optiserve.records.measurement import Backlog

_LATENCIES, _HURRIED_LATENCIES = 5, 3.5
"""A load lasts so many request latencies, so that the server fills, or fewer under a budget."""
_SECONDS, _MOST_REQUESTS = 40, 1500
"""It lasts so many seconds at least, unless that takes more than so many requests."""
_REQUESTS, _MOST_SECONDS = 80, 120
"""It has so many requests at least, unless that takes more than so many seconds."""
_FEWEST_REQUESTS = 8
_LOADS_IN_A_BUDGET = 45
"""A study needs a dozen launches and fifteen loads, which may take a third of its time."""
_BACKLOG_FACTOR = 1.5
"""A load is abandoned once its queue is so many times as long as the SLO could allow."""


@dataclass(frozen=True)
class Probe:
    """A load to send, and the backlog at which it may be abandoned."""

    rate: float
    requests: int
    give_up: Backlog | None = None
    is_glance: bool = False
    """Whether it has only a few requests, to see roughly how fast the server is."""


def load_seconds(budget: float | None) -> float | None:
    """Return how long each load may be in a study with this budget."""
    return budget and budget / _LOADS_IN_A_BUDGET


def requests_for(workload: Workload, rate: float, latency: float, hurry: float | None) -> int:
    """Return the size of a load. With `hurry`, it is kept to about so many seconds."""
    if workload.requests is not None:
        return workload.requests
    seconds = max(min(_SECONDS, _MOST_REQUESTS / rate), min(_REQUESTS / rate, _MOST_SECONDS))
    seconds = min(max(seconds, _LATENCIES * latency), hurry or math.inf)
    requests = math.ceil(rate * max(seconds, _HURRIED_LATENCIES * latency))
    return min(max(requests, _FEWEST_REQUESTS, len(workload.mix)), MAX_REQUESTS)


def backlog_for(
    workload: Workload, slo: Slo, rate: float, requests: int, latency: float
) -> Backlog:
    """Return queues well past the SLO. By Little's law, one of rate x limit is at the limit."""
    slos = [slo.of(name) for name in workload.shares] or [slo]
    slack = 2 * (1 - min(each.attainment for each in slos)) * requests + math.sqrt(requests)
    # The classes of a mix share one queue, so it is too long once any of them waits too long.
    wait = min(each.ttft or each.e2e or latency for each in slos)
    longest = _longest_latency(workload, slo)
    in_flight = None if math.isinf(longest) else math.ceil(_BACKLOG_FACTOR * rate * longest + slack)
    return Backlog(math.ceil(_BACKLOG_FACTOR * rate * wait + slack), in_flight)


def _longest_latency(workload: Workload, slo: Slo) -> float:
    """Return the longest that requests can take on average inside their SLOs."""
    longest = 0.0
    for part, (name, share) in zip(
        workload.parts, workload.shares.items() or [(None, 1.0)], strict=True
    ):
        own, tokens = slo.of(name), part.output_tokens
        seconds = own.e2e or math.inf
        if own.ttft and own.tpot and isinstance(tokens, int):
            seconds = min(seconds, own.ttft + own.tpot * (tokens - 1))
        longest += share * seconds
    return longest
