"""A launch's capacity under another SLO than its loads were sent for, read from its stored fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from optiserve.config.study import StudyConfig
from optiserve.records.failure import Failure
from optiserve.records.fit import CapacityEstimate
from optiserve.records.request import LoadLevel
from optiserve.records.trial import Evidence, SentLoad
from optiserve.scoring.estimate import figures_at, gives_way, load_curve, why_no_capacity
from optiserve.scoring.reading import Expectation, capacity_of, error_of, peak_in_flight
from optiserve.traffic.workload import Traffic

_BARELY = 0.03
"""A capacity that moves by less may only have been read from other rates, so that is checked."""


class AnotherSlo:
    """Reads the capacities of launches that ran under `before` again, under `config`."""

    def __init__(
        self, before: StudyConfig, config: StudyConfig, traffic: Mapping[str, Traffic]
    ) -> None:
        self._before, self._config, self._traffic = before, config, traffic
        self._moved: dict[tuple[str, int | None], float] = {}
        """By run and trial, the factor by which a capacity moved, and under None the latest one.
        The next launch is sought from there, which halves its simulated loads."""

    def applied(self, evidence: Evidence) -> Evidence:
        """Return a launch's evidence with new estimates. Having no capacity is its failure."""
        estimates, failure = {}, evidence.failure
        for run, old in evidence.estimates.items():
            if (load := telling_load(evidence.loads, run)) is None:
                continue
            own, latest = (run, evidence.trial.number), (run, None)
            factor = self._moved.get(own) or self._moved.get(latest) or 1.0
            new, why_none = self._read(self._traffic[run], old, load.measurement.levels[0], factor)
            if old.rate:
                self._moved[own] = self._moved[latest] = new.rate / old.rate
            estimates[run], failure = new, failure or why_none
        return replace(evidence, failure=failure, estimates=estimates)

    def _read(
        self, traffic: Traffic, old: CapacityEstimate, sent: LoadLevel, factor: float
    ) -> tuple[CapacityEstimate, Failure | None]:
        """Return the new estimate, and why its rate is 0 if it is.

        The old estimate weighs all of the launch's loads, and the fit only one. So the fit says
        by what factor the capacity moves, and a limit that never binds leaves it where it was.
        """
        config, fit = self._config, old.fit
        # As many stay in flight, so that the simulated load keeps its size.
        near = Expectation(old.rate * factor, old.latency / factor, old.pace)
        found = capacity_of(config, traffic, fit, old.seed, near)
        rate, had_several = found.rate, len({each.rate for each in old.agreement}) > 1
        if old.rate and (had_several or abs(rate / old.rate - 1) < _BARELY):
            start = replace(found, rate=old.rate, latency=old.latency, pace=old.pace)
            then = capacity_of(self._before, traffic, fit, old.seed, start).rate
            rate *= old.rate / then if then else 1.0
        error = error_of(found, fit, sent.rate or 0.0, peak_in_flight(sent.requests))
        by_load = [rate * each / old.rate for each in old.by_load] if old.rate else [rate]
        estimate = replace(
            old,
            rate=rate,
            error=max(error, old.error if old.rate else 0.0),
            latency=found.latency,
            pace=found.pace,
            by_load=by_load if rate else [],
            figures=figures_at(config, traffic, rate, found.outcome),
            curve=load_curve(config, traffic, fit, found) if old.curve or not old.rate else [],
            gives_way=gives_way(config, fit, found),
        )
        return estimate, None if rate else why_no_capacity(config, found.outcome)


def telling_load(loads: Sequence[SentLoad], run: str) -> SentLoad | None:
    """Return the load that a run's fit rests on: the last scored one, or else the last probe."""
    served = [
        load
        for load in loads
        if load.run == run and load.kind != "warmup"
        if any(each.status == "ok" for level in load.measurement.levels for each in level.requests)
    ]
    return max(reversed(served), key=lambda load: load.kind == "scored", default=None)
