"""The file in which the stand-in's processes note what they did."""

import json
import os
import time
from pathlib import Path


def note(event, **details):
    line = json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **details})
    # One appending write, so that lines from several processes never mix.
    with Path(os.environ["STANDIN_JOURNAL"]).open("ab", buffering=0) as file:
        file.write(line.encode() + b"\n")


def read(event=None, path=None):
    lines = Path(path or os.environ["STANDIN_JOURNAL"]).read_text().split("\n")[:-1]
    return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]
