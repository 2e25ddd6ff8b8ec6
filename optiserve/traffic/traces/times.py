"""Reads a log's column of times as seconds, and works out the unit where none is stated."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optiserve.records.errors import Problem
from optiserve.traffic.traces.cells import Floats, Numbers, as_text, matches
from optiserve.traffic.traces.columns import (
    AGENTS,
    BAILIAN,
    BURSTGPT,
    MOONCAKE,
    UNITS,
    Columns,
    Role,
    layout_of,
    shown,
    unit_in,
)
from optiserve.traffic.traces.dates import read_dates, seconds_of

_EPOCH = (946_684_800, 4_102_444_800)
"""The years 2000 to 2100, in seconds since 1970."""
_SPREADSHEET_DAYS = (43_831, 49_310)
"""The years 2020 to 2035, in the days since 1900 that spreadsheets count."""
_LONGEST_SPREADSHEET_DAYS = 400
_DAY = 86_400
_LONGEST_OFFSET = 1e10
"""A larger number is not taken for seconds from the start of a log: they are 300 years."""
_FASTEST_LIKELY_RATE = 500
"""Times that would give more requests a second than this are unlikely to be milliseconds."""
_CELLS_SAMPLED = 200
_LIKE_A_DATE = r"\d:\d\d|\dT\d|\w[-/ ]\w+,?[-/ ]\d{1,4}$|^\d\d?\.\d\d?\.\d\d|^\d{4}\.\d\d?\.\d"


class Times:
    """Collects the column batch after batch, since only all of it settles how to read it."""

    def __init__(self, columns: Columns, may_have_decimal_commas: bool) -> None:
        self._name = shown(columns[Role.TIME])
        self._unit = unit_in(columns[Role.TIME], Role.TIME)
        self._layout = layout_of(columns)
        self._has_blocks = Role.BLOCKS in columns
        spellings = UNITS[self._unit or "seconds"][1]
        self._numbers = Numbers(spellings, False, may_have_decimal_commas)
        self._are_dates: bool | None = None
        self._readings: list[tuple[Floats, Floats]] = []
        self._ambiguous = ""
        self.notes: list[str] = []

    def add(self, cells: pa.Array, days: pa.Array | None) -> None:
        """Take the next batch, with its dates if they have a column of their own."""
        if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
            self._are_dates = True
            self._readings.append((seconds := seconds_of(cells), seconds))
            return
        if days is not None:
            cells, days = as_text(cells), as_text(days)
            joined = pc.binary_join_element_wise(days, cells, " ")
            cells = pc.if_else(matches(cells, r"^\d\d?:\d\d"), joined, cells)
            cells = pc.if_else(matches(days, r"\d:\d\d"), days, cells)
        if self._are_dates is None:
            sample = as_text(cells.drop_null()[:_CELLS_SAMPLED])
            if filled := matches(sample, r"\d").sum():
                self._are_dates = bool(matches(sample, _LIKE_A_DATE).sum() > filled / 2)
        if not self._are_dates:
            self._readings.append((values := self._numbers.read(cells), values))
            return
        day_first, month_first = read_dates(as_text(cells))
        differ = np.flatnonzero(np.abs(day_first - month_first) > 0)
        if len(differ) and not self._ambiguous:
            self._ambiguous = str(cells[int(differ[0])])
        self._readings.append((day_first, month_first))

    def seconds(self) -> Floats:
        """Return every row's time, with NaN where it has none. Raises `Problem` if in doubt."""
        values = self._settled()
        values[np.isinf(values)] = np.nan
        known = values[~np.isnan(values)]
        if not len(known):
            return values
        scale = 1.0 if self._are_dates else self._scale(known)
        values *= scale
        if _EPOCH[0] < np.median(known) * scale < _EPOCH[1]:
            # A log writes 0, or the year 1, for a time that it lacks.
            values[(values < _EPOCH[0]) | (values > _EPOCH[1])] = np.nan
        else:
            values[np.abs(values) > _LONGEST_OFFSET] = np.nan
        return values

    def _settled(self) -> Floats:
        """Return the reading that makes dates of more rows: days first, or months first."""
        readings, self._readings = self._readings, []
        day_first = np.concatenate([np.empty(0), *(each for each, _ in readings)])
        if all(one is other for one, other in readings):
            return day_first
        month_first = np.concatenate([each for _, each in readings])
        lead = int(np.isnan(month_first).sum() - np.isnan(day_first).sum())
        shifts = (day_first - month_first)[~np.isnan(day_first + month_first)]
        if not lead and self._ambiguous and np.ptp(shifts) > 1:
            raise Problem(
                f"has dates such as {self._ambiguous!r}, which may have the day or the month "
                "first.\nWrite them with the year first, as 2024-01-31 14:05:09."
            )
        if lead and self._ambiguous:
            self.notes.append(f"Dates are read with the {'day' if lead > 0 else 'month'} first.")
        return day_first if lead >= 0 else month_first

    def _scale(self, known: Floats) -> float:
        """Return the seconds in the unit of these numbers."""
        if self._unit:
            return UNITS[self._unit][0]
        # These ignore a few stray values.
        early, middle, late = np.percentile(known, [10, 50, 90], method="nearest").tolist()
        for unit, (scale, _) in UNITS.items():
            if scale <= 1 and _EPOCH[0] < middle * scale < _EPOCH[1] and early > middle / 2:
                self.notes.append(f"{self._name} is read as {unit} since 1970.")
                return scale
        are_whole = bool((known == np.round(known)).all())
        is_recent = _SPREADSHEET_DAYS[0] < early <= late < _SPREADSHEET_DAYS[1]
        if is_recent and not are_whole and late - early < _LONGEST_SPREADSHEET_DAYS:
            unit, scale = "a spreadsheet's days since 1900", _DAY
        elif middle > _LONGEST_OFFSET:
            raise Problem(
                f"has numbers such as {middle:.0f}, whose unit cannot be told.\n"
                "Put the unit in its name, as in time_ms or time_ns, or write ISO 8601 dates."
            )
        elif self._layout in (AGENTS, BAILIAN, BURSTGPT):
            return 1.0
        else:
            is_likely = len(known) <= _FASTEST_LIKELY_RATE * np.ptp(known) / 1000
            signs = are_whole + bool(is_likely) + self._has_blocks
            unit = "milliseconds" if self._layout == MOONCAKE and signs > 1 else "seconds"
            scale = UNITS[unit][0]
        self.notes.append(
            f"{self._name} is read as {unit}. For another unit, put it in the column's name, "
            "as in time_s or time_ms."
        )
        return scale
