"""The worker's side of GuideLLM: it starts, feeds, times and ends the child."""

import contextlib
import multiprocessing
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from optiserve.config.benchmark import BenchmarkRun
from optiserve.load.client import WARMING, Bottleneck
from optiserve.load.generator import BaseGenerator, timed_out
from optiserve.load.guidellm.internals import require_pinned_release
from optiserve.load.guidellm.job import ABANDON, GO, READY, Job, Opening
from optiserve.load.timeouts import IMPORT_SECONDS
from optiserve.load.tokenizer import is_standard
from optiserve.processes.process import Process
from optiserve.records.errors import InputError, OptiserveError
from optiserve.records.events import Emit, LogText, Progress
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.load import LoadResult, Target, Tokenizer

_PROCESSES_VARIABLE = "GUIDELLM__MAX_WORKER_PROCESSES"
_MOST_PROCESSES = 10
"""The most sender processes that are started unasked, which is GuideLLM's own default."""
_WIND_DOWN_SECONDS = 20.0
"""How long an abandoned run has to hand in its records before the child is ended."""
_REMEDY = f"Give the worker more cores, or raise {_PROCESSES_VARIABLE} under `env`."
_GONE = "gone"
_READY_MADE = re.compile(r"huggingface|hf|\w+_file|in_memory_\w+")
"""The kinds of data that hold their prompts as text."""
# Not `-m`, since multiprocessing would import the main module again in every sender.
_PROGRAM = "import sys; from optiserve.load.guidellm.child import main; main(int(sys.argv[1]))"


class GuideLlm(BaseGenerator):
    """Runs every load in one child, since importing GuideLLM takes longer than many a repeat."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        require_pinned_release()
        self._environment = _child_environment(self._python_environment(), self._cores)
        self._child: _Child | None = None
        self._lock = threading.Lock()
        self._emit: Emit | None = None

    def warm(self) -> None:
        self._live_child()

    def close(self) -> None:
        self.abandon()
        self._discard_child()

    def _try_tokenizer(self, tokenizer: Tokenizer) -> None:
        if any(map(_makes_text, self._config.benchmark.runs)) and not is_standard(tokenizer):
            self._ask(tokenizer, IMPORT_SECONDS, lambda event: None)

    def _send(
        self, target: Target, run: BenchmarkRun, seed: int, timeout: float, emit: Emit
    ) -> LoadResult:
        return self._ask(Job(target, run, seed, self._config.slo, Path.cwd()), timeout, emit)

    def _ask(self, task: Job | Tokenizer, timeout: float, emit: Emit) -> LoadResult:
        self._emit = emit
        try:
            child = self._live_child()
            if self._await_import(child):
                child.send(task)
                return self._await_result(child, timeout, emit)
            return LoadResult([], abandoned=True)
        except InputError:
            raise
        except BaseException:
            self._discard_child()
            raise
        finally:
            self._emit = None

    def _live_child(self) -> "_Child":
        with self._lock:
            if self._child is not None and self._child.process.poll() is not None:
                self._child.process.stop()
                self._child = None
            if self._child is None:
                self._child = _Child(self._environment, self._cores, self._log)
            return self._child

    def _discard_child(self) -> None:
        with self._lock:
            child, self._child = self._child, None
            if child is not None:
                child.process.stop()

    def _await_import(self, child: "_Child") -> bool:
        """Wait outside the run's time limit, and return False if the run was abandoned first."""
        deadline = time.monotonic() + IMPORT_SECONDS
        while not child.ready and not self._abandoned.is_set():
            message = child.receive()
            child.ready = message == READY
            if isinstance(message, OptiserveError):
                raise message
            if message == _GONE and not self._abandoned.is_set():
                raise self._crash(child)
            if time.monotonic() > deadline:
                raise StepFailed(
                    FailureKind.CLIENT_HUNG, f"GuideLLM did not start in {IMPORT_SECONDS:g} s"
                )
        return not self._abandoned.is_set()

    def _await_result(self, child: "_Child", timeout: float, emit: Emit) -> LoadResult:
        bottleneck = Bottleneck(child.process.pids, _REMEDY)
        deadline = time.monotonic() + timeout
        winding_down = False
        while time.monotonic() < deadline and (message := child.receive()) != _GONE:
            if isinstance(message, LoadResult):
                found = [] if message.abandoned else bottleneck.warnings(message.levels)
                return replace(message, warnings=[*message.warnings, *found])
            if isinstance(message, InputError):
                raise InputError(self._redactor.text(str(message)))
            if isinstance(message, StepFailed):
                raise StepFailed(message.failure.kind, self._redactor.text(message.failure.message))
            if isinstance(message, Opening):
                emit(Progress("measuring", 0, message.requests))
                child.send(GO)
            if isinstance(message, Progress):
                if message.phase != WARMING:
                    bottleneck.sample()
                emit(message)
            if self._abandoned.is_set() and not winding_down:
                winding_down = True
                child.send(ABANDON)
                deadline = time.monotonic() + _WIND_DOWN_SECONDS
        if self._abandoned.is_set():
            self._discard_child()
            return LoadResult([], abandoned=True)
        if time.monotonic() < deadline:
            raise self._crash(child)
        raise timed_out("GuideLLM", timeout)

    def _crash(self, child: "_Child") -> StepFailed:
        status = child.process.wait(1)
        child.process.stop()
        last = self._redactor.text("".join(child.process.tail()[-1:])) or "no output"
        return StepFailed(FailureKind.CLIENT_FAILED, f"GuideLLM exited with {status}: {last}")

    def _log(self, line: str) -> None:
        if (emit := self._emit) is not None:
            emit(LogText("benchmark", self._redactor.text(line) + "\n"))


class _Child:
    """The child process, and the connection to it."""

    def __init__(
        self, environment: Mapping[str, str], cores: tuple[int, ...], log: Callable[[str], None]
    ) -> None:
        self.ready = False
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = Process(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                environment,
                log,
                grace=1.0,
                cores=cores,
                # GuideLLM reads the `.env` of the folder in which it is imported.
                cwd=Path(__file__).parent,
                pass_fds=[theirs.fileno()],
            )
        # A thread reads, so that a child that freezes in mid-message cannot hold up the worker.
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: object) -> None:
        """Send a message. If the child is gone, `receive` says so."""
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> object:
        """Return the next message, or None after a moment without one."""
        try:
            return self._messages.get(timeout=0.1)
        except queue.Empty:
            return None

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._messages.put(self._connection.recv())
        self._messages.put(_GONE)


def _makes_text(run: BenchmarkRun) -> bool:
    """Return whether GuideLLM makes up the run's prompts, its only use for a tokenizer."""
    if run.workload is not None:
        return any(part.dataset is None for part in run.workload.parts)
    return not all(_READY_MADE.fullmatch(str(data["kind"])) for data in run.data)


def _child_environment(environment: Mapping[str, str], cores: tuple[int, ...]) -> dict[str, str]:
    """Replace GuideLLM's own variables but one, so that the study file alone shapes the load."""
    usable = cores or (os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())
    # The senders get half of the cores, since the server's front end needs the rest.
    processes = min(_MOST_PROCESSES, max(1, (len(usable) or os.cpu_count() or 1) // 2))
    chosen = environment.get(_PROCESSES_VARIABLE, str(processes))
    if not chosen.isdecimal() or int(chosen) < 1:
        raise InputError(f"{_PROCESSES_VARIABLE} is {chosen!r}.\nSet it to a positive integer.")
    kept = {k: v for k, v in environment.items() if not k.upper().startswith("GUIDELLM__")}
    return {
        **kept,
        _PROCESSES_VARIABLE: chosen,
        "GUIDELLM__MP_CONTEXT_TYPE": "forkserver",
        # Each level waits out the first once, and the second about six times.
        "GUIDELLM__SCHEDULER_START_DELAY_NON_DISTRIBUTED": "0.1",
        "GUIDELLM__MP_POLL_INTERVAL": "0.04",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }
