"""A table of measured configurations: a sweep, or an earlier run's `results.csv`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from optiserve.engines.replay.sheet import Line, Sheet, read_sheet
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind

_NO_SCORE = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}
_RESULTS_COLUMNS = ("engine", "trial", "state", "reason")


@dataclass(frozen=True)
class Row:
    index: int
    """Its place among the data rows, from 0. Rows with the same settings take the first's."""
    settings: dict[str, FlagValue]
    """An empty cell leaves its setting out."""
    score: float | None
    """It is None for a configuration that crashed."""


@dataclass(frozen=True)
class Table:
    params: list[str]
    rows: list[Row]
    """The distinct configurations, of which the first is the baseline."""
    notices: list[str]


def read_table(
    path: Path, params: Sequence[str], objective: str, *, overlap: bool = False
) -> Table:
    """Read the table at `path`, averaging rows that have the same settings.

    A `results.csv` needs no `params`. With `overlap`, those that the file lacks are left out.
    """
    sheet = read_sheet(path, [*params, objective])
    scored = sheet.column(objective)
    columns = _param_columns(sheet, params, overlap)
    if scored in columns.values():
        raise InputError(f"{objective} is the objective.\nTake it out of --params.")

    lines, notices = _without_footer(sheet, list(columns.values()))
    values = {name: _values(sheet, column, lines) for name, column in columns.items()}
    notices += [
        notice for column in columns.values() if (notice := _stray_text(sheet, column, lines))
    ]
    scores = _scores(sheet, scored, lines)
    groups: dict[str, list[Row]] = {}
    for index, fate in _fates(sheet, lines):
        cells = lines[index].cells
        settings = {name: values[name][index] for name, column in columns.items() if cells[column]}
        row = Row(index, settings, scores[index] if fate else None)
        groups.setdefault(json.dumps(settings), []).append(row)

    rows = [_averaged(group) for group in groups.values()]
    # Only the baseline may leave every setting to its default.
    rows = rows[:1] + [row for row in rows[1:] if row.settings]
    if not any(row.score is not None for row in rows):
        raise InputError(f"{path} has no row with a number under {objective}.\nCheck the column.")
    if not _is_results(sheet) and (merged := sum(map(len, groups.values())) - len(groups)):
        notices.append(f"{path}: {merged} rows repeat an earlier row's settings and are averaged.")
    return Table(list(columns), rows, notices)


def _is_results(sheet: Sheet) -> bool:
    return all(name in sheet.header for name in _RESULTS_COLUMNS)


def _param_columns(sheet: Sheet, params: Sequence[str], overlap: bool) -> dict[str, int]:
    if not params and _is_results(sheet):
        params = [title for title in sheet.header if title.startswith(("tune.", "tune_env."))]
    if not params:
        raise InputError(f"Which columns of {sheet.path} are settings?\nName them in --params A,B.")
    present = [name for name in params if not overlap or sheet.find(name) is not None]
    if not present:
        raise InputError(
            f"{sheet.path} has none of the columns {', '.join(params)}.\n"
            "A warm start needs at least one setting in common."
        )
    columns = {name: sheet.column(name) for name in present}
    if len(set(columns.values())) < len(present):
        raise InputError("--params names one column twice.\nName each once.")
    return columns


def _without_footer(sheet: Sheet, columns: list[int]) -> tuple[list[Line], list[str]]:
    """Drop the totals and notes under the table, which fill no setting or only a label."""
    lines = list(sheet.lines)
    notices = []
    while len(lines) > 1 and not _is_results(sheet):
        filled = [column for column in columns if lines[-1].cells[column]]
        if filled and not (len(filled) == 1 and _is_label(sheet, filled[0], columns, lines)):
            break
        notices.append(f"{sheet.path}:{lines.pop().number} is no configuration and is left out.")
    return lines, notices


def _is_label(sheet: Sheet, column: int, columns: list[int], lines: list[Line]) -> bool:
    text = lines[-1].cells[column]
    if text.casefold().rstrip(":") in ("total", "sum", "average", "mean"):
        return True
    unique = all(line.cells[column] != text for line in lines[:-1])
    return len(columns) > 1 and unique and sheet.numbers(column, lines[-1:]) == [None]


def _values(sheet: Sheet, column: int, lines: list[Line]) -> list[FlagValue]:
    numbers = sheet.numbers(column, lines)
    return [
        _word(line.cells[column]) if number is None else number
        for line, number in zip(lines, numbers, strict=True)
    ]


def _stray_text(sheet: Sheet, column: int, lines: list[Line]) -> str | None:
    """Return a notice for a word among numbers, which may be a value like `auto` or a slip."""
    numbers = sheet.numbers(column, lines)
    words = [
        line for line, n in zip(lines, numbers, strict=True) if n is None and line.cells[column]
    ]
    if not words or all(number is None for number in numbers):
        return None
    return (
        f"{sheet.path}:{words[0].number}: {words[0].cells[column]!r} is not a number, so the "
        f"values of {sheet.header[column]} are searched as unordered choices."
    )


def _word(text: str) -> FlagValue:
    value: FlagValue = {"true": True, "false": False, "null": None}.get(text.casefold(), text)
    return value


def _scores(sheet: Sheet, column: int, lines: list[Line]) -> list[float | None]:
    numbers = sheet.numbers(column, lines)
    for line, number in zip(lines, numbers, strict=True):
        if number is None and line.cells[column].casefold() not in _NO_SCORE:
            raise InputError(
                f"{sheet.path}:{line.number}: {line.cells[column]!r} under "
                f"{sheet.header[column]} is not a number.\n"
                "Write the bare number, or leave the cell empty for a crash."
            )
    return [None if number is None else float(number) for number in numbers]


def _fates(sheet: Sheet, lines: list[Line]) -> list[tuple[int, bool]]:
    """Return the rows that count, the baseline first, and whether each one's score does."""
    if not _is_results(sheet):
        return [(index, True) for index in range(len(lines))]
    state, reason = sheet.column("state"), sheet.column("reason")
    lost_race = FailureKind.LOST_RACE.label
    fates = [
        (index, line.cells[state] == "complete" or line.cells[reason].startswith(lost_race))
        for index, line in enumerate(lines)
        # A broken machine says nothing about the configuration.
        if line.cells[state] != "failed"
    ]
    if (flag := sheet.find("baseline")) is not None:
        fates.sort(key=lambda fate: lines[fate[0]].cells[flag].casefold() != "true")
    return fates


def _averaged(group: list[Row]) -> Row:
    scores = [row.score for row in group if row.score is not None]
    return Row(group[0].index, group[0].settings, fmean(scores) if scores else None)
