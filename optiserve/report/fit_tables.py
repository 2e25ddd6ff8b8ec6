"""The report's tables of what the fitted simulator estimates, and of how well it did."""

from collections.abc import Iterator

from optiserve.report.agreement import agreements
from optiserve.report.comparison import Comparison
from optiserve.report.estimates import arm_capacity, figure_at_capacity, source_word
from optiserve.report.facts import run_suffix
from optiserve.report.tables import Cell, Table, change_cell, number_cell
from optiserve.report.wording import number
from optiserve.store.stored import StoredRun

_AT_CAPACITY = (("Goodput", "req/s", "goodput"), ("Output", "tok/s", "output_tokens_per_second"))
"""Each row's title, its unit, and its label among an estimate's figures."""


def capacity_tables(stored: StoredRun, comparison: Comparison, run: str) -> Iterator[Table]:
    """Yield the table of both arms' estimated capacities in one run, if they are scored there."""
    found = [(arm, each) for arm in comparison.arms if (each := arm_capacity(arm, run))]
    if not found or not stored.config.scores_capacity:
        return
    compared = len(found) == 2

    def row(label: str, units: str, values: list[float | None]) -> list[Cell]:
        cells = [Cell(label), Cell(units, "unit"), *map(number_cell, values)]
        return cells + ([change_cell(values, True)] if compared else [])

    margins = [Cell(each.margin, "number") for _, each in found]
    rows = [
        row("Capacity", "req/s", [each.rate for _, each in found]),
        [Cell("Uncertainty"), Cell(), *margins, *[Cell()] * compared],
        *(
            row(title, units, [figure_at_capacity(arm, run, label) for arm, _ in found])
            for title, units, label in _AT_CAPACITY
        ),
    ]
    names = [*(arm.name for arm, _ in found), *["change"] * compared]
    yield Table(
        [Cell(), Cell(), *(Cell(name, "number") for name in names)],
        rows,
        title=f"Estimated at capacity{run_suffix(stored.config, run)}",
        note="Scores come from these figures, which are read from a simulator fitted to each "
        "launch. Goodput is the capacity times the share that must meet the SLO. The uncertainty "
        "is two standard errors, of the fit and of the scatter between launches.",
    )


def agreement_table(stored: StoredRun, comparison: Comparison) -> Table | None:
    """Return the latencies of both arms' loads in the search, beside the simulator's."""
    rows = [
        [
            Cell(arm.name + run_suffix(stored.config, run)),
            number_cell(each.rate),
            Cell(f"{each.latency.upper()} {each.statistic}"),
            number_cell(each.measured),
            _beside(each.predicted, each.measured),
            _beside(each.fitted, each.measured),
        ]
        for arm in comparison.arms
        for run, each in agreements(arm.result)
    ]
    figures = [f"{name} ms" for name in (source_word(stored.config), "predicted", "fitted")]
    headers = [Cell(), Cell("load req/s", "number"), Cell(), *(Cell(n, "number") for n in figures)]
    return Table(headers, rows, title="The loads of the search") if rows else None


def _beside(value: float, measured: float) -> Cell:
    return Cell(f"{number(value)} ({round(100 * (value / measured - 1)):+d}%)", "number")
