"""The largest dataset that is read, and how much of it is kept. `docs/datasets.md` lists each.

The limit on a file's bytes is the same as a trace's.
"""

MAX_LINES = 100_000_000
"""Of a text file. A Parquet file may have as many rows."""
MAX_ROW = 8_000_000
"""The characters in one row, which come to about two million tokens."""
SAMPLE_ROWS = 50_000
SAMPLE_CHARACTERS = 32_000_000
"""A tokenizer counts a sample of this size in some seconds."""
