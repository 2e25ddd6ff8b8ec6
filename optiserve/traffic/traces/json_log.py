"""Logs as JSON: an object on each line, or an array of objects."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pydantic_core import from_json

from optiserve.traffic.traces.columns import REQUIRED, Columns, Name, Role, required_found
from optiserve.traffic.traces.files import MAX_ROWS, Lines, open_text, over_limit
from optiserve.traffic.traces.json_values import BETWEEN, json_values
from optiserve.traffic.traces.nested import as_object, cells_under, examples
from optiserve.traffic.traces.skipped import NOT_JSON, Skipped
from optiserve.traffic.traces.table import Batch, Table, batch_of_table

STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT\S+)[ \t]+(?=\{)")
"""CloudWatch's exports and `kubectl logs --timestamps` write the time before each object."""
_SPAN_LISTS = ("resourceSpans", "scopeSpans", "spans")
"""The keys under which OpenTelemetry's exporters and Jaeger nest their spans."""
_EVERY_KEY = "\0"
"""Stands for all the keys of an object that holds a request under each."""
_DEEPEST_WRAPPER, _KEYS_SEEN = 2, 8
"""Requests are looked for so many objects deep, as in `hits.hits`, under so many keys of each."""
_BATCH_ROWS = 10_000
_BLOCK_BYTES = 1_000_000
"""Arrow shares a chunk among its threads in blocks of this size."""


class JsonLines(Table):
    """The `Table` of a JSON Lines file, in which a broken line spoils only itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open_text(path) as text:
            self._examples = examples(map(parse_line, Lines(path, text)))
        self.names = list(self._examples)

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        with open_text(self._path) as text:
            lines = Lines(self._path, text)
            for first, chunk in lines.chunks():
                if batch := self._at_once(chunk, first, lines.number, columns):
                    yield batch
                    continue
                numbered = enumerate(chunk.split("\n"), first)
                records = (
                    (number, parse_line(line))
                    for number, line in numbered
                    if not BETWEEN.fullmatch(f"{line}\n")
                )
                yield batch_of_records(records, columns, skipped, self.place)

    def _at_once(self, chunk: str, first: int, last: int, columns: Columns) -> Batch | None:
        """Parse a chunk in which every line has the types of the first, or else return None."""
        types = {name: _arrow_type(role, self._examples[name]) for role, name in columns.items()}
        # Arrow would take a line of `null` for a row, and may crash on it.
        if not chunk.startswith("{") or chunk.count("\n{") != last - first:
            return None
        try:
            table = arrow_json.read_json(
                pa.py_buffer(chunk.encode()),
                arrow_json.ReadOptions(block_size=_BLOCK_BYTES),
                arrow_json.ParseOptions(
                    pa.schema(_fields(types)), unexpected_field_behavior="ignore"
                ),
            )
        except pa.ArrowInvalid:
            return None
        is_regular = table.num_rows == last - first + 1
        return batch_of_table(table, columns, first) if is_regular else None


class JsonDocument(Table):
    """The `Table` of a JSON array, which may stand under a key such as `data`."""

    place = "record"

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names = list(examples(self._records()))

    def batches(self, columns: Columns, skipped: Skipped) -> Iterator[Batch]:
        records = enumerate(self._records(), 1)
        for first in records:
            if first[0] > MAX_ROWS:
                raise over_limit(self._path, MAX_ROWS, "rows")
            some = itertools.chain([first], itertools.islice(records, _BATCH_ROWS - 1))
            yield batch_of_records(some, columns, skipped, self.place)

    def _records(self) -> Iterator[Any]:
        values = json_values(self._path)
        for first in values:
            keys = wrapping_keys(first)
            for value in itertools.chain([first], values):
                yield from (value,) if keys is None else _unwrapped(value, keys)


def wrapping_keys(value: Any, depth: int = _DEEPEST_WRAPPER) -> tuple[str, ...] | None:
    """Return the keys under which an object holds several requests, or None if it does not."""
    if not isinstance(value, dict):
        return None
    if _is_index(value):
        return (_EVERY_KEY,)
    indexes = [key for key in itertools.islice(value, _KEYS_SEEN) if _is_index(value[key])]
    if _is_request({key: each for key, each in value.items() if key not in indexes}):
        return None
    for number, (key, items) in enumerate(value.items()):
        if isinstance(items, list) and as_object(items) is None:
            rows = _unwrapped({key: items}, keys := (key, *_SPAN_LISTS))
            if key == _SPAN_LISTS[0] or required_found(examples(rows)) > 1:
                return keys
        elif (
            depth and number < _KEYS_SEEN and (in_it := wrapping_keys(items, depth - 1)) is not None
        ):
            return (key, *in_it)
    return None


def _is_request(value: Any) -> bool:
    return isinstance(value, dict) and required_found(examples([value])) == len(REQUIRED)


def _is_index(value: Any) -> bool:
    """Tell whether this holds a whole request under each of its keys, such as their ids."""
    first = list(itertools.islice(value.values(), _KEYS_SEEN)) if isinstance(value, dict) else []
    return len(first) > 1 and sum(map(_is_request, first)) > len(first) / 2


def _unwrapped(value: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    """Yield the items that lie under these keys, each of which is inside the one before."""
    if keys == (_EVERY_KEY,) and isinstance(value, dict):
        yield from value.values()
        return
    for index, key in enumerate(keys if isinstance(value, dict) else ()):
        inner, rest = value.get(key), keys[index + 1 :]
        if isinstance(inner, list | dict):
            for item in inner if isinstance(inner, list) else [inner]:
                yield from _unwrapped(item, rest)
            return
    yield value


def parse_line(line: str) -> Any:
    """Return the JSON value on a line, or None if it is broken. A last comma is forgiven."""
    stamp = STAMPED.match(line)
    text = line[stamp.end() if stamp else 0 :].strip(" \t\n,\0\x1a\ufeff")
    if (inside := text.removesuffix("}").rstrip()).endswith(",") and text.endswith("}"):
        text = f"{inside[:-1]}}}"
    try:
        value = from_json(text)
    except ValueError:
        return None
    return {"logged_at": stamp[1], **value} if stamp else value


def _arrow_type(role: Role, example: Any) -> pa.DataType:
    if isinstance(example, list):
        return pa.list_(pa.string() if example and isinstance(example[0], str) else pa.int64())
    if not isinstance(example, int | float):
        return pa.string()
    return pa.int64() if role in (Role.SESSION, Role.CHAT, Role.PARENT) else pa.float64()


def _fields(types: dict[Name, pa.DataType]) -> list[pa.Field]:
    fields = []
    for key in dict.fromkeys(name[0] for name in types):
        inner = {name[1:]: kind for name, kind in types.items() if name[0] == key}
        fields.append(pa.field(key, inner[()] if () in inner else pa.struct(_fields(inner))))
    return fields


def batch_of_records(
    records: Iterable[tuple[int, Any]], columns: Columns, skipped: Skipped, place: str
) -> Batch:
    """Return the batch of numbered values that were parsed one by one."""
    rows, places = [], []
    for number, record in records:
        if (row := as_object(record)) is not None:
            rows.append(row)
            places.append(number)
        else:
            skipped.add(NOT_JSON, f"{place} {number}")
    cells = {role: cells_under(rows, name) for role, name in columns.items()}
    return Batch(cells, np.array(places))
