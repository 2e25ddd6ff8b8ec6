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
