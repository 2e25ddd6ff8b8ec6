"""Whether a load attains. A mix does when each of its classes attains its own SLO."""

from collections.abc import Sequence
from typing import NamedTuple

from optiserve.config.slo import Slo
from optiserve.records.metrics import Metrics


class Attainment(NamedTuple):
    """How one class fared, or with no `group` a workload that is no mix."""

    group: str | None
    met: int
    judged: int
    target: float

    @property
    def share(self) -> float:
        return self.met / max(1, self.judged)

    @property
    def shortfall(self) -> float:
        """How far it is under its target. At 0 or below, it attains."""
        return self.target - self.share


def attainments(repeats: Sequence[Metrics], slo: Slo | None) -> list[Attainment]:
    """Pool repeats of one load by class. A class with no request to judge is left out."""
    by_class: dict[str | None, list[Metrics]] = {}
    for metrics in repeats:
        for name, own in metrics.classes.items():
            if own.judged:
                by_class.setdefault(name, []).append(own)
    return [
        Attainment(
            group,
            sum(each.met for each in parts),
            sum(each.judged for each in parts),
            slo.of(group).attainment if slo else 0.0,
        )
        for group, parts in (by_class or {None: list(repeats)}).items()
    ]


def shortfall(metrics: Metrics, slo: Slo | None) -> float:
    """Return how far the worst class is under its target. At 0 or below, the load attains."""
    return max(each.shortfall for each in attainments([metrics], slo))


def weakest_class(metrics: Metrics, slo: Slo | None) -> str | None:
    """Return the class of a mix that gives way first, or None if there is no mix or no SLO.

    That is the one furthest under its target, or else the one that has used most of the misses
    that it is allowed, or else the one whose 95th percentile is nearest to a limit.
    """
    if slo is None or not metrics.classes:
        return None

    def strain(each: Attainment) -> tuple[float, float, float]:
        own, limits = metrics.classes.get(each.group or ""), slo.of(each.group).limits
        tails = (
            latency.p95 / limit
            for name, limit in limits.items()
            if (latency := getattr(own, name, None))
        )
        used = (1 - each.share) / (1 - each.target or 1.0)
        return max(each.shortfall, 0.0), used, max(tails, default=0.0)

    return max(attainments([metrics], slo), key=strain).group
