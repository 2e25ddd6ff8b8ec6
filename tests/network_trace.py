"""A network that has only loopback, and where a command in it tries to connect."""

import ipaddress
import os
import re
import shutil
import subprocess

import pytest

_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


def confined(command):
    """The command in a network of its own, where it can neither reach nor be reached by a host."""
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    missing = [name for name in ("unshare", "strace", "ip") if shutil.which(name) is None]
    if missing or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        assert not os.environ.get("CI"), f"CI needs {missing or 'network namespaces'}"
        pytest.skip("needs strace, ip and a network namespace")
    return [*isolate, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


def traced_addresses(command, folder, timeout):
    """Each address that the command or a descendant bound, connected or sent to, with its calls."""
    trace = folder / "trace"
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", str(trace)]
    done = subprocess.run(
        confined([*strace, *command]),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    addresses = {}
    for line in trace.read_text().splitlines():
        for match in _ADDRESS.finditer(line):
            # A name server is outside, even where a local relay stands in front of it.
            name = "dns" if "htons(53)" in line else match[1] or match[2]
            addresses.setdefault(name, []).append(line)
    return addresses


def outside(addresses):
    return {name: calls[:3] for name, calls in addresses.items() if not _is_loopback(name)}


def _is_loopback(name):
    if name == "dns":
        return False
    address = ipaddress.ip_address(name)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
