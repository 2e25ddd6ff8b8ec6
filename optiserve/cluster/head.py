"""The program that holds a private, one-node Ray: `head.py FOLDER WORKERS SERVICE...`.

Each SERVICE names a method of Ray's `Node` to disable.

It prints the address, waits for its standard input to close, then ends every process of its
session and removes FOLDER. The kernel closes that pipe when the driver dies, so nothing is left
even after SIGKILL. In a session of its own, Ray also misses the signals meant for the driver.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from typing import NoReturn

import psutil

_OBJECT_STORE_BYTES = 256 * 2**20
"""Only steps and their results pass through the object store, so it can be small."""
_KILL_SECONDS = 10
"""How long `end_session` goes on killing before it gives up."""


def end_session(session: int) -> None:
    """Kill the processes of a session, but for the caller. Servers have sessions of their own."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        found = False
        for pid in set(psutil.pids()) - {os.getpid()}:
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == session and psutil.Process(pid).status() != "zombie":
                    os.kill(pid, signal.SIGKILL)
                    found = True
        if not found:
            return
        time.sleep(0.01)


def _start(folder: str, workers: int, unused_services: list[str]) -> None:
    # Imported here, so that a driver that dies meanwhile is noticed at once.
    import ray
    from ray._private.node import Node

    for service in unused_services:
        if not hasattr(Node, service):
            sys.exit(f"Ray's Node has no {service} to turn off. Install Ray again.")
        setattr(Node, service, lambda *_, **__: None)
    ray.init(
        address="local",
        num_cpus=workers,
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )
    print(ray.get_runtime_context().gcs_address, flush=True)


def _follow_driver(folder: str) -> NoReturn:
    while os.read(0, 1):
        pass
    end_session(os.getsid(0))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(folder: str, workers: int, unused_services: list[str]) -> None:
    if os.getsid(0) != os.getpid():
        sys.exit("This program ends its whole session, so it must be started in a new one.")
    follower = threading.Thread(target=_follow_driver, args=(folder,), daemon=True)
    follower.start()
    _start(folder, workers, unused_services)
    follower.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
