"""A study's data on its way to `StudyConfig`, while it still has its written form."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optiserve.config.study import Origin
from optiserve.records.errors import Problem

NOT_A_MAPPING = "must be a mapping: `key: value` lines, indented under it."


@dataclass
class Draft:
    """The data that `settings.py` and `defaults.py` complete in place, before it is validated."""

    data: dict[str, Any]
    origin: Origin
    base: Path
    """The folder that the study's own paths count from."""
    stored: bool = False
    """The study comes from a run folder, so the files that it names need not exist here."""
    notices: list[str] = field(default_factory=list)

    def notice(self, path: str, message: str) -> None:
        self.notices.append(f"{self.origin.where(path)}: {message}")

    def moved(self, old: str, new: str) -> None:
        """Let errors about `new` point at the line where `old` was written."""
        lines = self.origin.lines
        if old != new and old in lines:
            moved = [path for path in lines if path == old or path.startswith(old + ".")]
            lines.update({new + path.removeprefix(old): lines[path] for path in moved})


@contextmanager
def inside(*path: str | int) -> Iterator[None]:
    """Place any `Problem` of the block under `path`."""
    try:
        yield
    except Problem as problem:
        raise Problem(str(problem), *path, *problem.path) from None


def section(data: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the mapping at `name`, which is created if it was absent or empty."""
    if data.get(name) is None:
        data[name] = {}
    found = data[name]
    if not isinstance(found, dict):
        raise Problem(NOT_A_MAPPING, name)
    return found


def default(mapping: dict[str, Any], key: str, value: object) -> None:
    if mapping.get(key) is None:
        mapping[key] = value


# pathlib raises for an unknown `~user` or an over-long name, where os.path just says no.


def absolute(written: object, base: Path) -> Path:
    if not isinstance(written, str) or not written.strip() or "\0" in written:
        raise Problem("must be a path.")
    return Path(os.path.normpath(base / os.path.expanduser(written.strip())))  # noqa: PTH111


def existing(written: object, *bases: Path) -> Path | None:
    """Return the path under the first of `bases` where there is something."""
    paths = (absolute(written, base) for base in bases)
    return next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110
