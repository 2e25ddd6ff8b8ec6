"""The rows of a dataset on the Hugging Face Hub, or of a folder that is laid out like one.

The `datasets` library loads it in a child process, since it reads its settings from the
environment once, on import, and takes much memory.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from optiserve.config.secrets import Redactor
from optiserve.records.errors import InputError

_MOST_ROWS = 50_000
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
_DOWNLOAD_SECONDS = 3600


def is_on_hub(dataset: str) -> bool:
    """Return whether the `datasets` library must load it: a Hub id, or a folder like one."""
    path = Path(dataset)
    return path.is_dir() or not (path.is_absolute() or path.exists())


def hub_rows(dataset: str, env: Mapping[str, str], notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place, and add to `notes` which part of the dataset they are."""
    environment = {**os.environ, **env, **_QUIET}
    with tempfile.TemporaryDirectory(prefix="optiserve-data-") as folder:
        saved = Path(folder, "rows.jsonl")
        argv = [sys.executable, "-P", "-m", __name__, dataset, str(saved)]
        paths = [environment.get("PYTHONPATH"), str(Path(__file__).parents[3])]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        try:
            child = subprocess.run(
                argv, env=environment, capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS
            )
            cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        except subprocess.TimeoutExpired:
            child, cause = None, f"it took over {_DOWNLOAD_SECONDS:,} s"
        if child is None or child.returncode:
            remedy = (
                "Name the file in it that holds the prompts."
                if Path(dataset).is_dir()
                else "Check its id and HF_TOKEN, or save its prompts to a file and name that."
            )
            said = Redactor().text(cause)
            raise InputError(f"Cannot load the dataset {dataset}: {said}\n{remedy}")
        notes.append(child.stdout.strip().rpartition("\n")[2])
        with saved.open() as file:
            yield from ((f"row {number}", row) for number, row in map(json.loads, file))


def _save(dataset: str, path: Path) -> str:
    """Write the numbered rows of the `train` split, or a sample, and return a note on them."""
    import datasets

    splits = datasets.load_dataset(dataset)
    name = "train" if "train" in splits else next(iter(splits))
    count = len(splits[name])
    chosen = sorted(random.Random(0).sample(range(count), min(count, _MOST_ROWS)))
    with path.open("w") as file:
        for index, row in zip(chosen, splits[name].select(chosen), strict=True):
            file.write(json.dumps([index + 1, row], default=str) + "\n")
    part = f", as a random {len(chosen):,} of its {count:,} rows" if len(chosen) < count else ""
    return f"The split `{name}` is read{part}."


if __name__ == "__main__":
    try:
        print(_save(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:  # The library raises many classes.
        sys.exit(" ".join(str(error).split()))
