"""Datasets written to a file and read back."""

import json

from optiserve.config.workload import Requests
from optiserve.traffic.datasets.source import DatasetSource
from optiserve.traffic.source import Ask


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(*texts, system=None):
    said = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *said] if system else said


def source_of(folder, content, name="a.jsonl", context=None, model=None, **keys):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return DatasetSource(Requests(dataset=str(path), **keys), context, model)


def one_lap(source, seed=0):
    return source.sessions(Ask(seed, source.profile.requests))


def prompts(source):
    """Each request's messages joined by `|`, in alphabetical order."""
    turns = (turn for session in one_lap(source) for turn in session.turns)
    return sorted("|".join(message.content for message in turn.messages) for turn in turns)
