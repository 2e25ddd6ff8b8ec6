"""The load search: the highest rate that one server carries inside the SLO."""

import math
from dataclasses import dataclass

from optiserve.config.slo import Slo
from optiserve.config.workload import Workload
from optiserve.records.measurement import Backlog, Measurement
from optiserve.records.notices import (
    Notice,
    TrialWarning,
)
from optiserve.records.request import LoadLevel
from optiserve.scoring.load_curve import Estimate, estimate_capacity, idle_latencies
from optiserve.scoring.noise import probe_noise
from optiserve.scoring.probe import Reading, read_probe

MOST_PROBES, MOST_BACK_OFFS = 9, 3
"""A search ends after so many probes, and its rate is lowered at most so many times afterwards."""

# The size of a load.
PRECISE_REQUESTS, PATIENCE = 2500, 90.0
"""So many requests place the capacity within 2%. They are sent if that takes so many seconds."""
STEADY_LATENCIES, ROUGH_LATENCIES = 12, 8
"""A load lasts so many latencies, so that its ramp-up is a small part; a rough one, fewer."""
ROUGH_ERROR = 0.2
"""While the estimate's relative error is this large, rough probes will do."""
ALLOWED_MISSES = 10
"""A load is large enough to allow so many misses, or one unlucky request would decide."""
ALLOWED_CLASS_MISSES = 4
"""Each class of a mix is allowed so many, unless that takes more than `PRECISE_REQUESTS`."""
HURRIED_SHARE = 0.2
"""A load that is short of time still sends this share of the fewest requests, so two may miss."""
SLOWEST_START = 4 * PATIENCE
"""If a first probe at the guessed rate would take more seconds than this, a burst is sent."""
FEWEST_TURNOVERS = 5
"""A fixed `requests` under so many times the number in flight earns a warning."""

# Moving from probe to probe.
FIRST_STRIDE, STRIDE_GROWTH, LONGEST_STRIDE = 0.012, 2.5, 3.0
"""Until the capacity is bracketed, each probe on one side multiplies the relative step."""
EDGE_REACH, NEAR_REACH = 0.08, 0.1
"""Beyond twice the noise, a probe that missed and one that held lie this near the final rate."""
SETTLED_ERROR, ERROR_PER_PROBE = 0.7, 0.25
"""The search ends at an error of so many times a probe's noise, or more as its probes add up."""
BACKLOG_FACTOR = 1.5
"""A probe is abandoned once its queue is so many times as long as the SLO could allow."""

# Finding that no load meets the SLO.
LIGHT_REQUESTS, LIGHT_IN_FLIGHT, LIGHT_SHARE = 8, 0.4, 0.1
"""The probe of a nearly idle server: its requests, and how many are in flight on average or, if no
latency is known, its share of the last rate."""
FEWEST_SIGNS = 3
"""So many lone requests must miss, or so many stable probes must meet errors."""
MOSTLY_ALONE = 0.6
"""If this share of a probe's requests had the server to themselves, a lower rate gains nothing."""

# The scored load.
MARGIN, WIDEST_MARGIN = 1.4, 0.13
"""It lies so many times a probe's noise under the estimate, but no more than this relative step:
with very few requests, a back-off now and then is better than giving more away every time."""
LEAST_BACK_OFF = 0.025
"""The first back-off lowers the rate by the noise or by this share, and each next one doubles."""


@dataclass(frozen=True)
class Probe:
    """A load to send, and the backlog at which it may be abandoned."""

    rate: float
    requests: int
    give_up: Backlog | None = None


def _stride(probes: int) -> float:
    return 1 + min(FIRST_STRIDE * STRIDE_GROWTH**probes, LONGEST_STRIDE)


def _misses_when_idle(reading: Reading) -> bool:
    missed, alone = reading.alone
    return not reading.holds and missed >= FEWEST_SIGNS and alone >= MOSTLY_ALONE * reading.judged


def _fewest_requests(workload: Workload, slo: Slo) -> int:
    def allowing(misses: int, own: Slo, share: float = 1.0) -> int:
        may_miss = 1 - own.attainment or 0.01  # An attainment of 100% is sized as 99%.
        return math.ceil(round(misses / may_miss / share, 6))

    by_class = [
        min(allowing(ALLOWED_CLASS_MISSES, slo.of(name), share), PRECISE_REQUESTS)
        for name, share in workload.shares.items()
        if slo.of(name).limits
    ]
    return max([allowing(ALLOWED_MISSES, slo), *by_class])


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


class LoadSearch:
    """Finds one server's capacity: ask `next` for a probe and `tell` its result, until it is None.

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
        self._fewest = workload.requests or _fewest_requests(workload, slo)
        self._longest_latency = _longest_latency(workload, slo)
        self._class_slos = [slo.of(name) for name in workload.shares] or [slo]
        self._may_miss = 1 - min(each.attainment for each in self._class_slos)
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
            light = self._readings[-1].served * LIGHT_SHARE
            rate = light if math.isinf(latency) else LIGHT_IN_FLIGHT / latency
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
        requests = self._size(rate, precise=self._estimate.error < ROUGH_ERROR)
        return Probe(rate, requests, self._backlog(rate, requests))

    def tell(self, probe: Probe, measurement: Measurement) -> bool:
        """Take in a probe's measurement, and say whether its load holds."""
        level = measurement.levels[0] if measurement.levels else LoadLevel([], (0.0, 0.0))
        reading = read_probe(level, probe.rate, measurement.abandoned, self._workload, self._slo)
        self._readings.append(reading)
        self._estimate = estimate_capacity(self._readings, self._workload.requests)
        return reading.holds

    def result(self) -> Probe | None:
        """Return the load for the scored repeats, or None if no probe held.

        It lies under the estimate by about the scatter of those repeats, so that they attain.
        """
        if self._estimate is None or not self._held():
            return None
        noise = probe_noise(self._size(self._estimate.rate))
        margin = min(MARGIN * noise, WIDEST_MARGIN)
        margin += (2**self._back_offs - 1) * max(noise, LEAST_BACK_OFF)
        rate = self._estimate.rate * math.exp(-margin)
        return Probe(rate, self._size(rate))

    def back_off(self) -> Probe | None:
        """Return a lower load after repeats at `result` missed the SLO, or None to give up."""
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
        shares = {limit: late / count for limit, (late, count) in lightest.late.items() if late}
        if lightest.errors > max(shares.values(), default=0.0) * lightest.judged + 0.5:
            cause = f"{lightest.errors} of {lightest.judged} requests failed"
        elif shares:
            worst = max(shares, key=shares.__getitem__)
            own, (late, count) = self._slo.of(worst.group), lightest.late[worst]
            limit, whose = 1000 * own.limits[worst.name], f" of {worst.group}" * bool(worst.group)
            reached = f"p{100 * own.attainment:g} was {lightest.strain[worst] * limit:.4g} ms"
            cause = f"{late} of {count} requests{whose} missed slo.{worst.name} of {limit:g} ms"
            cause += f" ({reached})"
            if _misses_when_idle(lightest) and late < count:
                cause += ". The server was mostly idle, so the longest requests need a looser SLO"
        else:
            cause = "the queue was not stable"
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
        if self._workload.requests >= FEWEST_TURNOVERS * in_flight:
            return []
        return [
            TrialWarning.FEW_REQUESTS(requests=self._workload.requests, rate=self._estimate.rate)
        ]

    def _first(self) -> Probe:
        if self._start is None or self._fewest > SLOWEST_START * self._start:
            return self._burst()
        requests = self._size(self._start)
        return Probe(self._start, requests, self._backlog(self._start, requests))

    def _burst(self) -> Probe:
        """Return a burst. If time is short, it is sized for a server of one request a second."""
        return Probe(float(self._fewest), self._workload.requests or self._in_time(self._fewest, 1))

    def _held(self) -> bool:
        return any(reading.holds for reading in self._readings)

    def _saw_edge(self) -> bool:
        """Return whether requests began to miss near the estimate.

        Coming close to a limit is not enough: a token budget can hold TPOT just under it for long.
        """
        assert self._estimate is not None
        reach = self._estimate.rate * (
            1 + EDGE_REACH + 2 * probe_noise(self._size(self._estimate.rate))
        )
        late = (any(count for count, _ in r.late.values()) for r in self._readings)
        return any(
            (some_late or not reading.holds) and not reading.burst and reading.served < reach
            for reading, some_late in zip(self._readings, late, strict=True)
        )

    def _settled(self) -> bool:
        """Return whether the estimate is as sharp as one probe, and a probe near it has held."""
        assert self._estimate is not None
        rate, noise = self._estimate.rate, probe_noise(self._size(self._estimate.rate))
        near = any(
            r.holds and math.log(rate / r.rate) < NEAR_REACH + 2 * noise for r in self._readings
        )
        enough = max(SETTLED_ERROR, ERROR_PER_PROBE * len(self._readings)) * noise
        return (
            near and self._saw_edge() and len(self._readings) > 1 and self._estimate.error < enough
        )

    def _hopeless(self) -> bool:
        """Return whether requests miss the SLO even on an idle server, or fail at any load."""
        missed = sum(reading.alone[0] for reading in self._readings)
        alone = sum(reading.alone[1] for reading in self._readings)
        too_many = missed >= FEWEST_SIGNS and missed > 2 * self._may_miss * alone
        erring = sum(r.errors > self._may_miss * r.judged for r in self._readings if r.stable)
        confirmed = self._went_light and (self._failing() or self._never_met())
        # With a spread of lengths, only the longest miss, but they do so at any rate.
        idle = any(map(_misses_when_idle, self._readings))
        return not self._held() and (too_many or idle or erring >= FEWEST_SIGNS or confirmed)

    def _never_met(self) -> bool:
        return any(latency > 1 for latency in idle_latencies(self._readings).values())

    def _failing(self) -> bool:
        return all(0 < reading.judged == reading.errors for reading in self._readings)

    def _doubts_idle_server(self) -> bool:
        """Return whether some limit was never met, which a few lone requests should settle."""
        unmet = len(self._readings) > 1 and self._never_met()
        return not self._went_light and (self._failing() or unmet)

    def _latency(self, rate: float) -> float:
        """Return the latency at about this rate, from the nearest probe with a steady state."""
        seen = [reading for reading in self._readings if reading.stable]
        if not seen:
            return 0.0
        return min(seen, key=lambda r: abs(math.log(r.rate / rate))).latency or 0.0

    def _size(self, rate: float, precise: bool = True) -> int:
        if self._workload.requests is not None:
            return self._workload.requests
        latency = self._latency(rate)
        if not latency:
            seen = (reading.latency or math.inf for reading in self._readings)
            latency = min([self._longest_latency, *seen, PATIENCE / STEADY_LATENCIES])
        steady_state = rate * latency * STEADY_LATENCIES
        if not precise:
            return max(
                self._in_time(self._fewest, rate),
                math.ceil(steady_state * ROUGH_LATENCIES / STEADY_LATENCIES),
            )
        wanted = max(self._fewest, min(PRECISE_REQUESTS, rate * PATIENCE))
        return max(self._in_time(wanted, rate), math.ceil(steady_state))

    def _in_time(self, requests: float, rate: float) -> int:
        return math.ceil(min(requests, max(rate * self._seconds, HURRIED_SHARE * self._fewest)))

    def _backlog(self, rate: float, requests: int) -> Backlog:
        """Return queues well past the SLO. By Little's law, one of rate x limit is at the limit."""
        slack = 2 * self._may_miss * requests + math.sqrt(requests)

        def length(seconds: float) -> int | None:
            if math.isinf(seconds):
                return None
            return math.ceil(BACKLOG_FACTOR * rate * seconds + slack)

        # The classes of a mix share one queue, so it is too long once any of them waits too long.
        wait = min(each.ttft or each.e2e or math.inf for each in self._class_slos)
        return Backlog(waiting=length(wait), in_flight=length(self._longest_latency))
