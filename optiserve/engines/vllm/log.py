"""What a server's log says: its figures at start-up, and the line behind its death."""

import re
import signal

from optiserve.records.failure import Failure, FailureKind

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:\([\w:]+ pid=\d+\) )*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)(?: [\d-]+ [\d:.]+ \[[^\]]*\] ?|: +))?"
)
_FIGURES = {
    "kv_cache_tokens": r"KV cache size: ([\d,]+) tokens",
    # The first is only an estimate where the second follows.
    "kv_cache_gib": r"Available KV cache memory: ([\d.]+) GiB|Extended KV cache .*\(([\d.]+) GiB"
    r"|set \(([\d.]+)/[\d.]+\) GiB for KV cache",
    "weights_gib": r"Model loading took ([\d.]+) ?Gi?B",
    "max_model_len": r"Maximum concurrency for ([\d,]+) tokens",
    "max_concurrency": r"Maximum concurrency for .*: ([\d.]+)x",
}
_BACKEND = re.compile(
    r"Using (?:AttentionBackendEnum\.)?([A-Z][A-Z0-9_]+) (?:attention )?backend(?:\.| out of|$)"
    r"|^\|? *attention *\|[^|]*\| *([\w.]+)"
)
_LISTENING = re.compile(r"Application startup complete|Starting vLLM .*server.* on ")

# The first kind with a matching line wins.
_CAUSES = {
    FailureKind.PORT_IN_USE: r"address already in use|EADDRINUSE|port is already allocated",
    FailureKind.OUT_OF_MEMORY: r"out of memory|OutOfMemoryError|\bMemoryError|std::bad_alloc"
    r"|No available memory for the cache|To serve at least one request|Cannot auto-fit"
    r"|is less than (desired|requested)|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|larger than the maximum number of tokens that can be stored|Mamba cache blocks",
    FailureKind.BROKEN_MACHINE: r"No space left on device|Disk quota exceeded|Too many open files"
    r"|No CUDA GPUs are available|no NVIDIA driver|driver .*(too old|insufficient)|ECC error"
    r"|Failed to infer device type|GPU is lost|device\(s\) is/are busy|Docker daemon"
    r"|couldn't connect to|LocalEntryNotFound|OfflineModeIsEnabled|name resolution",
    FailureKind.INVALID_ARGUMENT: r"error: (unrecognized|argument|ambiguous)|^Value error, "
    r"|must be (greater than|divisible by)|is smaller than max_model_len"
    r"|greater than the derived max_model_len|larger than the number of available GPUs",
    FailureKind.UNSUPPORTED: r"not supported|does not support|unsupported|NotImplementedError"
    r"|is not valid for this configuration|only supported|No module named",
}
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: |$)|terminate called|Segmentation fault")
# Lines that follow any death, or belong to one refused request.
_AFTERMATH = re.compile(
    r"initialization failed|EngineDeadError|CancelledError|BrokenPipeError|EOFError"
    r"|RuntimeError: cancelled|maximum context length|validation errors? for"
)
_LONGEST_QUOTE = 500


class ServerLog:
    """Reads lines as they come, so that a cause is kept however long the tracebacks after it."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self.attention_backend: str | None = None
        self.listening = False
        self.last_line = ""
        self._starting = True
        self._causes: dict[FailureKind, str] = {}

    def read(self, line: str) -> None:
        line = _COLOUR.sub("", line)
        prefix = _PREFIX.match(line)
        assert prefix is not None
        text = line[prefix.end() :]
        if text.strip():
            self.last_line = text.strip()[:_LONGEST_QUOTE]
        if self._starting:
            self._read_facts(text)
        if prefix["level"] in (None, "ERROR", "CRITICAL"):
            self._read_error(text)

    def mark_healthy(self) -> None:
        """The server works, so no line so far is the cause of a later death."""
        self._starting = False
        self._causes = {}

    def failure(self, status: int | None) -> Failure:
        """Why the server is dead. `status` is None if its process was still there."""
        for kind in (*_CAUSES, FailureKind.CRASHED):
            if kind in self._causes:
                return Failure(kind, self._causes[kind])
        if status is None:
            ending = "stopped answering"
        elif -status in signal.valid_signals():
            hint = ", as when the host runs out of memory" if -status == signal.SIGKILL else ""
            ending = f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
        else:
            ending = f"exited with status {status}"
        last = f"its last line: {self.last_line}" if self.last_line else "it logged nothing"
        return Failure(FailureKind.CRASHED, f"the server {ending}; {last}")

    def _read_facts(self, text: str) -> None:
        for name, pattern in _FIGURES.items():
            if found := re.search(pattern, text):
                self.figures[name] = float(found[found.lastindex or 1].replace(",", ""))
        if found := _BACKEND.search(text):
            self.attention_backend = found[1] or found[2]
        self.listening = self.listening or bool(_LISTENING.search(text))

    def _read_error(self, text: str) -> None:
        # Indented lines are a traceback's source code, but for the reasons that pydantic gives.
        if text.startswith(" ") and not text.lstrip().startswith("Value error, "):
            return
        text = text.strip().partition(" [type=")[0]
        if _AFTERMATH.search(text) or "Warning: " in text:
            return
        kinds = [kind for kind, pattern in _CAUSES.items() if re.search(pattern, text, re.I)]
        raised = _EXCEPTION.match(text)
        # Libraries mention what is "not supported" in passing.
        if kinds and (raised or kinds[0] is not FailureKind.UNSUPPORTED):
            self._causes.setdefault(kinds[0], text[:_LONGEST_QUOTE])
        elif raised:
            self._causes.setdefault(FailureKind.CRASHED, text[:_LONGEST_QUOTE])
