"""Whether the client, and not the server, set a load's pace or latencies by enough to matter.

A gap between the client's TTFT and the server's own proves nothing alone: a server whose front end
is overloaded starts its clock late. So the client is blamed only for as much of the gap as it was
itself seen to be held up. All times are seconds.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.slo import Slo
from optiserve.records.load import LoadResult
from optiserve.records.notices import TrialWarning
from optiserve.records.request import LoadLevel, Request

_MATERIAL = 0.1
"""A delay matters from this share of the TTFT, and of the limit on it."""
_LEAST_ADDED, _ALWAYS_ADDED = 0.025, 0.1
"""The range of the latter. Less is a busy machine's noise, and more matters under any SLO."""
_WAITS = 4
"""How often a first token may wait for the client: to connect, send, read headers and read it."""
_COUNT_SLACK = 0.1
"""The share by which the server's count of requests may differ, for its mean to be compared."""
_LATE_SHARE, _LEAST_LATE, _LATE_OF_WINDOW = 0.05, 0.25, 0.02
"""Over the first share of the requests must be late, by the second figure at least. A loose SLO
allows more, up to the last share of the load's length."""
_AT_CAP = 0.9
"""A request that fell due with this share of the peak in flight was held by a limit on that."""
_REMEDY = (
    "The client needs more CPU: free the worker's cores of other programs, or give it more. "
    "A `workload` with benchmark.engine: guidellm takes the least, and spreads over half of the "
    "cores or as many processes as GUIDELLM__MAX_WORKER_PROCESSES says under `env`."
)


class FirstTokens(NamedTuple):
    """What a load added to the server's own TTFT histogram."""

    requests: int
    mean: float


def client_delay(
    result: LoadResult, run: BenchmarkRun, slo: Slo | None, server: FirstTokens | None
) -> str | None:
    """Return what was seen and what the client needs, or None if the load may be scored."""
    slos = [slo, *slo.classes.values()] if slo else []
    limit = min(filter(None, (each.ttft or each.e2e for each in slos)), default=math.inf)
    is_capped = _limits_concurrency(run)
    late = (_late(level, limit, is_capped) for level in result.levels)
    seen = _slow(result, limit, server, is_capped) or next(filter(None, late), None)
    return seen and f"{seen}. {_REMEDY}"


def _limits_concurrency(run: BenchmarkRun) -> bool:
    """Return whether the run's own options make requests wait while the server has many."""
    profile = run.profile or {}
    is_limited = profile.get("max_concurrency") or profile.get("kind") == "sweep"
    return bool(is_limited or run.args.get("max-concurrency"))


def _slow(
    result: LoadResult, limit: float, server: FirstTokens | None, is_capped: bool
) -> str | None:
    timed = [r for level in result.levels for r in level.requests if r.ttft is not None]
    if not timed:
        return None
    ours = fmean(request.ttft or 0.0 for request in timed)
    least = min(max(_MATERIAL * limit, _LEAST_ADDED), _ALWAYS_ADDED)
    if server is None or abs(server.requests - len(timed)) > 1 + _COUNT_SLACK * len(timed):
        if result.lag is None or result.lag <= max(least, _MATERIAL * ours):
            return None
        return f"the client kept replies waiting for {_ms(result.lag)} on average"
    # In a burst, how late the requests left says more than a mean over the whole load.
    left_late = 0.0 if is_capped else fmean(request.dispatch_delay for request in timed)
    held = _WAITS * max(result.lag or 0.0, left_late)
    is_busy = any(each.kind is TrialWarning.CLIENT_SATURATED for each in result.warnings)
    if result.lag is None and is_busy:
        held = math.inf
    if min(held, ours - server.mean) <= max(least, _MATERIAL * server.mean):
        return None
    return (
        f"the client could not keep up, and saw a mean TTFT of {_ms(ours)} where the server's own "
        f"was {_ms(server.mean)}"
    )


def _late(level: LoadLevel, limit: float, is_capped: bool) -> str | None:
    seconds = level.window[1] - level.window[0]
    allowed = max(_LEAST_LATE, min(_MATERIAL * limit, _LATE_OF_WINDOW * seconds))
    late = [request for request in level.requests if request.dispatch_delay > allowed]
    if late and is_capped:
        late = _not_capped(late, level.requests)
    if len(late) <= max(1, _LATE_SHARE * len(level.requests)):
        return None
    return (
        f"the client sent {len(late)} of {len(level.requests)} requests late, by "
        f"{_ms(median(request.dispatch_delay for request in late))} at the median"
    )


def _not_capped(late: Sequence[Request], requests: Sequence[Request]) -> list[Request]:
    """Leave out those that waited for the server, under a tool's own limit on concurrency."""
    starts, ends = sorted(r.start for r in requests), sorted(r.end for r in requests)

    def in_flight(moment: float) -> int:
        return bisect_right(starts, moment) - bisect_right(ends, moment)

    cap = _AT_CAP * max(map(in_flight, starts))
    # Halfway through its wait, since the cap may have been reached only after it fell due.
    return [r for r in late if in_flight(r.start - r.dispatch_delay / 2) < cap]


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms"
