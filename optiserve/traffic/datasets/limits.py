"""The largest dataset that is read, and how much of it is kept. `docs/datasets.md` lists each."""

from pathlib import Path

from optiserve.records.errors import InputError

MAX_BYTES = 8_000_000_000
"""Of a file, and of a compressed one once it is unpacked."""
MAX_LINES = 100_000_000
"""Of a text file. A Parquet file may have as many rows."""
MAX_ROW = 8_000_000
"""The characters in one row, which come to about two million tokens."""
SAMPLE_ROWS = 50_000
SAMPLE_CHARACTERS = 32_000_000
"""A tokenizer counts a sample of this size in some seconds."""


def over_limit(place: Path | str, limit: int, unit: str) -> InputError:
    """Return the error for a dataset, or a row of one, that holds more than `limit` of `unit`."""
    return InputError(
        f"{place}: it is over the limit of {limit:,} {unit}.\nUse a smaller part of the dataset."
    )
