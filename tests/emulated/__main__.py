"""Run a command on the emulated machine: `python -m tests.emulated [options] COMMAND...`."""

import argparse
import os

from tests.emulated.machine import INSTALLATION, environment

parser = argparse.ArgumentParser(prog="python -m tests.emulated", description=__doc__)
parser.add_argument("--card", default="h100", help="a module of cards/, or a dotted name")
parser.add_argument("--count", type=int, default=1, help="how many cards the machine has")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
try:
    variables = environment(INSTALLATION / "machine", options.card, options.count)
    os.execvpe(options.program, [options.program, *options.arguments], variables)
except (RuntimeError, ImportError, OSError) as error:
    parser.error(str(error))
