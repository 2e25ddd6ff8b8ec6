"""The load search: the highest Poisson rate that one server carries inside the SLO."""

import math
from dataclasses import dataclass

from optiserve.config.benchmark import Workload
from optiserve.config.study import Slo
from optiserve.records.measurement import Backlog, Measurement
from optiserve.records.notices import (
    Notice,
    TrialWarning,
)
from optiserve.records.request import LoadLevel
from optiserve.scoring.load_curve import Estimate, estimate_capacity, idle_latencies
from optiserve.scoring.noise import probe_noise
from optiserve.scoring.probe import Reading, read_probe

MOST_PROBES = 9
MOST_BACK_OFFS = 3
PRECISE_REQUESTS = 2500
"""Enough to place the capacity within 2%; sent only where that takes under `PATIENCE`."""
PATIENCE = 90.0
STEADY_LATENCIES = 12
"""A probe lasts this many request latencies, so that its ramp-up is a small part."""
LIGHT_REQUESTS = 8
HURRIED_SHARE = 0.2
"""Of the fewest requests, a load that is short of time still sends this share: two may miss."""
WIDEST_MARGIN = 0.13
"""With very few requests a back-off now and then is better than giving more away every time."""


@dataclass(frozen=True)
class Probe:
    rate: float
    requests: int
    give_up: Backlog | None = None


def _stride(probes: int) -> float:
    """Until the capacity is bracketed, each further probe on one side earns a longer stride."""
    return 1 + min(0.012 * 2.5**probes, 3.0)


class LoadSearch:
    """Ask `next` for a probe and `tell` its measurement, until `next` gives None.

    `start` is a guess at the capacity. With none, or one so low that trying it would take long,
    the first probe is a burst, whose throughput is the guess. With `seconds`, precision is given
    up to keep each load about that short; the steady state is not.
    """

    def __init__(
        self, workload: Workload, slo: Slo, start: float | None = None, seconds: float | None = None
    ) -> None:
        self._workload = workload
        self._slo = slo
        self._start = start
        self._seconds = seconds or math.inf
        # Ten misses must be allowed, or one unlucky request would decide. 100% is sized as 99%.
        self._fewest = workload.requests or math.ceil(round(10 / (1 - slo.attainment or 0.01), 6))
        self._readings: list[Reading] = []
        self._estimate: Estimate | None = None
        self._went_light = False
        self._back_offs = 0

    def next(self) -> Probe | None:
        if self._estimate is None:
            return self._first()
        if len(self._readings) >= MOST_PROBES or self._settled() or self._hopeless():
            return None
        if self._doubts_idle_server():
            self._went_light = True
            latency = min(reading.latency or math.inf for reading in self._readings)
            rate = self._readings[-1].served / 10 if math.isinf(latency) else 0.4 / latency
            return Probe(rate, LIGHT_REQUESTS)
        if len(self._readings) == 1 and self._readings[0].latency is None:
            # It was abandoned almost at once, and says only that the start was too high.
            return self._burst()
        rate = self._estimate.rate
        if not self._held():
            lowest = min(reading.served for reading in self._readings)
            rate = min(rate, lowest / _stride(len(self._readings)))
        elif not self._saw_edge():
            held = [reading.rate for reading in self._readings if reading.holds]
            failed = (r.rate for r in self._readings if not r.holds and r.rate > max(held))
            halfway = math.sqrt(max(held) * min(failed, default=math.inf))
            rate = max(rate, min(max(held) * _stride(len(held)), halfway))
        requests = self._size(rate, precise=self._estimate.error < 0.2)
        return Probe(rate, requests, self._backlog(rate, requests))

    def tell(self, probe: Probe, measurement: Measurement) -> bool:
        """Take in a probe's measurement, and say whether its load holds."""
        level = measurement.levels[0] if measurement.levels else LoadLevel([], (0.0, 0.0))
        reading = read_probe(level, probe.rate, measurement.abandoned, self._workload, self._slo)
        self._readings.append(reading)
        self._estimate = estimate_capacity(self._readings, self._workload.requests)
        return reading.holds

    def result(self) -> Probe | None:
        """The load for the scored repeats, or None if no probe held.

        It lies under the estimate by about the scatter of those repeats, so that they attain.
        """
        if self._estimate is None or not self._held():
            return None
        noise = probe_noise(self._size(self._estimate.rate))
        margin = min(1.4 * noise, WIDEST_MARGIN)
        margin += (2**self._back_offs - 1) * max(noise, 0.025)
        rate = self._estimate.rate * math.exp(-margin)
        return Probe(rate, self._size(rate))

    def back_off(self) -> Probe | None:
        """A lower load, after repeats at `result` missed the SLO; None once that has gone on."""
        if self._back_offs == MOST_BACK_OFFS:
            return None
        self._back_offs += 1
        return self.result()

    @property
    def missed(self) -> str:
        """Why no load meets the SLO, from the lightest load that did not."""
        if self._held() or not self._readings:
            return "no load meets the SLO: the scored repeats missed it at loads that probes held"
        lightest = min(self._readings, key=lambda reading: reading.rate)
        name = max(lightest.misses, key=lambda name: lightest.misses[name])
        share = f"{lightest.misses[name]} of {lightest.judged} requests"
        if not lightest.misses[name]:
            cause = "the queue was not stable"
        elif name == "errors":
            cause = f"{share} failed"
        else:
            limit = 1000 * self._slo.limits[name]
            reached = f"p{100 * self._slo.attainment:g} was {lightest.strain[name] * limit:.4g} ms"
            cause = f"{share} missed slo.{name} of {limit:g} ms ({reached})"
        return f"no load meets the SLO: even at {lightest.rate:.3g} requests/s, {cause}"

    @property
    def warnings(self) -> list[Notice]:
        """What makes the result less than the server's capacity, or less sure."""
        if self._estimate is None or not self._held():
            return []
        if self._workload.requests is None:
            requests = self._size(self._estimate.rate)
            if requests >= self._fewest:
                return []
            return [TrialWarning.SHORT_LOADS(requests=requests, noise=probe_noise(requests))]
        in_flight = self._estimate.rate * self._latency(self._estimate.rate)
        if self._workload.requests >= 5 * in_flight:
            return []
        return [
            TrialWarning.FEW_REQUESTS(requests=self._workload.requests, rate=self._estimate.rate)
        ]

    def _first(self) -> Probe:
        if self._start is None or self._fewest > 4 * PATIENCE * self._start:
            return self._burst()
        requests = self._size(self._start)
        return Probe(self._start, requests, self._backlog(self._start, requests))

    def _burst(self) -> Probe:
        """In a hurry, sized for a server as slow as one request a second."""
        return Probe(float(self._fewest), self._workload.requests or self._in_time(self._fewest, 1))

    def _held(self) -> bool:
        return any(reading.holds for reading in self._readings)

    def _saw_edge(self) -> bool:
        """Whether requests began to miss near the estimate.

        Coming close to a limit is not enough: a token budget can hold TPOT just under it for long.
        """
        assert self._estimate is not None
        reach = self._estimate.rate * (1.08 + 2 * probe_noise(self._size(self._estimate.rate)))
        late = (sum(r.misses.values()) > r.misses["errors"] for r in self._readings)
        return any(
            (some_late or not reading.holds) and not reading.burst and reading.served < reach
            for reading, some_late in zip(self._readings, late, strict=True)
        )

    def _settled(self) -> bool:
        """Whether the estimate is as sharp as one probe at it, and a probe near it has held."""
        assert self._estimate is not None
        rate, noise = self._estimate.rate, probe_noise(self._size(self._estimate.rate))
        near = any(r.holds and math.log(rate / r.rate) < 0.1 + 2 * noise for r in self._readings)
        # The longer a search has run, the less another probe is worth.
        enough = max(0.7, 0.25 * len(self._readings)) * noise
        return (
            near and self._saw_edge() and len(self._readings) > 1 and self._estimate.error < enough
        )

    def _hopeless(self) -> bool:
        """Whether requests miss the SLO even with the server to themselves, or fail at any load."""
        missed = sum(reading.alone[0] for reading in self._readings)
        alone = sum(reading.alone[1] for reading in self._readings)
        too_many = missed >= 3 and missed > 2 * (1 - self._slo.attainment) * alone
        allowed = 1 - self._slo.attainment
        erring = sum(r.misses["errors"] > allowed * r.judged for r in self._readings if r.stable)
        confirmed = self._went_light and (self._failing() or self._never_met())
        return not self._held() and (too_many or erring >= 3 or confirmed)

    def _never_met(self) -> bool:
        return any(latency > 1 for latency in idle_latencies(self._readings).values())

    def _failing(self) -> bool:
        return all(0 < reading.judged == reading.misses["errors"] for reading in self._readings)

    def _doubts_idle_server(self) -> bool:
        """Whether no request yet has met some limit, so that a few sent apart should settle it."""
        unmet = len(self._readings) > 1 and self._never_met()
        return not self._went_light and (self._failing() or unmet)

    def _latency(self, rate: float) -> float:
        """A request's latency at about this rate, from the nearest probe with a steady state."""
        seen = [reading for reading in self._readings if reading.stable]
        if not seen:
            return 0.0
        return min(seen, key=lambda r: abs(math.log(r.rate / rate))).latency or 0.0

    def _longest_latency(self) -> float:
        """The longest that a request can take inside the SLO."""
        slo, tokens = self._slo, self._workload.output_tokens
        if slo.ttft is None or slo.tpot is None or tokens is None:
            return slo.e2e or math.inf
        return min(slo.e2e or math.inf, slo.ttft + slo.tpot * (tokens - 1))

    def _size(self, rate: float, precise: bool = True) -> int:
        if self._workload.requests is not None:
            return self._workload.requests
        latency = self._latency(rate)
        if not latency:
            seen = (reading.latency or math.inf for reading in self._readings)
            latency = min([self._longest_latency(), *seen, PATIENCE / STEADY_LATENCIES])
        steady_state = rate * latency * STEADY_LATENCIES
        if not precise:
            return max(self._in_time(self._fewest, rate), math.ceil(steady_state * 2 / 3))
        wanted = max(self._fewest, min(PRECISE_REQUESTS, rate * PATIENCE))
        return max(self._in_time(wanted, rate), math.ceil(steady_state))

    def _in_time(self, requests: float, rate: float) -> int:
        return math.ceil(min(requests, max(rate * self._seconds, HURRIED_SHARE * self._fewest)))

    def _backlog(self, rate: float, requests: int) -> Backlog:
        """By Little's law a queue of rate x limit is at the limit; this is well past it."""
        slack = 2 * (1 - self._slo.attainment) * requests + math.sqrt(requests)
        wait, whole = self._slo.ttft or self._slo.e2e, self._longest_latency()
        return Backlog(
            waiting=None if wait is None else math.ceil(1.5 * rate * wait + slack),
            in_flight=None if math.isinf(whole) else math.ceil(1.5 * rate * whole + slack),
        )
