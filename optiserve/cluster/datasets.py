"""A run's local dataset files, carried to a worker that shares no disk with the driver."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from optiserve.config.benchmark import BenchmarkRun


def local_files(run: BenchmarkRun) -> list[str]:
    """The files on this machine that `run` names, under whichever key."""
    texts = dict.fromkeys(_texts(run.model_dump(mode="json")))
    return [text for text in texts if text.startswith("/") and os.path.isfile(text)]  # noqa: PTH113


def relocate(run: BenchmarkRun, moved: Mapping[str, str]) -> BenchmarkRun:
    """`run` with each path in `moved` replaced by the worker's."""
    return cast(BenchmarkRun, _replace(run, moved))


def digest_of(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Inbox:
    """The worker's side: copies live in a temporary folder until it closes."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"optiserve-data-{uuid.uuid4().hex}")

    def find(self, path: str, digest: str) -> str | None:
        """Where this node has that content: in a whole copy, or at the driver's own path."""
        for place in (str(self._copy(path, digest)), path):
            with contextlib.suppress(OSError):
                if digest_of(place) == digest:
                    return place
        return None

    def receive(self, path: str, digest: str, offset: int, chunk: bytes) -> None:
        """Add the next chunk to the copy of `path`. One at offset 0 begins it anew."""
        copy = self._copy(path, digest)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        copy.parent.mkdir(exist_ok=True)
        with copy.open("ab" if offset else "wb") as file:
            file.write(chunk)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _copy(self, path: str, digest: str) -> Path:
        # It keeps its name, because loaders go by the suffix.
        return self._folder / digest / Path(path).name


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _replace(value: Any, moved: Mapping[str, str]) -> object:
    if isinstance(value, str | Path) and str(value) in moved:
        return type(value)(moved[str(value)])
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _replace(item, moved) for name, item in value})
    if isinstance(value, dict):
        return {key: _replace(item, moved) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_replace(item, moved) for item in value)
    return value
