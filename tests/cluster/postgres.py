"""A PostgreSQL server of the test's own, on loopback, that wants a password."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from optiserve.processes.process import Process


def programs():
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert found, "this test needs PostgreSQL: `apt-get install postgresql`, or put it on PATH"
    return found[-1].parent


@contextlib.contextmanager
def postgres(password):
    """Gives its URL."""
    # PostgreSQL refuses to run as root.
    as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
    as_user = as_user if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket() as probe:
        Path(folder, "password").write_text(password)
        if as_user:
            shutil.chown(folder, "postgres")
        setup = [programs() / "initdb", "-D", "data", "-U", "tuner", "-E", "UTF8", "--no-sync"]
        setup += ["--auth=scram-sha-256", "--pwfile=password", "--no-locale"]
        subprocess.run([*as_user, *setup], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        serve = [str(programs() / "postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port)]
        ready = threading.Event()
        with Process(
            [*as_user, *serve, "-k", folder, "-F"],
            os.environ,
            lambda line: ready.set() if "ready to accept connections" in line else None,
            cwd=Path(folder),
        ) as server:
            assert ready.wait(120), "\n".join(server.tail())
            yield f"postgresql://tuner:{password}@127.0.0.1:{port}/postgres"
