"""A server's address: finding a free port, and knowing who listens on it."""

import contextlib
import errno
import socket
from collections.abc import Iterable, Sequence

import psutil

from optiserve.records.failure import FailureKind, StepFailed

_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}


def reachable_host(host: str) -> str:
    """Return where to send requests for a server that listens on `host`."""
    return _EVERY_INTERFACE.get(host, host)


def free_port(host: str, ports: Sequence[int]) -> int:
    """Return the first of `ports` that can be bound or, with none given, the system's choice."""
    for port in ports or [0]:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.socket(family) as probe:
                # As vLLM does, so that the closed connections of the last trial do not count.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
                return int(probe.getsockname()[1])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StepFailed(
                    FailureKind.BROKEN_MACHINE,
                    f"cannot listen on {host}, port {port} ({error.strerror}); check "
                    "execution.host and the port",
                ) from None
    named = ", ".join(map(str, ports[:5])) + (" and the rest" if len(ports) > 5 else "")
    raise StepFailed(
        FailureKind.PORT_IN_USE,
        f"another program has port {named} on {host}; free it, or give others in server.port "
        "or execution.ports",
    )


def accepts(host: str, port: int) -> bool:
    """Return whether anything listens at this address, without sending it any data."""
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def listens(pids: Iterable[int], port: int) -> bool:
    """Return whether one of these processes holds the listening socket."""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            sockets = psutil.Process(pid).net_connections("tcp")
            if any(s.status == psutil.CONN_LISTEN and s.laddr[1:] == (port,) for s in sockets):
                return True
    return False


def processes_ending_in(arguments: Sequence[str]) -> list[int]:
    """Return the processes whose command line ends in these words, even inside containers."""
    return [
        process.pid
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[-len(arguments) :] == list(arguments)
    ]


def connections_to(port: int) -> int:
    """Return how many connections clients on this machine hold to `port`."""
    with contextlib.suppress(psutil.Error):
        sockets = psutil.net_connections("tcp")
        return sum(s.status == psutil.CONN_ESTABLISHED and s.raddr[1:] == (port,) for s in sockets)
    return 0
