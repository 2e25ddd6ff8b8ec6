"""The classes of a mix in a stored run, and the words for the one that gives way first."""

from collections.abc import Sequence
from dataclasses import replace

from optiserve.config.slo import Slo
from optiserve.config.study import StudyConfig
from optiserve.records.metrics import Metrics
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Arm
from optiserve.report.estimates import estimate_of, load_sent
from optiserve.report.facts import run_suffix, workload_of
from optiserve.report.wording import listing
from optiserve.scoring.weak_spot import WeakSpot, weak_spot

LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "E2E"}


def class_shares(config: StudyConfig, run: str) -> dict[str, float]:
    """Return each class's share of a run's requests, which is empty for a run with no mix."""
    workload = workload_of(config, run)
    return workload.shares if workload else {}


def of_class(several: Sequence[Metrics], group: str | None) -> list[Metrics]:
    """Return one class's part of those that judged any of it, or with None each of them whole."""
    if group is None:
        return list(several)
    return [own for each in several if (own := each.classes.get(group)) and own.judged]


def tail(slo: Slo | None) -> str:
    """Return the stored percentile to hold against the limits of this SLO."""
    return "p99" if slo and slo.attainment > 0.95 else "p95"


def weak_spot_of(config: StudyConfig, arm: Arm, run: str) -> WeakSpot | None:
    """Return an arm's weak spot. A capacity search ends there even if each of its loads held."""
    spot = weak_spot([*arm.repeats(run), *arm.repeats(run, "probe")], config.slo)
    if spot is None:
        return _estimated_spot(config, arm.result, run)
    return replace(spot, gave_way=True) if arm.capacity(run) else spot


def _estimated_spot(config: StudyConfig, result: TrialResult, run: str) -> WeakSpot | None:
    """Return the limit that is furthest passed in an overload, for loads in which nothing missed.

    Each class's measured latency is taken to grow as the fit's curve does for all classes.
    """
    estimate, sent = estimate_of(result, run), load_sent(result, run)
    if not (config.slo and estimate and estimate.curve and sent and run in result.metrics):
        return None
    near = min(estimate.curve, key=lambda load: abs(load.rate - sent)).latencies
    past, metrics = estimate.curve[-1].latencies, result.metrics[run]
    groups: list[str | None] = [*metrics.classes] or [None]
    ratios = {
        (group, name): getattr(spread, tail(slo)) * past[name] / near[name] / (1000 * limit)
        for group in groups
        for slo in [config.slo.of(group)]
        for own in of_class([metrics], group)
        for name, limit in slo.limits.items()
        if (spread := getattr(own, name)) and near.get(name)
    }
    # A short load flatters, so no ratio need reach 1. But a constraint may be what binds instead.
    least = 1.0 if config.optimization.constraints else 0.0
    worst = max(ratios, key=ratios.__getitem__, default=None)
    return WeakSpot(*worst, gave_way=True) if worst and ratios[worst] > least else None


def weak_spot_text(config: StudyConfig, arms: Sequence[Arm], run: str) -> str:
    """Say for each arm which class gives way first. With no SLO there is nothing to say."""
    if config.slo is None:
        return ""
    by_finding: dict[str, list[str]] = {}
    for arm in arms:
        spot = weak_spot_of(config, arm, run)
        if spot is None:
            finding = "no request of any class missed its SLO"
        elif spot.gave_way:
            finding = f"the class {spot.group} gives way first, {miss_text(config.slo, spot)}"
        else:
            finding = (
                f"every class attains, and {spot.group} comes nearest to giving way, "
                + miss_text(config.slo, spot)
            )
        by_finding.setdefault(finding, []).append(arm.phrase)
    where = run_suffix(config, run, " under ")
    return " ".join(f"In {listing(who)}{where}, {what}." for what, who in by_finding.items())


def miss_text(slo: Slo, spot: WeakSpot) -> str:
    """Return how a class misses its SLO, as in `on its TTFT limit of 500 ms`."""
    if spot.limit is None:
        return "through failed requests"
    limit = slo.of(spot.group).limits[spot.limit]
    return f"on its {LATENCY_NAMES[spot.limit]} limit of {1000 * limit:,g} ms"
