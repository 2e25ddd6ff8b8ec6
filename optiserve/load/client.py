"""What holds for every tool as an HTTP client: its proxy, and checks on what it measured."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from optiserve.records.notices import Notice, TrialWarning
from optiserve.records.request import CUT_SHORT, LoadLevel, Request

PROGRESS_SECONDS = 0.25
"""The least time between two progress events."""
WARMING = "warming the cache"
"""The phase of requests that are not measured. The next `measuring` event comes before any that is,
and the generator waits until it has been handled."""
_SAMPLE_SECONDS, _SHORTEST_SPAN = 1.0, 2.0
"""How often the client's CPU time is read, and the fewest seconds over which it is judged."""
_SATURATED = 0.9
"""A Python process that runs, or waits for a core, for this share of the time is too slow."""
_LATE_SECONDS, _LATE_SHARE = 0.1, 0.05
"""The client is behind its schedule if it sends more than this share of requests this late."""


def bypass_proxy(environment: Mapping[str, str], host: str) -> dict[str, str]:
    """Return `environment` with `host` among those that are reached without a proxy."""
    direct = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    # A star means every host only where it stands alone.
    if direct != "*":
        direct = ",".join(filter(None, [direct, host]))
    return {**environment, "no_proxy": direct, "NO_PROXY": direct}


def fail_if_short(request: Request, tokens_due: int | None, why: str | None = None) -> Request:
    """Make an error of a reply that stops short of a length that was forced on the server.

    A tool can take a stream that broke off for a success, and a quick one at that.
    """
    if request.status != "ok" or tokens_due is None or request.output_tokens >= tokens_due:
        return request
    error = why or f"{CUT_SHORT} {request.output_tokens} of {tokens_due} tokens"
    return replace(request, status="error", error=error)


class Bottleneck:
    """Watches one run for signs that the client, not the server, set the pace."""

    def __init__(self, pids: Callable[[], list[int]], remedy: str) -> None:
        self._pids = pids
        self._remedy = remedy
        self._sampled = -_SAMPLE_SECONDS
        self._first: dict[int, tuple[float, float]] = {}
        self._shares: dict[int, float] = {}

    def sample(self) -> None:
        """Read the client's CPU time. Call it as often as is convenient while requests flow."""
        now = time.monotonic()
        if now - self._sampled < _SAMPLE_SECONDS:
            return
        self._sampled = now
        for pid in self._pids():
            with contextlib.suppress(psutil.Error):
                times = psutil.Process(pid).cpu_times()
                used = times.user + times.system + _seconds_without_a_core(pid)
                since, used_then = self._first.setdefault(pid, (now, used))
                if now - since >= _SHORTEST_SPAN:
                    self._shares[pid] = (used - used_then) / (now - since)

    def warnings(self, levels: Sequence[LoadLevel]) -> list[Notice]:
        """Return what was seen, with no measured figure, so that a recurring one is shown once."""
        found = []
        if max(self._shares.values(), default=0.0) >= _SATURATED:
            found.append(TrialWarning.CLIENT_SATURATED(remedy=self._remedy))
        if any(_sent_late(level.requests) for level in levels):
            remedy = f"Raise any limit on concurrency. {self._remedy}"
            found.append(
                TrialWarning.CLIENT_LATE(share=_LATE_SHARE, ms=1000 * _LATE_SECONDS, remedy=remedy)
            )
        return found


def _seconds_without_a_core(pid: int) -> float:
    """Return how long a process has been ready to run while others did, which only Linux says."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _sent_late(requests: Sequence[Request]) -> bool:
    late = sum(request.dispatch_delay > _LATE_SECONDS for request in requests)
    return late > max(1, _LATE_SHARE * len(requests))
