"""The main loop of the process that keeps GuideLLM imported."""

import asyncio
import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import queue
import shutil
import signal
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection
from typing import TypeAlias

from optiserve.load.guidellm.internals import check_internals
from optiserve.load.guidellm.job import GO, READY, Job, Opening
from optiserve.records.errors import InputError, OptiserveError
from optiserve.records.failure import FailureKind, StepFailed
from optiserve.records.load import LoadResult, Tokenizer

_LONGEST_SOCKET_FOLDER = 64
"""Multiprocessing puts its sockets under the temporary folder, and their paths have 107 bytes."""
_Jobs: TypeAlias = queue.SimpleQueue[Job | Tokenizer | None]


def main(fd: int) -> None:
    """Run the jobs that come over the connection `fd`, one at a time, until it is ended."""
    if len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER:
        tempfile.tempdir = "/tmp"
    scratch = multiprocessing.util.get_temp_dir()

    def leave(*_: object) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    # Senders are forked from a process that has their few modules loaded, and not torch.
    multiprocessing.set_forkserver_preload(
        ["optiserve.load.guidellm.senders", "optiserve.load.guidellm.workload.sender"]
    )
    multiprocessing.forkserver.ensure_running()

    # Collecting while torch's million objects are made, or ever after, only wastes time.
    gc.disable()
    connection = Connection(fd)
    try:
        check_internals()
    except OptiserveError as error:
        connection.send(error)
        # It waits to be ended, since a child that is gone would be started again.
        signal.pause()
    from optiserve.load.guidellm.benchmark import run_benchmark
    from optiserve.load.guidellm.tokenizer import load_tokenizer
    from optiserve.load.guidellm.updates import deliver_every_update
    from optiserve.load.guidellm.workload.run import run_workload

    deliver_every_update()
    gc.freeze()
    gc.enable()

    jobs: _Jobs = queue.SimpleQueue()
    abandoned, go = threading.Event(), threading.Semaphore(0)
    threading.Thread(target=_listen, args=(connection, jobs, abandoned, go), daemon=True).start()

    def open_window(requests: int) -> None:
        connection.send(Opening(requests))
        go.acquire()

    connection.send(READY)
    while job := jobs.get():
        try:
            if isinstance(job, Tokenizer):
                load_tokenizer(job)
                connection.send(LoadResult([]))
                continue
            os.chdir(job.cwd)
            if job.run.workload is None:
                connection.send(asyncio.run(run_benchmark(job, connection.send, abandoned)))
            else:
                connection.send(run_workload(job, connection.send, abandoned, open_window))
        except InputError as error:
            connection.send(error)
        except Exception as error:
            traceback.print_exc()
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            connection.send(StepFailed(FailureKind.CLIENT_FAILED, f"GuideLLM failed: {cause}"))
    leave()


def _listen(
    connection: Connection, jobs: _Jobs, abandoned: threading.Event, go: threading.Semaphore
) -> None:
    try:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if isinstance(message := connection.recv(), Job | Tokenizer):
                    abandoned.clear()
                    jobs.put(message)
                elif message == GO:
                    go.release()
                else:
                    abandoned.set()
    finally:
        jobs.put(None)
