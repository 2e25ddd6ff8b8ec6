"""Finds values inside a record, however a gateway or a log store has wrapped them."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from optiserve.traffic.traces.columns import Name, Role, find_columns

RECORDS_SAMPLED = 200
"""The names of the columns are those in so many of the first records."""
_MOST_SAMPLED = 20_000
"""While there are times but no token counts, more records are looked at, up to so many."""
_DEEPEST = 6
_MOST_NAMES = 2_000


def as_object(value: Any) -> dict[str, Any] | None:
    """Return the keys and values that this stands for, or None if it is a plain value.

    Log stores keep an object as JSON text. OpenTelemetry and CloudWatch list its pairs.
    """
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError):
            return as_object(from_json(value))
    if isinstance(value, list) and value and all(map(_is_pair, value)):
        return {str(each.get("key", each.get("field"))): _untyped(each["value"]) for each in value}
    return None


def _is_pair(item: Any) -> bool:
    return isinstance(item, dict) and "value" in item and ("key" in item or "field" in item)


def _untyped(value: Any) -> Any:
    """Return the 7 in OpenTelemetry's `{"intValue": 7}`."""
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def examples(records: Iterable[Any]) -> dict[Name, Any]:
    """Return the name of each value in the first records, with the first that is not null."""
    found: dict[Name, Any] = {}
    for number, record in enumerate(itertools.islice(records, _MOST_SAMPLED), 1):
        for name, value in _leaves(record, ()):
            if name and found.get(name) is None and len(found) < _MOST_NAMES:
                found[name] = value
        if not number % RECORDS_SAMPLED and not _lacks_counts(found):
            break
    parents = {name[:end] for name in found for end in range(1, len(name))}
    return {name: value for name, value in found.items() if name not in parents}


def _lacks_counts(names: Iterable[Name]) -> bool:
    """Tell whether these may be a log's other lines, such as those of a program's start."""
    roles = find_columns(names)
    return Role.TIME in roles and not (Role.PROMPT in roles and Role.OUTPUT in roles)


def _leaves(value: Any, name: Name) -> Iterator[tuple[Name, Any]]:
    if (inner := as_object(value)) is None:
        yield name, value
    elif len(name) < _DEEPEST:
        for key, each in inner.items():
            yield from _leaves(each, (*name, key))


def plain_values(cells: pa.Array) -> list[Any]:
    """Return Arrow's cells as Python's values, with its maps as dictionaries."""
    return list(cells.to_pylist(maps_as_pydicts="lossy"))


def cells_under(values: list[Any], name: Name) -> pa.Array:
    """Return what each of the values holds under these keys."""
    for key in name:
        values = [each.get(key) if each else None for each in map(as_object, values)]
    # Arrow would read `true` among numbers as 1.
    if bool not in set(map(type, values)):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    return pa.array(map(_spelled, values), pa.string())


def _spelled(value: Any) -> str | None:
    if isinstance(value, float):
        # With four decimals or more, the point cannot be taken for a thousands separator.
        return f"{value:.0f}" if value.is_integer() else f"{value:.12f}"
    return None if value is None else str(value).encode(errors="replace").decode()
