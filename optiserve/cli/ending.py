"""How the program ends: an error, an interrupt or a failed write is a message and a status."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TextIO

from optiserve.records.errors import OptiserveError

_OUTPUT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE, errno.EIO)
_RETRY_SECONDS = 0.05
"""The wait before an interrupt that Python had to drop is raised again."""

_pressed = threading.Event()


class Interrupted(OptiserveError):
    """The user pressed Ctrl-C."""

    exit_status = 130


class _Interrupt(KeyboardInterrupt):
    """Raised on Ctrl-C. Under `python -m`, a plain one inside `exec` overrides the exit status."""


def exit_status_of(program: Callable[[], None]) -> int | str | None:
    """Run the program, tell the user why if it fails, and return the exit status."""
    _prepare_process()
    status: int | str | None = 0
    try:
        with failures_as_errors():
            try:
                program()
            except SystemExit as end:
                status = end.code
            if sys.stdout and status != Interrupted.exit_status:
                sys.stdout.flush()
    except OptiserveError as error:
        status = error.exit_status
        with suppress(OSError):
            print(error, file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        _flush_or_discard(stream)
    return status


@contextmanager
def failures_as_errors() -> Iterator[None]:
    """Turn an interrupt, and a failure to write the output, into an `OptiserveError`."""
    try:
        yield
    except OptiserveError:
        raise
    except (KeyboardInterrupt, Exception) as error:
        if _is_interrupt(error):
            raise Interrupted("Interrupted.") from None
        # An error about a file names it, and one about a standard stream does not.
        if isinstance(error, OSError) and error.errno in _OUTPUT_ERRORS and not error.filename:
            message = f"Cannot write the output: {error.strerror}. Send it somewhere else."
            raise OptiserveError(message) from None
        raise


def _is_interrupt(error: BaseException) -> bool:
    """Return whether Ctrl-C caused an error, which a library may raise in place of an interrupt."""
    if hasattr(error, "exit_code"):
        return False  # A command has chosen its own ending.
    causes = (error, error.__cause__, error.__context__)
    return _pressed.is_set() or any(isinstance(cause, KeyboardInterrupt) for cause in causes)


def _prepare_process() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal's encoding lacks is no reason to end a study.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _repeat_dropped_interrupt


def _interrupt(number: int, frame: FrameType | None) -> None:
    _pressed.set()
    raise _Interrupt


def _repeat_dropped_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Send Ctrl-C again if it hit a finalizer, where Python drops it. Importing runs many."""
    if not issubclass(dropped.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(dropped)
        return
    with suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
        timer = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
        timer.daemon = True
        timer.start()


def _flush_or_discard(stream: TextIO) -> None:
    """Flush a stream, or discard it so that Python's own last flush does not exit with 120."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
