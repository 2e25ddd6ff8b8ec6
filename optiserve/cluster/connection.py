"""The driver's connection to Ray: a private Ray on this machine, or an existing cluster."""

import contextlib
import logging
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, services
from ray._private import worker as ray_worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from optiserve.cluster import head
from optiserve.cluster.internals import (
    BOOTSTRAP_FILE,
    LOOPBACK_ONLY,
    LOW_INTERFERENCE,
    UNUSED_SERVICES,
    check_internals,
)
from optiserve.config.execution import is_loopback
from optiserve.records.errors import InputError, OptiserveError

_START_SECONDS, _CONNECT_SECONDS = 180.0, 10.0
"""How long a private Ray may take to start, and a cluster's head to answer a connection."""
_HTTP2_SETTINGS = b"\x04"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _HTTP2_SETTINGS + bytes(5)
"""How any gRPC connection opens. The dashboard, whose port is an easy mistake, speaks no gRPC."""
_LONGEST_FOLDER = 36
"""A socket's path holds 107 bytes, and Ray adds up to 68 to the path of its folder."""


def isolated_environment(home: Path) -> dict[str, str]:
    """Return an environment that keeps a Ray node to this machine and to the folder `home`."""
    (home / BOOTSTRAP_FILE).write_text("{}\n")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    if "RAY_AUTH_MODE" in os.environ:
        inherited["RAY_AUTH_MODE"] = os.environ["RAY_AUTH_MODE"]
    # Packages installed with `pip --user` are found by way of the real home folder.
    inherited.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
    return {**inherited, **LOOPBACK_ONLY, "HOME": str(home)}


@contextlib.contextmanager
def private_ray(workers: int) -> Iterator[None]:
    """Start Ray for this driver alone and join it. Nothing of it outlives the driver."""
    check_internals()
    _refuse_second_connection()
    token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    folder = _short_folder()
    try:
        with (folder / "head.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", head.__file__, str(folder), str(workers), *UNUSED_SERVICES],
                env={**isolated_environment(folder), **LOW_INTERFERENCE, **token},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        with process:
            try:
                with _joined(_address_of(process, folder), token):
                    yield
            finally:
                head.end_session(process.pid)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def existing_ray(address: str, where: str) -> Iterator[None]:
    """Join the cluster at `address`. `where` is the place of that key in the study file."""
    check_internals()
    _refuse_second_connection()
    if address == "auto":
        try:
            address = str(services.get_ray_address_from_environment(address, None))
        except ConnectionError:
            raise InputError(
                f"{where}: no Ray cluster is running on this machine.\nStart one with `ray start "
                "--head`, or give the head node's HOST:PORT in execution.address."
            ) from None
    _check_reachable(address, where)
    if not services.find_node_ids():  # type: ignore[no-untyped-call]
        # Ray would wait a minute for a node to appear here.
        raise InputError(
            f"{where}: this machine is not a node of a Ray cluster.\nRun optiserve on one of the "
            "nodes, or make this machine one with `ray start --address HOST:PORT --num-gpus 0`."
        )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_joined(address, {}))
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"{where}: the Ray cluster at {address} needs a token, and this machine has none "
                "that it accepts.\nPut the one that `ray get-auth-token` prints on the head node "
                "in RAY_AUTH_TOKEN or ~/.ray/auth_token. For a cluster with no authentication, "
                "set RAY_AUTH_MODE=disabled."
            ) from None
        except (ConnectionError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error.__cause__ or error).split())[-300:]
            raise InputError(
                f"{where}: could not join the Ray cluster at {address}: {cause}\nRun optiserve on "
                "a node of the cluster, with the same Python and Ray as the other nodes."
            ) from None
        yield


def _refuse_second_connection() -> None:
    if ray.is_initialized():
        raise OptiserveError(
            "This process is already connected to Ray, and a study needs a connection of its own. "
            "Call `ray.shutdown()` first, or let the other study end."
        )


def _short_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="ray-"))
    if len(os.fsencode(folder)) > _LONGEST_FOLDER:
        folder.rmdir()
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
    return folder


def _address_of(process: subprocess.Popen[str], folder: Path) -> str:
    assert process.stdout is not None
    answered = select.select([process.stdout], [], [], _START_SECONDS)[0]
    if address := (process.stdout.readline().strip() if answered else ""):
        return address
    lines = (folder / "head.log").read_text(errors="replace").strip().splitlines()
    cause = lines[-1] if answered and lines else f"no answer in {_START_SECONDS:.0f} s"
    raise OptiserveError(f"Ray did not start on this machine: {cause}")


def _check_reachable(address: str, where: str) -> None:
    """Refuse an address where no Ray answers, which Ray itself would retry for minutes."""
    remedy = "Give the head node's HOST:PORT, as `ray start --head` prints it."
    if "://" in address:
        raise InputError(
            f"{where}: {address} is not the cluster's own address, and a study cannot run through "
            f"Ray Client or the dashboard.\n{remedy} Run optiserve on a node of the cluster."
        )
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it needs a host and a port")
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
                connection.sendall(_HTTP2_GREETING)
                if connection.recv(9, socket.MSG_WAITALL)[3:4] != _HTTP2_SETTINGS:
                    raise ValueError("another kind of server has that port")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{where}: no Ray cluster answers at {address} ({error}).\n{remedy}"
        ) from None


@contextlib.contextmanager
def _joined(address: str, variables: Mapping[str, str]) -> Iterator[None]:
    constants: dict[str, object] = {
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
        "NUM_REDIS_GET_RETRIES": 2,
    }
    if is_loopback(urlsplit(f"//{address}").hostname or ""):
        constants["ENABLE_RAY_CLUSTER"] = False
    tokens = AuthenticationTokenLoader.instance()
    try:
        with _undoing_rays_changes(constants, {**LOOPBACK_ONLY, **variables}):
            tokens.reset_cache()
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
        yield
    finally:
        ray.shutdown()
        tokens.reset_cache()


@contextlib.contextmanager
def _undoing_rays_changes(
    constants: Mapping[str, object], variables: Mapping[str, str]
) -> Iterator[None]:
    """Apply settings while Ray connects, then leave the process as its owner had it.

    Ray reads some variables only when it is first imported, which in a notebook may be long ago,
    so those are set where it keeps them.
    """
    before = {name: getattr(ray_constants, name) for name in constants}
    environment = dict(os.environ)
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    listen = ray_worker.listen_error_messages
    vars(ray_constants).update(constants)
    # This prints pages about each lost node, whatever `log_to_driver` says. We report losses.
    vars(ray_worker)["listen_error_messages"] = lambda *_: None
    os.environ.update(variables)
    try:
        yield
    finally:
        vars(ray_constants).update(before)
        ray_worker.listen_error_messages = listen
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)
        sys.excepthook = hook
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
