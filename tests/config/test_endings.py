"""An interrupt while the program loads, and output that cannot be written, end in one line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.runs import quick_run

MODULE = [sys.executable, "-m", "optiserve"]
SCRIPT = [str(Path(sys.executable).with_name("optiserve"))]
PLAN = ["plan", "--model", "Qwen/Qwen3-8B", "--gpu", "H100", "--json"]
PRESS_DURING_IMPORT = """
import os, signal, sys, time

def press():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(5)

def press_in_a_library_that_hides_it():
    try:
        press()
    except KeyboardInterrupt:
        pass
    raise ImportError("the library could not load")

def press_in_a_finalizer():
    type("Garbage", (), {{"__del__": lambda self: press()}})()
    time.sleep(5)

class Finder:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            sys.meta_path.remove(self)
            {how}

sys.meta_path.insert(0, Finder())
"""


def run(command, stdout=subprocess.PIPE, **variables):
    environ = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"} | variables
    return subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environ, check=False
    )


@pytest.mark.parametrize(
    ("program", "module", "how"),
    [
        (MODULE, "optiserve.records.errors", "press()"),
        (SCRIPT, "optiserve.api", "press()"),
        (MODULE, "typer", "exec('press()')"),
        (SCRIPT, "yaml", "press()"),
        (MODULE, "yaml", "press_in_a_library_that_hides_it()"),
        (MODULE, "typer", "press_in_a_finalizer()"),
    ],
)
def test_ctrl_c_during_imports(tmp_path, program, module, how):
    (tmp_path / "sitecustomize.py").write_text(PRESS_DURING_IMPORT.format(module=module, how=how))
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    done = run([*program, *PLAN], PYTHONPATH=path)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize("arguments", [["export", "RUN"], PLAN, ["--version"], ["--help"]])
def test_a_full_disk_under_the_output(tmp_path, arguments):
    if "RUN" in arguments:
        arguments = ["export", quick_run(tmp_path).layout.folder]
    with Path("/dev/full").open("w") as full:
        done = run([*MODULE, *arguments], stdout=full)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "No space left on device" in line


@pytest.mark.parametrize("buffering", [{}, {"PYTHONUNBUFFERED": "1"}])
def test_a_closed_pipe(buffering):
    reader, writer = os.pipe()
    os.close(reader)
    done = run([*MODULE, "--version"], stdout=writer, **buffering)
    os.close(writer)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "Broken pipe" in line
