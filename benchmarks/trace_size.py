"""Time `optiserve traffic` on a made-up trace of 5 million rows, in each format.

Run `python benchmarks/trace_size.py [ROWS]`. docs/benchmarks.md has the figures.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

MOST_SECONDS = 30
MOST_MEGABYTES = 1_000
RATE = 50
TURNS = 4


def table_of(rows: int) -> pa.Table:
    """Return requests with dates, long-tailed lengths and sessions."""
    generator = np.random.default_rng(1)
    seconds = 1_700_000_000 + np.cumsum(generator.exponential(1 / RATE, rows))
    return pa.table(
        {
            "timestamp": pa.array((seconds * 1e6).astype(np.int64), pa.timestamp("us")),
            "session_id": np.arange(rows) // TURNS + generator.integers(0, 1_000, rows),
            "prompt_tokens": generator.lognormal(7, 0.8, rows).astype(np.int64) + 1,
            "completion_tokens": generator.lognormal(5, 0.8, rows).astype(np.int64) + 1,
        }
    )


def records(table: pa.Table) -> Iterator[tuple[float, int, int, int]]:
    table = table.set_column(
        0, "timestamp", pa.array(table["timestamp"].cast(pa.int64()).to_numpy() / 1e6)
    )
    for batch in table.to_batches(100_000):
        yield from zip(*batch.to_pydict().values(), strict=True)


def write_usage(table: pa.Table, path: Path) -> None:
    """Write OpenAI's responses, whose clock has whole seconds."""
    with path.open("w") as file:
        file.writelines(
            f'{{"created": {int(moment)}, "model": "chat", "session_id": "s{session}", '
            f'"usage": {{"prompt_tokens": {prompt}, "completion_tokens": {output}}}}}\n'
            for moment, session, prompt, output in records(table)
        )


def write_blocks(table: pa.Table, path: Path) -> None:
    """Write Mooncake's layout, in which a session's prompts begin alike."""
    with path.open("w") as file:
        file.writelines(
            f'{{"timestamp": {int(moment * 1000)}, "input_length": {prompt}, '
            f'"output_length": {output}, '
            f'"hash_ids": {list(range(session * 100, session * 100 - (-prompt // 512)))}}}\n'
            for moment, session, prompt, output in records(table)
        )


WRITERS: dict[str, Callable[[pa.Table, Path], None]] = {
    "log.csv": csv.write_csv,
    "usage.jsonl": write_usage,
    "blocks.jsonl": write_blocks,
    "log.parquet": parquet.write_table,
}


def write(path: Path, rows: int) -> None:
    WRITERS[path.name](table_of(rows), path)


def measure(path: Path, rows: int) -> bool:
    """Print what describing the file takes, and return whether that is within the bounds."""
    began = time.monotonic()
    command = [sys.executable, "-m", "optiserve", "traffic", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        described = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    seconds, megabytes = time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
    print(
        f"{path.name:<13} {path.stat().st_size / 1e6:5.0f} MB, {described['requests']:,} rows: "
        f"{seconds:5.1f} s, {usage.ru_utime + usage.ru_stime:5.1f} s of CPU, {megabytes:4.0f} MB"
    )
    return described["requests"] == rows and seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES


def main(rows: int = 5_000_000) -> int:
    passed = []
    for name in WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            # A child's peak memory starts from its parent's, so another process writes the file.
            writer = multiprocessing.Process(target=write, args=(Path(folder, name), rows))
            writer.start()
            writer.join()
            passed.append(measure(Path(folder, name), rows))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
