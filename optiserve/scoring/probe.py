"""What one paced load says about a server: its steady state, its margins and its queue."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optiserve.config.slo import Slo
from optiserve.config.workload import Workload
from optiserve.records.request import LoadLevel, Request
from optiserve.scoring.metrics import slo_ratios

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

RAMP_LATENCIES = 2.0
"""The requests that end in this many latencies from the start met an emptier server."""
FEWEST_LATENCIES = 3.0
"""A load that lasts under this many latencies is a burst, and shows no steady state."""
_ENDED_SHARE = 0.3
"""If fewer of an abandoned burst's requests have ended, they say little of its latency."""
_WANDER, _MOST_GROWTH = 2, 0.2
"""A stable queue may grow by so many times the root of its arrivals, and by this share at most."""
_GROWTH_SAMPLES, _FEWEST_FOR_A_TREND = 200, 10
"""The moments at which a queue's length is taken, and the requests that a slope needs."""
_FEWEST_FOR_LUCK, _LEAST_CORRELATION, _LEAST_LUCK = 100, 0.5, 0.5
"""Luck is taken out given so many requests and so good a fit, and is no less than this factor."""
_MEMORIES = 2.0 ** np.arange(-2, 5)
"""The spans, in latencies, over which a server may still feel an arrival."""


class Limit(NamedTuple):
    """One latency limit of a workload, or of one class in a mix."""

    name: str
    group: str | None = None


@dataclass(frozen=True)
class Reading:
    """One probe, reduced to what the load search uses. Latencies are multiples of their limits."""

    rate: float
    judged: int
    attainment: float
    """The share of the requests that met their SLO, in the class that is furthest from its aim."""
    strain: dict[Limit, float]
    """For each limit, the latency that `slo.attainment` of the requests stayed within."""
    best: dict[Limit, float]
    """For each limit, the lowest latency seen: nearly that of an idle server."""
    late: dict[Limit, tuple[int, int]]
    """For each limit, how many requests were past it, and of how many."""
    errors: int
    latency: float | None
    """The usual seconds from sending to the last token; None if too few requests ended."""
    served: float
    """The rate that its latencies belong to: `rate`, corrected for the luck of its arrivals.

    If the server fell behind, the rate that it got through.
    """
    stable: bool
    burst: bool
    """It was over before a steady state could form."""
    alone: tuple[int, int]
    """Of the requests that had the server to themselves: how many missed, and how many ran."""
    holds: bool


def steady(level: LoadLevel) -> LoadLevel:
    """Return the level with its window cut to the steady state, between ramp-up and drain.

    A burst has none. Its window is its whole length, which cannot flatter the goodput.
    """
    if not level.requests:
        return level
    first = min(request.start for request in level.requests)
    last = max(request.start for request in level.requests)
    latency = _median_latency(level.requests)
    if latency is None or last - first < FEWEST_LATENCIES * latency:
        return replace(level, window=(first, max(request.end for request in level.requests)))
    return replace(level, window=(first + min(RAMP_LATENCIES * latency, (last - first) / 2), last))


def read_probe(
    level: LoadLevel, rate: float, abandoned: bool, workload: Workload, slo: Slo
) -> Reading:
    """Judge one probe. An error is a miss, and a probe that was abandoned never holds."""
    requests = sorted(level.requests, key=lambda request: request.start)
    starts = np.array([request.start for request in requests])
    ends = np.array([request.end for request in requests])
    ok = np.array([request.status == "ok" for request in requests], dtype=bool)
    failed = np.array([request.status == "error" for request in requests], dtype=bool)
    by_request = [slo_ratios(request, slo) for request in requests]
    worst = np.array([max(each.values(), default=0.0) for each in by_request])
    missed = failed | (worst > 1)
    groups: list[str | None] = [*workload.shares] or [None]
    members = {
        group: np.array([request.group == group for request in requests], dtype=bool)
        for group in groups
    }
    ratios = {
        Limit(name, group): np.array([each.get(name, 0.0) for each in by_request])
        for group in members
        for name in slo.of(group).limits
    }

    latency = _median_latency(requests)
    burst = latency is None or bool(starts[-1] - starts[0] < FEWEST_LATENCIES * latency)
    if abandoned and burst and ok.sum() < _ENDED_SHARE * len(requests):
        latency = None
    opens, closes = steady(level).window
    # The drain is judged too: under overload the worst requests end after the last arrival.
    judged = (ends >= opens) & (ok | missed)
    among = {group: judged & member for group, member in members.items()}
    shares = (
        (1 - float(missed[mask].mean()), slo.of(group).attainment)
        for group, mask in among.items()
        if mask.any()
    )
    attainment, target = min(shares, key=lambda pair: pair[0] - pair[1], default=(0.0, 1.0))
    growth = 0.0 if burst else _growth(requests, opens, closes, rate)
    stable = not (abandoned or burst) and growth <= min(
        _WANDER / math.sqrt(len(requests)), _MOST_GROWTH
    )

    if stable and any(request.turn for request in requests):
        # Later turns wait for their replies, so the server has a say in the rate.
        served = (len(requests) - 1) / float(starts[-1] - starts[0])
    elif stable and not workload.is_poisson:
        served = rate
    elif stable and latency is not None:
        served = rate * _luck(starts, worst, judged & ok, rate, latency, target)
    elif abandoned or burst:
        served = min(rate, _throughput(requests)) if latency else rate / 2
        if workload.requests and latency and attainment >= target:
            # Only its shortness failed it, and with a fixed count only a lower rate is longer.
            served = min(served, workload.requests / (FEWEST_LATENCIES + 1) / latency)
    else:
        served = min(rate, max(int((judged & (ends <= closes)).sum()), 1) / (closes - opens))
    alone = _alone(starts, ends) & (ok | failed)
    seen = {limit: ratio[among[limit.group]] for limit, ratio in ratios.items()}
    return Reading(
        rate=rate,
        judged=int(judged.sum()),
        attainment=attainment,
        strain={
            limit: float(np.quantile(ratio, slo.of(limit.group).attainment))
            if ratio.size
            else math.inf
            for limit, ratio in seen.items()
            if ratio.size or not judged.any()
        },
        best={
            limit: float(ratio[mask].min())
            for limit, ratio in ratios.items()
            if (mask := ok & members[limit.group]).any()
        },
        late={limit: (int((ratio > 1).sum()), ratio.size) for limit, ratio in seen.items()},
        errors=int(failed[judged].sum()),
        latency=latency,
        served=served,
        stable=stable,
        burst=burst,
        alone=(int((alone & missed).sum()), int(alone.sum())),
        holds=stable and attainment >= target,
    )


def _median_latency(requests: list[Request]) -> float | None:
    succeeded = [request for request in requests if request.status == "ok"]
    return float(np.median(_at_mean_length(succeeded))) if succeeded else None


def _at_mean_length(requests: list[Request]) -> Floats:
    """Return the latency that each request would have had with a reply of the mean length.

    Long replies otherwise hide a trend, as those that are sent late do not end inside the window.
    """
    lengths = [request.output_tokens for request in requests if request.status == "ok"]
    mean = sum(lengths) / max(len(lengths), 1)
    return np.array(
        [
            each.latency + (mean - each.output_tokens) * (each.tpot or 0.0) * (each.status == "ok")
            for each in requests
        ]
    )


def _growth(requests: list[Request], opens: float, closes: float, rate: float) -> float:
    """Return the share of the arrivals that piled up in the server over the window."""
    starts = np.array([request.start for request in requests])
    ends = np.array([request.end for request in requests])
    times = np.linspace(opens, closes, _GROWTH_SAMPLES)
    in_flight = np.searchsorted(starts, times) - np.searchsorted(np.sort(ends), times)
    piled = _slope(times, in_flight.astype(float)) / rate
    inside = (ends >= opens) & (ends <= closes)
    if inside.sum() < _FEWEST_FOR_A_TREND:
        return piled
    # A late clump of arrivals also fills a healthy server, but only a queue makes them slower.
    return min(piled, _slope(starts[inside], _at_mean_length(requests)[inside]))


def _slope(x: Floats, y: Floats) -> float:
    centred = x - x.mean()
    return float(centred @ y / (centred @ centred or 1.0))


def _luck(
    starts: Floats, strain: Floats, judged: Mask, rate: float, latency: float, share: float
) -> float:
    """Return how much busier this probe's busy spells were than a typical Poisson stream's.

    The slowest requests are those that met a clump of arrivals, and the clumps differ by chance
    from probe to probe. The arrivals are known, so that chance can be taken out: a control
    variate. The server's memory for arrivals is taken as the one that best explains the latencies.
    """
    count = int(judged.sum())
    if count < _FEWEST_FOR_LUCK or not np.ptp(strain[judged]):
        return 1.0
    z = NormalDist().inv_cdf(min(max(share, 1 / count), 1 - 1 / count))
    best, luck = 0.0, 1.0
    for memory in latency * _MEMORIES:
        decayed = np.logaddexp.accumulate(starts / memory)
        # A first token depends on the arrivals before it, the later ones also on those after.
        for lag in (0.0, latency):
            times = starts[judged] + lag
            latest = np.searchsorted(starts, times, side="right") - 1
            others = np.exp(decayed[latest] - times / memory) - math.exp(-lag / memory)
            fit = float(np.corrcoef(others, strain[judged])[0, 1]) if np.ptp(others) else 0.0
            shape = 2 * rate * memory
            if fit > best and shape > 2 and memory < (starts[-1] - starts[0]) / 4:
                # Such a sum is nearly gamma-distributed; this is Wilson and Hilferty's quantile.
                usual = rate * memory * (1 - 1 / (9 * shape) + z / (3 * math.sqrt(shape))) ** 3
                best, luck = fit, float(np.quantile(others, share) / usual)
    return max(luck, _LEAST_LUCK) if best > _LEAST_CORRELATION else 1.0


def _throughput(requests: list[Request]) -> float:
    """Return the requests a second that an overloaded server got through. Some must succeed."""
    ends = sorted(request.end for request in requests if request.status == "ok")
    overall = len(ends) / (ends[-1] - min(request.start for request in requests))
    # Requests end in waves, so the time before the first is left out only after a few of them.
    filling = ends[0] - min(request.start for request in requests)
    if len(ends) >= _FEWEST_FOR_A_TREND and ends[-1] - ends[0] > 2 * filling:
        return (len(ends) - 1) / (ends[-1] - ends[0])
    return overall


def _alone(starts: Floats, ends: Floats) -> Mask:
    after_others = starts >= np.maximum.accumulate(np.append(-np.inf, ends))[:-1]
    before_next = ends <= np.append(starts, np.inf)[1:]
    return np.asarray(after_others & before_next)
