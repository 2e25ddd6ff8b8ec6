"""A fitted server's capacity as a trial stores it, and why a server has none."""

from collections.abc import Sequence

import numpy as np

from optiserve.config.study import StudyConfig
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.fit import Fit, SimulatedLoad
from optiserve.scoring.figures import LATENCY_NAMES
from optiserve.scoring.long_load import LongLoad, Outcome, long_enough
from optiserve.scoring.reading import Capacity
from optiserve.traffic.workload import Traffic

_CURVE: Sequence[float] = (0.2, 0.5, 0.7, 0.85, 1.1)
"""An estimated load curve has a point at each of these multiples of the capacity."""


def figures_at(config: StudyConfig, traffic: Traffic, rate: float, at: Outcome) -> dict[str, float]:
    """Return one server's figures at a capacity. Its goodput is what the attainment assures."""
    assert config.slo is not None
    shares = traffic.workload.shares.items() or [(None, 1.0)]
    attained = sum(share * config.slo.of(name).attainment for name, share in shares)
    asked = (*config.objectives, *config.optimization.constraints)
    return {
        "goodput": attained * rate,
        "requests_per_second": rate,
        "output_tokens_per_second": rate * at.output_tokens,
        "total_tokens_per_second": rate * (at.prompt_tokens + at.output_tokens),
        **{each.label: at.milliseconds(each) for each in asked if each.metric in LATENCY_NAMES},
    }


def load_curve(
    config: StudyConfig, traffic: Traffic, fit: Fit, capacity: Capacity
) -> list[SimulatedLoad]:
    """Return a fitted server's latencies from a light load to an overload."""
    assert config.slo is not None
    requests = long_enough(traffic, 0, rough=True)
    load = LongLoad(traffic, requests, capacity.curve.load.seed, capacity.pace)
    rates = [multiple * capacity.rate for multiple in _CURVE if capacity.rate]
    outcomes = [load.send(fit.server, rate).corrected(fit.corrections) for rate in rates]
    outcomes.append(capacity.outcome)
    if capacity.rate:
        outcomes.append(capacity.just_over(fit.corrections))
    points = (each.point(config.slo) for each in outcomes)
    return sorted(points, key=lambda point: point.rate)


def gives_way(config: StudyConfig, fit: Fit, capacity: Capacity) -> str | None:
    """Return the class of a mix that is furthest under its target just past the capacity."""
    slo, over = config.slo, capacity.just_over(fit.corrections)
    assert slo is not None
    missed = over.missed(slo)
    short = {
        name: missed[own].mean() + slo.of(name).attainment for name, own in over.groups.items()
    }
    return max(short, key=short.__getitem__) if missed.any() else None


def why_no_capacity(config: StudyConfig, idle: Outcome) -> Failure:
    """Name the limit that requests miss even when they have the server to themselves."""
    slo = config.slo
    assert slo is not None
    for constraint in config.optimization.constraints if idle.excess(slo, ()) <= 0 else ():
        if idle.excess(slo, [constraint]) > 0:
            return Failure(
                FailureKind.BROKE_CONSTRAINT,
                f"{constraint.label} is about {idle.milliseconds(constraint):.4g} even on an idle "
                f"server, over {constraint.max:g}",
            )
    misses = [
        (float((seconds > limit).mean()), seconds, name, limit, group)
        for group, own in idle.groups.items()
        for name, limit in slo.of(group).limits.items()
        for seconds in [idle.latencies[name][own]]
    ]
    share, seconds, name, limit, group = max(misses, key=lambda miss: miss[0])
    cause = "some requests do not fit the server's context"
    if share:
        attainment, whose = slo.of(group).attainment, f" of {group}" if group else ""
        tail = 1000 * float(np.nanquantile(seconds, attainment))
        cause = f"{share:.0%} of the requests{whose} miss slo.{name} of {1000 * limit:g} ms"
        cause += f" (p{100 * attainment:g} is about {tail:.4g} ms)"
        cause += ", so the longest requests need a looser SLO" if share < 1 else ""
    return Failure(
        FailureKind.MISSED_SLO, f"no load meets the SLO: even on an idle server, {cause}"
    )
