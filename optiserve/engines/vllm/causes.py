"""The known errors in a server's log, each with its kind of failure and its remedy."""

import re
from dataclasses import dataclass

from optiserve.records.failure import Failure, FailureKind


@dataclass(frozen=True)
class Cause:
    """A kind of error, known by a pattern that its log line matches in any letter case."""

    kind: FailureKind
    pattern: str
    remedy: str | None = None
    lasting: bool = False
    """Whether another launch would meet it too."""

    def failure(self, line: str) -> Failure:
        return Failure(self.kind, line, self.remedy, self.lasting)


_BROKEN = FailureKind.BROKEN_MACHINE
_TOOLS = r"(gcc|g\+\+|cc|c\+\+|nvcc|ninja)"
_INSTALL_TOOLS = (
    "vLLM compiles kernels as it starts. Install a C and C++ compiler, Python's headers and, if "
    "nvcc or ninja is named, the CUDA toolkit; or serve from vLLM's container image."
)

CAUSES = (
    Cause(FailureKind.PORT_IN_USE, r"address already in use|EADDRINUSE|port is already allocated"),
    Cause(
        FailureKind.GPU_BUSY,
        r"Error in memory profiling",
        "Another process changed its use of this GPU while vLLM measured its memory. Keep other "
        "programs off the GPU; `nvidia-smi` lists them.",
    ),
    Cause(
        _BROKEN,
        r"(creating|attaching to) shared memory segment|failed to extend /dev/shm|/dev/shm/nccl"
        r"|Insufficient space in /dev/shm|No space left.*/dev/shm|insufficient shared memory",
        "The shared memory is too small. Enlarge /dev/shm: with Docker `--ipc host` or "
        "`--shm-size`, on Kubernetes an emptyDir of medium Memory.",
        lasting=True,
    ),
    Cause(
        _BROKEN,
        r"Failed to find C compiler|No working C\+\+ compiler|InvalidCxxCompiler"
        r"|Could not find nvcc|Python\.h: No such file"
        rf"|No such file or directory: '(\S*/)?{_TOOLS}'|cannot find -lcuda",
        _INSTALL_TOOLS,
        lasting=True,
    ),
    Cause(
        _BROKEN,
        r"\bError:? 802\b|system not yet initiali[sz]ed|SystemNotReady|SYSTEM_NOT_READY",
        "On a machine with NVSwitch, start nvidia-fabricmanager, in the driver's own version.",
    ),
    Cause(
        _BROKEN,
        r"\bError:? 80[34]\b|unsupported display driver|SYSTEM_DRIVER_MISMATCH"
        r"|Driver/library version mismatch|forward compatibility was attempted",
        "The CUDA libraries do not match the loaded driver. Reboot if the driver was just "
        "upgraded, and take CUDA's `compat` folder off LD_LIBRARY_PATH.",
        lasting=True,
    ),
    Cause(
        _BROKEN,
        r"no NVIDIA driver|driver .*(too old|insufficient)|libcuda\.so\S*: cannot open"
        r"|PTX was compiled with an unsupported toolchain|Failed to infer device type",
        "Install an NVIDIA driver that is new enough for this vLLM's CUDA, and check that "
        "`nvidia-smi` works where the server runs.",
        lasting=True,
    ),
    Cause(
        FailureKind.OUT_OF_MEMORY,
        r"out of memory|OutOfMemoryError|\bMemoryError|std::bad_alloc"
        r"|No available memory for the cache|To serve at least one request|Cannot auto-fit"
        r"|is less than (desired|requested)|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED"
        r"|larger than the maximum number of tokens that can be stored|Mamba cache blocks",
    ),
    Cause(
        _BROKEN,
        r"No space left on device|Disk quota exceeded|Read-only file system",
        "Free some space, or point VLLM_CACHE_ROOT, HF_HOME or TMPDIR at a disk that has it.",
    ),
    Cause(
        _BROKEN,
        r"^PermissionError: \[Errno 13\]",
        "Let this user read and write that path. For vLLM's cache, VLLM_CACHE_ROOT names another.",
        lasting=True,
    ),
    Cause(_BROKEN, r"Too many open files", "Raise the hard limit on open files (`ulimit -Hn`)."),
    Cause(
        _BROKEN,
        r"can't start new thread|pthread_create failed|Thread creation failed",
        "Raise the limit on processes (`ulimit -u`, or the container's).",
    ),
    Cause(
        _BROKEN,
        r"No CUDA GPUs are available|ECC error|GPU is lost|fallen off the bus|NVLink error"
        r"|device\(s\) is/are busy|CUDA unknown error|CUDA driver initialization failed",
        "Check the card with `nvidia-smi`, and that this user or container may use it.",
    ),
    Cause(
        _BROKEN,
        r"ncclSystemError|NCCL error: unhandled system error",
        "That is most often too small a /dev/shm (with Docker, pass `--ipc host`). "
        "NCCL_DEBUG=WARN under `env` makes NCCL name the cause.",
    ),
    Cause(_BROKEN, r"Docker daemon", "Start Docker, and let this user reach it."),
    Cause(
        _BROKEN,
        r"couldn't connect to|LocalEntryNotFound|OfflineModeIsEnabled|name resolution",
        "The server needs a file that is not cached. Check the network, and set "
        "HF_HUB_OFFLINE: 0 under `env`.",
    ),
    Cause(
        FailureKind.STARTUP_TIMEOUT,
        r"Timed out waiting for engine core processes",
        "Raise timeouts.startup, and VLLM_ENGINE_READY_TIMEOUT_S if you set that.",
    ),
    Cause(
        FailureKind.INVALID_ARGUMENT,
        r"error: (unrecognized|argument|ambiguous)|^Value error, "
        r"|must be (greater than|divisible by)|is smaller than max_model_len"
        r"|greater than the derived max_model_len|larger than the number of available GPUs",
    ),
    Cause(
        FailureKind.UNSUPPORTED,
        r"not supported|does not support|unsupported|NotImplementedError"
        r"|is not valid for this configuration|only supported|No module named",
    ),
    # A shell says this also when a library only looks for a tool, so other causes come first.
    Cause(_BROKEN, rf"\b{_TOOLS}: (command )?not found", _INSTALL_TOOLS, lasting=True),
    Cause(FailureKind.CRASHED, r""),
)
"""Of the causes that a log shows, the first wins. The last stands for any other exception."""

_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: |$)|terminate called|Segmentation fault")
# Libraries mention what is "not supported" in passing, so these count only when raised.
_ONLY_IF_RAISED = (FailureKind.UNSUPPORTED, FailureKind.CRASHED)
_MATCHERS = [(cause, re.compile(cause.pattern, re.I)) for cause in CAUSES]


def is_exception(line: str) -> bool:
    return bool(_EXCEPTION.match(line))


def cause_of(line: str) -> Cause | None:
    """Return the cause that an error line shows, if any. The line must have no log prefix."""
    cause = next(cause for cause, matcher in _MATCHERS if matcher.search(line))
    return cause if cause.kind not in _ONLY_IF_RAISED or is_exception(line) else None
