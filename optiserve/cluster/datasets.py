"""A run's local dataset files, carried to a worker that shares no disk with the driver."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.fields import map_text


def local_files(run: BenchmarkRun) -> list[str]:
    """Return the files on this machine that `run` names, under whichever key.

    A workload's files stay here, since the run carries the requests that were drawn from them.
    """
    if run.drawn is not None:
        return []
    texts: dict[str, str] = {}
    map_text(run, lambda text: texts.setdefault(text, text))
    return [text for text in texts if text.startswith("/") and os.path.isfile(text)]  # noqa: PTH113


def relocate(run: BenchmarkRun, moved: Mapping[str, str]) -> BenchmarkRun:
    """Return `run` with each path in `moved` replaced by the worker's."""
    return cast(BenchmarkRun, map_text(run, lambda text: moved.get(text, text)))


def digest_of(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Inbox:
    """The copies that a worker has received, kept in a temporary folder until it closes."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"optiserve-data-{uuid.uuid4().hex}")

    def find(self, path: str, digest: str) -> str | None:
        """Return where this node has that content: in a whole copy, or at the driver's own path."""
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
