"""The class and the limit that give way first as the load rises."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from optiserve.config.slo import Slo
from optiserve.records.metrics import Metrics
from optiserve.records.trial import Repeat
from optiserve.scoring.classes import Attainment, attainments


@dataclass(frozen=True)
class WeakSpot:
    """Where a configuration's requests miss their SLO first."""

    group: str | None
    """The class, in a mix."""
    limit: str | None
    """The limit that it passed most often, or None if all of its misses were errors."""
    gave_way: bool
    """Whether some load missed the SLO. If none did, this spot only came nearest."""


def weak_spot(repeats: Iterable[Repeat], slo: Slo | None) -> WeakSpot | None:
    """Look through one run's probes and scored repeats, up to the lightest load that missed.

    Heavier loads say little, since an overload breaks every limit. It is None if nothing missed.
    """
    by_load: dict[tuple[float, int], list[Metrics]] = {}
    for level in (level for each in repeats if each.kind != "warmup" for level in each.levels):
        if level.metrics.judged:
            by_load.setdefault((level.rate or 0, level.concurrency or 0), []).append(level.metrics)
    if slo is None or not by_load:
        return None
    seen: list[Metrics] = []
    for _, at_load in sorted(by_load.items()):
        seen += at_load
        if gave_way := any(each.shortfall > 0 for each in attainments(at_load, slo)):
            break
    fared = attainments(at_load if gave_way else seen, slo)
    if not (missing := [each for each in fared if each.met < each.judged]):
        return None
    group = max(missing, key=_strain).group
    own = (each if group is None else each.classes.get(group) for each in seen)
    misses = sum((Counter(each.misses) for each in own if each), Counter[str]())
    limits = (name for name, _ in misses.most_common() if name != "errors")
    return WeakSpot(group, next(limits, None), gave_way)


def _strain(fared: Attainment) -> tuple[float, float]:
    """Rank classes by how far they are under their target, then by the allowed misses used."""
    return max(fared.shortfall, 0.0), (1 - fared.share) / (1 - fared.target or 1.0)
