"""The tests' handle on a stand-in. The package's docstring describes the program."""

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil

from optiserve.processes.process import Process
from tests.standin import journal
from tests.standin.model import write_model

PROGRAM = """#!{python} -ES
import os, sys
os.environ["STANDIN_JOURNAL"] = {journal!r}
sys.path.insert(0, {root!r})
from tests.standin.main import main
main()
"""


class StandIn:
    """An executable `vllm` with a journal and a model of its own, all under `folder`."""

    def __init__(self, folder):
        folder = Path(folder) / "standin"
        self.model = write_model(folder / "model")
        self.journal = folder / "journal.jsonl"
        self.journal.touch()
        self.program = folder / "vllm"
        root = str(Path(__file__).parents[2])
        self.program.write_text(
            PROGRAM.format(python=sys.executable, journal=str(self.journal), root=root)
        )
        self.program.chmod(0o755)
        self.command = [str(self.program)]

    def events(self, event=None):
        return journal.read(event, self.journal)

    def launches(self):
        """Each `launch` event, with `last`: when that server last noted anything."""
        events = self.events()
        last = {entry["pid"]: entry["time"] for entry in events}
        return [{**e, "last": last[e["pid"]]} for e in events if e["event"] == "launch"]

    def requests(self):
        """The load that servers got: streamed requests of more than one token."""
        return [entry for entry in self.events("request") if entry["load"]]

    def wait_for(self, event, count=1, timeout=120):
        """The `count`th event of that kind, once there is one."""
        deadline = time.monotonic() + timeout
        while len(found := self.events(event)) < count:
            assert time.monotonic() < deadline, f"no {event} number {count} in {timeout} s"
            time.sleep(0.02)
        return found[count - 1]

    def survivors(self, within=0):
        """The pids of its servers, engines and clients that still live after `within` seconds."""
        deadline = time.monotonic() + within
        while True:
            left = sorted(filter(self._lives, {entry["pid"] for entry in self.events()}))
            if not left or time.monotonic() >= deadline:
                return left
            time.sleep(0.05)

    @contextlib.contextmanager
    def serve(self, *flags, **environment):
        """Run a server on a free loopback port, and give its base URL."""
        argv = [*self.command, "serve", str(self.model), "--port", "0", *flags]
        count = len(self.events("ready")) + 1
        with Process(argv, {**os.environ, **environment}, grace=0):
            yield f"http://127.0.0.1:{self.wait_for('ready', count)['port']}"

    def _lives(self, pid):
        try:
            return str(self.program) in psutil.Process(pid).cmdline()
        except psutil.Error:
            return False
