"""Measures the time and the memory that `optiserve traffic` takes to sample a large dataset.

    python benchmarks/dataset_size.py [--gigabytes 2] [--model FOLDER] [FORMAT ...]

Each file is made up in a temporary folder, and deleted afterwards. Its prompts grow from the
first row to the last, so a sample that favoured one end would miss the true mean.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_FORMATS = ("jsonl", "json", "csv")
_MOST_MEGABYTES = 500
_WORDS = "the tide turns when a river meets cold water and café owners say so".split()  # noqa: SIM905
_SHORTEST, _LONGEST, _ANSWER = 500, 5_500, 1_000
"""The characters in the first prompt, in the last, and in each answer."""


def _rows(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    text = " ".join(generator.choices(_WORDS, k=100_000))
    for number in range(count):
        length = _SHORTEST + (_LONGEST - _SHORTEST) * number // count
        start = generator.randrange(len(text) - _LONGEST)
        # One character past U+FFFF makes Python hold the whole text in four bytes a character.
        prompt = f"{number} \N{WATER WAVE} {text[start : start + length]}"
        yield {"prompt": prompt, "response": text[start : start + _ANSWER]}


def _write(file: TextIO, kind: str, count: int) -> None:
    if kind == "csv":
        writer = csv.DictWriter(file, ["prompt", "response"])
        writer.writeheader()
        writer.writerows(_rows(count))
        return
    opening, between, closing = ('{"data": [', ", ", "]}") if kind == "json" else ("", "\n", "\n")
    for number, row in enumerate(_rows(count)):
        file.write((between if number else opening) + json.dumps(row, ensure_ascii=False))
    file.write(closing)


def _measure(path: Path, model: str | None) -> tuple[dict[str, object], float, float]:
    """Return what the command printed, its CPU seconds and its peak memory in megabytes."""
    argv = [sys.executable, "-m", "optiserve", "traffic", str(path), "--json"]
    child = subprocess.Popen(
        [*argv, *(["--model", model] if model else [])], stdout=subprocess.PIPE
    )
    assert child.stdout is not None
    printed = child.stdout.read()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"optiserve traffic failed on {path.name}.")
    return json.loads(printed), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", help=f"any of {', '.join(_FORMATS)}")
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--model", help="a model whose tokenizer counts the lengths")
    options = parser.parse_args()
    count = round(options.gigabytes * 1e9 / ((_SHORTEST + _LONGEST) / 2 + _ANSWER))
    worst = 0.0
    for kind in options.formats or _FORMATS:
        with tempfile.TemporaryDirectory(prefix="optiserve-dataset-") as folder:
            path = Path(folder, f"dataset.{kind}")
            with path.open("w", encoding="utf-8", newline="") as file:
                _write(file, kind, count)
            start = time.monotonic()
            figures, cpu, megabytes = _measure(path, options.model)
            print(
                f"{kind}: {path.stat().st_size / 1e9:.2f} GB, {figures['requests']:,} of {count:,} "
                f"rows, {time.monotonic() - start:.0f} s ({cpu:.0f} s of CPU), {megabytes:.0f} MB\n"
                f"  prompt tokens: {figures['prompt_tokens']}"
            )
        worst = max(worst, megabytes)
    if not options.model:
        true_mean = sum(len(row["prompt"].encode()) for row in _rows(count)) / count / 4
        print(f"The mean of all the prompts is {true_mean:.0f} tokens, at 4 bytes a token.")
    return int(worst > _MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
