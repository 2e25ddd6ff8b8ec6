"""A program, and every process that it leaves behind however they were orphaned."""

import contextlib
import ctypes
import subprocess
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Family:
    """While it is open, orphans are handed to this process, so none can hide among strangers."""

    def __enter__(self):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._strangers = set(psutil.Process().children(recursive=True))
        return self

    def __exit__(self, *error):
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                process.kill()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def start(self, command, log, **options):
        with log.open("a") as file:
            return subprocess.Popen(
                command, stdout=file, stderr=file, start_new_session=True, **options
            )

    def members(self):
        living = []
        for process in set(psutil.Process().children(recursive=True)) - self._strangers:
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def survivors(self, within):
        """The command lines of those still alive after `within` seconds."""
        deadline = time.monotonic() + within
        while self.members() and time.monotonic() < deadline:
            time.sleep(0.1)
        lines = []
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                lines.append(" ".join(process.cmdline())[:200])
        return lines
