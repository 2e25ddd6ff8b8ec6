"""The part of a paced load in which the server is neither filling nor draining."""

from dataclasses import replace
from statistics import fmean, median

from optiserve.records.request import LoadLevel, Request

RAMP_LATENCIES = 2.0
"""The requests that end in this many latencies from the start met an emptier server."""
FEWEST_LATENCIES = 3.0
"""A load that lasts under this many latencies is a burst, and shows no steady state."""


def steady(level: LoadLevel) -> LoadLevel:
    """Return the level with its window cut to the steady state, between ramp-up and drain.

    A burst has none. Its window is its whole length, which cannot flatter the goodput.
    """
    if not level.requests:
        return level
    first = min(request.start for request in level.requests)
    last = max(request.start for request in level.requests)
    latency = _usual_latency(level.requests)
    if latency is None or last - first < FEWEST_LATENCIES * latency:
        return replace(level, window=(first, max(request.end for request in level.requests)))
    return replace(level, window=(first + min(RAMP_LATENCIES * latency, (last - first) / 2), last))


def _usual_latency(requests: list[Request]) -> float | None:
    """Return the median latency that the requests would have with replies of the mean length."""
    succeeded = [request for request in requests if request.status == "ok"]
    if not succeeded:
        return None
    mean = fmean(request.output_tokens for request in succeeded)
    return median(r.latency + (mean - r.output_tokens) * (r.tpot or 0.0) for r in succeeded)
