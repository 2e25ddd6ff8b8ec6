"""Reading input that may be endless, or nested without end."""

import json
import math
import os
import select
import time
from pathlib import Path

from optiserve.records.errors import InputError, Problem

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_DATA_BYTES = 64_000_000
"""The largest table to replay, and the largest `config.json` of a model."""
MAX_PIPE_SECONDS = 10


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of a file or a pipe. Raises `InputError` past a limit, and `OSError`."""
    content = bytearray()
    # Opened in the usual way, a pipe that nobody writes to would block for ever.
    with open(path, "rb", 0, opener=lambda name, mode: os.open(name, mode | os.O_NONBLOCK)) as file:
        is_pipe = not path.is_file() and not file.isatty()
        deadline = time.monotonic() + (MAX_PIPE_SECONDS if is_pipe else math.inf)
        readable = select.poll()
        readable.register(file, select.POLLIN)
        while len(content) <= limit:
            if time.monotonic() > deadline:
                raise InputError(
                    f"{path}: did not end within the limit of {MAX_PIPE_SECONDS} s for a pipe. "
                    "Save it to a file first."
                )
            chunk = file.read(limit + 1 - len(content)) if readable.poll(100) else None
            if chunk == b"":
                return bytes(content)
            content += chunk or b""
    raise InputError(f"{path}: is over the limit of {limit:,} bytes. Is it the right file?")


def check_nesting(data: object) -> None:
    """Raise a `Problem` for data too deep or too large. JSON text and dotted keys count too."""
    pending: list[tuple[object, int, tuple[str, ...]]] = [(data, 0, ())]
    for _ in range(MAX_VALUES):
        value, depth, place = pending.pop()
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            try:
                value = json.loads(value)
            except RecursionError:
                depth = MAX_DEPTH + 1
            except ValueError:
                pass  # It is plain text, such as a chat template.
        if depth > MAX_DEPTH:
            raise Problem(f"nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.", *place)
        if isinstance(value, dict):
            for key, item in value.items():
                # A section and its key, or a flag's name, are enough to find the line.
                inner = (*place, str(key).partition(".")[0])[:2]
                pending.append((item, depth + 1 + str(key).count("."), inner))
        elif isinstance(value, list | tuple):
            pending += [(item, depth + 1, place) for item in value]
        if not pending:
            return
    raise Problem(f"takes the study over the limit of {MAX_VALUES:,} values. List fewer.", *place)
