"""Turns dates and times of day, as text, into seconds since 1970."""

import contextlib
import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optiserve.traffic.traces.cells import Floats, floats, matches

_STAMP = (
    r"(?i)^\[?(?P<date>.*?)[T\s,:_@]*?(?:(?:^|[T\s,:_@])(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s*(?P<half>[AP]M)?\s*(?P<zone>[A-Z]{1,5})?\s*"
    r"(?:(?P<east>[+-]\d\d?):?(?P<east_minutes>\d\d)?)?(?:\s*[A-Z]{3,5}|\[.*\]|\s*\(.*\))?)?\]?$"
)
_REORDERED = {
    r"^(.*) (\d\d:\d\d:\d\d(?: [A-Z]{3,5})?) (\d{4})$": r"\1 \3 \2",
    r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)": r"\1-\2-\3T\4:\5:\6",
}
"""Other forms as `_STAMP` has them: the year last, as `date` prints it, and compact ISO 8601."""
_SUMMER_ZONES = "^([A-Z]+DT|[CEW]EST|BST)$"
"""A named zone only matters where a log crosses into summer time, which these are."""
_ORNAMENTS = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bat$")
_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y")
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")
_LONGEST_DATE = 40
_CELLS_SAMPLED = 200


def seconds_of(stamps: pa.Array) -> Floats:
    """Return the seconds of Arrow's timestamps or durations."""
    ticks = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[stamps.type.unit]
    counts = stamps.cast(pa.int64())
    # A float cannot hold the nanoseconds since 1970, so the whole seconds are split off first.
    whole = pc.divide(counts, ticks)
    return floats(whole) + floats(pc.subtract(counts, pc.multiply(whole, ticks))) / ticks


def read_dates(text: pa.Array) -> tuple[Floats, Floats]:
    """Return the seconds if days come before months, and if after. NaN is no such date.

    A time with no zone is taken as UTC, and one with no date as on the first day of 1970.
    """
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:1].cast(pa.timestamp("ns", zone))  # A whole column is slow to fail.
            seconds = seconds_of(text.cast(pa.timestamp("ns", zone)))
            return seconds, seconds
    text = pc.utf8_normalize(text, "NFKC")
    for form, usual in _REORDERED.items():
        if matches(text[:_CELLS_SAMPLED], form).any():
            text = pc.replace_substring_regex(text, form, usual)
    parts = pc.extract_regex(text, _STAMP)

    def part(name: str) -> pa.Array:
        return pc.struct_field(parts, name).fill_null("")

    def number(name: str) -> Floats:
        digits = pc.replace_substring(part(name), ",", ".")
        return floats(pc.if_else(pc.equal(digits, ""), "0", digits))

    hour = number("hour")
    hour = np.where(matches(part("half"), "."), hour % 12, hour)
    hour += 12 * matches(part("half"), "[Pp]") - 1.0 * matches(part("zone"), _SUMMER_ZONES)
    east = number("east")
    east = east + np.copysign(number("east_minutes") / 60, east)
    clock = (hour - east) * 3600 + number("minute") * 60 + number("second")
    clock[~matches(text, r"\d")] = np.nan
    dates = part("date").dictionary_encode()
    which, distinct = np.asarray(dates.indices), dates.dictionary.to_pylist()
    day_first, month_first = (
        np.array([_midnight(date, order) for date in distinct])[which] + clock
        for order in (_DAY_FIRST, _MONTH_FIRST)
    )
    return day_first, month_first


def _midnight(date: str, order: tuple[str, ...]) -> float:
    if not date:
        return 0.0
    words = re.findall(r"[^\W_]+", _ORNAMENTS.sub("", date[:_LONGEST_DATE]))
    if len(words) == len(("day", "month", "year")):
        # No country writes the month first with points.
        for form in (*_FORMATS, *(_DAY_FIRST if "." in date else order)):
            with contextlib.suppress(ValueError):
                return datetime.strptime(" ".join(words), form).replace(tzinfo=UTC).timestamp()
    return np.nan
