"""The arithmetic behind the figures: load curves and their knee, fronts, and the time taken."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from optiserve.records.metrics import Metrics
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Side

_SAME_LOAD = 1.03
"""A capacity search lands on many rates a hair apart, whose scatter is noise and not a curve."""
_FAR_PAST = 3.0
"""A probe at more than this many times the capacity, as the opening burst, squashes the curve."""
_PHASES = {"probe": "finding the load", "warmup": "warm-up repeats", "scored": "scored repeats"}


@dataclass(frozen=True)
class CurvePoint:
    load: float
    is_rate: bool
    value: float
    attainment: float


def load_points(side: Side, run: str, metric: str) -> list[CurvePoint]:
    """Goodput or a latency's p95 by rising load, from the probes and repeats of every launch."""
    launches = [side.result, *side.launches] if side.fresh else side.launches
    levels = [
        level
        for launch in launches
        for repeat in launch.repeats
        if repeat.run == run and repeat.kind != "warmup"
        for level in repeat.levels
        if level.metrics.succeeded and (metric == "goodput" or getattr(level.metrics, metric))
        if (level.rate or 0.0) <= _FAR_PAST * launch.capacity.get(run, math.inf)
    ]
    is_rate = any(level.rate for level in levels)
    loads = [(level.rate if is_rate else level.concurrency, level.metrics) for level in levels]
    clusters: list[list[tuple[float, Metrics]]] = []
    for load, metrics in sorted(((x, m) for x, m in loads if x), key=lambda pair: pair[0]):
        if not clusters or load > _SAME_LOAD * clusters[-1][0][0]:
            clusters.append([])
        clusters[-1].append((load, metrics))
    return [
        CurvePoint(
            fmean(load for load, _ in cluster),
            is_rate,
            fmean(m.goodput if metric == "goodput" else getattr(m, metric).p95 for _, m in cluster),
            sum(m.met for _, m in cluster) / max(1, sum(m.judged for _, m in cluster)),
        )
        for cluster in clusters
    ]


def knee(points: Sequence[CurvePoint]) -> CurvePoint | None:
    """Where a rising curve bends: the point furthest under the line from its first to its last."""
    if len(points) < 3 or points[-1].value < 1.5 * points[0].value:
        return None
    first, last = points[0], points[-1]

    def sag(point: CurvePoint) -> float:
        across = (point.load - first.load) / (last.load - first.load)
        return across - (point.value - first.value) / (last.value - first.value)

    deepest = max(points, key=sag)
    return deepest if sag(deepest) > 0.1 else None


def pareto_front(
    points: Iterable[tuple[float, float]], maximize: tuple[bool, bool]
) -> list[tuple[float, float]]:
    """The points that no other beats on both coordinates."""
    across, up = (-1 if each else 1 for each in maximize)
    front: list[tuple[float, float]] = []
    for x, y in sorted(points, key=lambda point: (across * point[0], up * point[1])):
        if not front or up * y < up * front[-1][1]:
            front.append((x, y))
    return front


def time_by_phase(results: Iterable[TrialResult]) -> dict[str, float]:
    """Seconds, summed over workers, for each phase that took any."""
    phases: dict[str, float] = {}
    for result in results:
        spent = [(_PHASES[repeat.kind], repeat.seconds) for repeat in result.repeats]
        if result.server:
            spent.append(("starting servers", result.server.seconds))
        rest = max(0.0, result.seconds - sum(seconds for _, seconds in spent))
        for name, seconds in (*spent, ("other" if result.server else "failed starts", rest)):
            phases[name] = phases.get(name, 0.0) + seconds
    return {name: seconds for name, seconds in phases.items() if seconds > 0.05}
