"""The arithmetic behind the figures: load curves and their knee, fronts, and the time taken."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from optiserve.config.slo import Slo
from optiserve.records.metrics import Metrics
from optiserve.records.trial import TrialResult
from optiserve.report.classes import of_class, tail
from optiserve.report.comparison import Arm
from optiserve.report.estimates import estimate_of
from optiserve.scoring.classes import attainments

_SAME_LOAD = 1.03
"""A capacity search lands on many rates a hair apart, whose scatter is noise and not a curve."""
_FAR_PAST = 3.0
"""A probe at more than this many times the capacity, as the opening burst, squashes the curve."""
_LEAST_RISE, _LEAST_SAG = 1.5, 0.1
"""A curve has a knee if it rises by this factor, and sags under its chord by this share of that."""
_LEAST_SECONDS = 0.05
"""A phase that took less is only what rounding left over."""
_PHASES = {"probe": "finding the load", "warmup": "warm-up repeats", "scored": "scored repeats"}


@dataclass(frozen=True)
class CurvePoint:
    """A figure at one load, which is a request rate or else a number of streams."""

    load: float
    is_rate: bool
    value: float
    attainment: float
    attains: bool = True


def load_points(
    arm: Arm,
    run: str,
    metric: str,
    slo: Slo | None,
    group: str | None = None,
    *,
    apart: bool = False,
) -> list[CurvePoint]:
    """Return goodput or a latency's tail by rising load, from all of an arm's probes and repeats.

    With `group`, the figures are that class's, and the load is still that of the whole mix.
    Loads at nearly one rate make one point, unless they are to be kept `apart`.
    """
    launches = [arm.result, *arm.launches] if arm.fresh else arm.launches
    levels = [
        (level, metrics)
        for launch in launches
        for repeat in launch.repeats
        if repeat.run == run and repeat.kind != "warmup"
        for level in repeat.levels
        for metrics in of_class([level.metrics], group)
        if metrics.succeeded and (metric == "goodput" or getattr(metrics, metric))
        if (level.rate or 0.0) <= _FAR_PAST * launch.capacity.get(run, math.inf)
    ]
    is_rate = any(level.rate for level, _ in levels)
    loads = [(level.rate if is_rate else level.concurrency, metrics) for level, metrics in levels]
    clusters: list[list[tuple[float, Metrics]]] = []
    for load, metrics in sorted(((x, m) for x, m in loads if x), key=lambda pair: pair[0]):
        if apart or not clusters or load > _SAME_LOAD * clusters[-1][0][0]:
            clusters.append([])
        clusters[-1].append((load, metrics))
    own_slo = slo and slo.of(group)

    def value(metrics: Metrics) -> float:
        if metric == "goodput":
            return metrics.goodput
        return float(getattr(getattr(metrics, metric), tail(own_slo)))

    return [
        CurvePoint(
            fmean(load for load, _ in cluster),
            is_rate,
            fmean(value(m) for _, m in cluster),
            sum(m.met for _, m in cluster) / max(1, sum(m.judged for _, m in cluster)),
            all(each.shortfall <= 0 for each in attainments([m for _, m in cluster], own_slo)),
        )
        for cluster in clusters
    ]


def estimated_points(arm: Arm, run: str, metric: str) -> list[CurvePoint]:
    """Return the curve of the fit to an arm's launch in the search, over all classes together.

    A latency is the one that the SLO's attainment stays within.
    """
    estimate = estimate_of(arm.result, run)
    return [
        CurvePoint(load.rate, True, value, load.attainment)
        for load in (estimate.curve if estimate else [])
        for figures in [{**load.latencies, "goodput": load.rate * load.attainment}]
        if (value := figures.get(metric)) is not None
    ]


def knee(points: Sequence[CurvePoint]) -> CurvePoint | None:
    """Return where a rising curve bends: the point furthest under the line between its ends."""
    if len(points) < 3 or points[-1].value < _LEAST_RISE * points[0].value:
        return None
    first, last = points[0], points[-1]

    def sag(point: CurvePoint) -> float:
        across = (point.load - first.load) / (last.load - first.load)
        return across - (point.value - first.value) / (last.value - first.value)

    deepest = max(points, key=sag)
    return deepest if sag(deepest) > _LEAST_SAG else None


def pareto_front(
    points: Iterable[tuple[float, float]], maximize: tuple[bool, bool]
) -> list[tuple[float, float]]:
    """Return the points that no other beats on both coordinates."""
    across, up = (-1 if each else 1 for each in maximize)
    front: list[tuple[float, float]] = []
    for x, y in sorted(points, key=lambda point: (across * point[0], up * point[1])):
        if not front or up * y < up * front[-1][1]:
            front.append((x, y))
    return front


def time_by_phase(results: Iterable[TrialResult]) -> dict[str, float]:
    """Return the seconds of each phase that took any, summed over workers."""
    phases: dict[str, float] = {}
    for result in results:
        spent = [(_PHASES[repeat.kind], repeat.seconds) for repeat in result.repeats]
        if result.server:
            spent.append(("starting servers", result.server.seconds))
        rest = max(0.0, result.seconds - sum(seconds for _, seconds in spent))
        for name, seconds in (*spent, ("other" if result.server else "failed starts", rest)):
            phases[name] = phases.get(name, 0.0) + seconds
    return {name: seconds for name, seconds in phases.items() if seconds > _LEAST_SECONDS}
