"""The objects in a JSON file, one at a time, however they are laid out over its lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optiserve.records.errors import InputError
from optiserve.traffic.traces.files import CHUNK, MAX_BYTES, open_text, over_limit

MAX_JSON_VALUE = 256_000_000
"""The characters in one JSON object, such as a whole agent session."""
BETWEEN = re.compile(r"(?:[\s,\[\]\x00\x1a\ufeff]+|(?://|#|```)[^\n]*\n|```\Z)*+")
"""What may stand around the objects: an array's punctuation, comments and a Markdown fence."""
_LONGEST_WORD = 16
"""An error so near the end of what has been read may only mean that a value was cut there."""


def json_values(path: Path) -> Iterator[Any]:
    """Yield the items of a JSON array, or values that follow each other, in little memory."""
    decoder = json.JSONDecoder(strict=False)
    with open_text(path) as file:
        text, start, lines, characters, is_whole = "", 0, 0, 0, False
        while True:
            start = between.end() if (between := BETWEEN.match(text, start)) else start
            if is_whole and start == len(text):
                return
            try:
                value, start = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LONGEST_WORD > len(text) or "Unterminated" in error.msg
                if is_whole or not is_cut:
                    raise _broken(f"{path}:{lines + error.lineno}", error.msg) from None
            except (RecursionError, ValueError):
                line = lines + text.count("\n", 0, start) + 1
                raise _broken(f"{path}:{line}", "too deep a nesting or too long a number") from None
            else:
                yield value
                continue
            lines += text.count("\n", 0, start)
            held = len(text) - start
            if held > MAX_JSON_VALUE:
                raise over_limit(f"{path}:{lines + 1}", MAX_JSON_VALUE, "characters in an object")
            more = file.read(min(max(CHUNK, 3 * held), MAX_JSON_VALUE + 1 - held))
            text, start, is_whole = text[start:] + more, 0, not more
            if (characters := characters + len(more)) > MAX_BYTES:
                raise over_limit(path, MAX_BYTES, "bytes")


def _broken(place: str, cause: str) -> InputError:
    return InputError(
        f"{place}: this is not valid JSON ({cause.removesuffix(' at')}).\n"
        "Mend it, or export the file again."
    )
