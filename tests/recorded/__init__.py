"""What real vLLM printed, as fixtures for the code that reads it. `record.py` makes them.

`official/` is the pinned wheel on the emulated H100, and `cpu/` is the CPU build. The text is
vLLM's own, which is under the Apache License 2.0.
"""

import gzip
import json
from functools import cache
from pathlib import Path

from optiserve.flags.help import FlagHelp

FOLDER = Path(__file__).parent
BUILDS = ("official", "cpu")


def text(build, name):
    return gzip.decompress((FOLDER / build / f"{name}.gz").read_bytes()).decode()


def data(build, name):
    return json.loads(text(build, name))


@cache
def flag_help(build):
    return FlagHelp.parse(text(build, "help.txt"))
