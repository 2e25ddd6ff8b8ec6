"""Files that are whole or absent, and errors that say which file and what to do."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from optiserve.records.errors import InputError, OptiserveError

T = TypeVar("T")


class DamagedFile(InputError):
    """A file of a run cannot be read."""

    def __init__(
        self,
        path: Path,
        cause: str,
        remedy: str = "Restore it from a copy, or start a new run with --new.",
    ) -> None:
        super().__init__(f"{path} cannot be read ({cause}).\n{remedy}")
        self.path = path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` inside the block into a message."""
    try:
        yield
    except OSError as error:
        raise OptiserveError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact.\n"
            "Free some space or mend the permissions, then run the same command to go on."
        ) from error


def replace_file(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    """Write beside `path` and rename, so that a kill or a full disk leaves the old file whole.

    `durable` also waits for the disk, which a power cut calls for.
    """
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(
                    content.encode(errors="replace") if isinstance(content, str) else content
                )
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise


def write_record(path: Path, record: object) -> None:
    """Write a record as JSON, compressed if the name ends in `.gz`."""
    if path.suffix == ".gz":
        replace_file(path, gzip.compress(to_json(record), compresslevel=1, mtime=0))
    else:
        replace_file(path, to_json(record, indent=1))


def read_record(path: Path, kind: type[T], upgrade: Callable[[Any], None] | None = None) -> T:
    """Read what `write_record` wrote. `upgrade` may first change its data to today's format."""
    try:
        content = path.read_bytes()
        data = from_json(gzip.decompress(content) if path.suffix == ".gz" else content)
        if upgrade is not None:
            upgrade(data)
        record: T = _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    except OSError as error:
        raise DamagedFile(path, error.strerror or str(error)) from error
    except (ValueError, TypeError, LookupError, AttributeError, EOFError, zlib.error) as error:
        raise DamagedFile(path, "it is cut short or damaged") from error
    return record


@cache
def _adapter(kind: type[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
