"""Traces written to a file and read back."""

import json

import pytest

from optiserve.records.errors import InputError
from optiserve.traffic.source import Ask
from optiserve.traffic.traces.source import TraceSource

EPOCH = 1_715_000_000
ROWS = [(0, 1200, 30), (7, 80, 450), (9, 15000, 1100), (30, 640, 7)]
"""Four requests, each as its seconds, its prompt's length and its answer's."""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, header="timestamp,prompt_tokens,output_tokens", separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header.split(","), *rows])


def iso(seconds):
    return f"2024-05-06T10:00:{seconds:02}Z"


def source_of(folder, content, context=None):
    path = folder / "log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return TraceSource(path, context)


def refusal(folder, content, context=None):
    with pytest.raises(InputError) as caught:
        source_of(folder, content, context)
    return str(caught.value)


def one_lap(source):
    return source.sessions(Ask(0, source.profile.requests))


def turns_of(sessions):
    return [turn for session in sessions for turn in session.turns]


def assert_holds_the_rows(source, skipped=0):
    lengths = [turn[:2] for turn in turns_of(one_lap(source))]
    assert lengths == [row[1:] for row in ROWS]
    assert source.profile.seconds == pytest.approx(30, abs=1e-3)
    assert source.profile.rate == pytest.approx(0.1, rel=1e-3)
    assert sum(source.profile.skipped.values()) == skipped
