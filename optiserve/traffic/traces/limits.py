"""The largest trace that is read. `docs/traces.md` lists each limit."""

from pathlib import Path

from optiserve.records.errors import InputError

MAX_BYTES = 8_000_000_000
"""Of a file or a folder, and of a compressed file once it is unpacked."""
MAX_ROWS = 20_000_000
MAX_FILES = 100_000
MAX_LINE = 16_000_000
"""The characters in one line of a CSV or JSON Lines log."""
MAX_JSON_VALUE = 256_000_000
"""The characters in one JSON object, such as a whole agent session."""
MAX_AGENT_REQUESTS = 1_000_000


def over_limit(place: Path | str, limit: int, unit: str) -> InputError:
    """Return the error for a trace, or a line of one, that holds more than `limit` of `unit`."""
    return InputError(
        f"{place}: it is over the limit of {limit:,} {unit}.\n"
        "Use a part of the trace, such as its busiest day, with only the columns that are needed."
    )
