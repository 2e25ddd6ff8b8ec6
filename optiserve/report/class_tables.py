"""The report's table for each class of a mix."""

from collections.abc import Iterator, Sequence

from optiserve.config.slo import Slo
from optiserve.config.study import StudyConfig
from optiserve.records.metrics import Metrics
from optiserve.report.classes import LATENCY_NAMES, class_shares, of_class, tail
from optiserve.report.comparison import Arm, mean
from optiserve.report.facts import run_suffix
from optiserve.report.tables import Cell, Table, attainment_cell, latency_reading, number_cell
from optiserve.report.wording import count, percent
from optiserve.scoring.classes import attainments


def class_tables(config: StudyConfig, arms: Sequence[Arm], run: str) -> Iterator[Table]:
    """Yield each class's figures in these arms, beside its own SLO."""
    for name, share in class_shares(config, run).items():
        slo = config.slo.of(name) if config.slo else None
        by_arm = [of_class(arm.metrics(run), name) for arm in arms]
        headers = [Cell(), Cell(), *(Cell(arm.name, "number") for arm in arms)]
        rows = [*_rates(by_arm), *([_attainments(by_arm, slo)] if slo else [])]
        rows += _latencies(by_arm, slo)
        fewest = min((each.judged for own in by_arm for each in own), default=0)
        yield Table(
            [*headers, Cell("its SLO", "number")] if slo else headers,
            rows if slo else [row[:-1] for row in rows],
            title=f"{name}{run_suffix(config, run, ' in ')}: {percent(share)} of the requests",
            warning=_too_few(fewest, slo),
        )


def _rates(by_arm: Sequence[list[Metrics]]) -> Iterator[list[Cell]]:
    for label, figure in (("Served", "requests_per_second"), ("Goodput", "goodput")):
        values = (mean(getattr(each, figure) for each in own) for own in by_arm)
        yield [Cell(label), Cell("req/s", "unit"), *map(number_cell, values), Cell()]


def _attainments(by_arm: Sequence[list[Metrics]], slo: Slo) -> list[Cell]:
    cells = [attainment_cell(attainments(own, slo)[0]) if own else Cell() for own in by_arm]
    target = Cell(f"≥ {100 * slo.attainment:g}%", "number dim")
    return [Cell("Inside its SLO"), Cell(), *cells, target]


def _latencies(by_arm: Sequence[list[Metrics]], slo: Slo | None) -> Iterator[list[Cell]]:
    """Yield each latency's median, and beside its limit the percentile that the target asks for."""
    limits = slo.limits if slo else {}
    for name, label in LATENCY_NAMES.items():
        if name == "e2e" and name not in limits:
            continue
        limit = f"≤ {1000 * limits[name]:,g}" if name in limits else ""
        for statistic, words, bound in (("p50", "median", ""), (tail(slo), tail(slo), limit)):
            values = (mean(map(latency_reading(name, statistic), own)) for own in by_arm)
            cells = [Cell(f"{label} {words}"), Cell("ms", "unit"), *map(number_cell, values)]
            yield [*cells, Cell(bound, "number dim")]


def _too_few(judged: int, slo: Slo | None) -> str:
    """Warn of a class that is so small that one miss would take it under its target."""
    if slo is None or slo.attainment == 1 or (judged - 1) / max(judged, 1) >= slo.attainment:
        return ""
    return (
        f"With {count(judged, 'request')} in a launch, a single miss takes this class under its "
        "target. Raise workload.requests."
    )
