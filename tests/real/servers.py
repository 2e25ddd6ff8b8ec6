"""Real vLLM started by hand, as someone who was given a command would start it."""

import contextlib
import os
import shlex
import socket
import time
from dataclasses import dataclass

import httpx

from optiserve.engines.vllm.environment import SILENT
from optiserve.processes.process import Process

QUIET = {
    **SILENT,
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
"""What keeps vLLM from contacting any other machine."""


def cpu_environment():
    """For the `vllm` on PATH, which is the CPU build where there is no GPU."""
    return {**os.environ, "VLLM_CPU_KVCACHE_SPACE": "1"}


def output_of(argv, environment):
    lines = []
    with Process(list(map(str, argv)), {**environment, **QUIET}, lines.append) as process:
        assert process.wait(600) is not None
    return "\n".join(lines)


@dataclass
class Serving:
    http: httpx.Client
    log: list

    def config(self):
        """It needs VLLM_SERVER_DEV_MODE."""
        return self.http.get("/server_info?config_format=json").json()["vllm_config"]

    def generate(self):
        model = self.http.get("/v1/models").json()["data"][0]["id"]
        request = {"model": model, "prompt": "One, two,", "max_tokens": 4, "ignore_eos": True}
        self.http.post("/v1/completions", json=request).raise_for_status()


@contextlib.contextmanager
def serving(command, environment):
    """Run a `vllm serve` command, words or a shell line, on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = command if isinstance(command, str) else shlex.join(command)
    argv, log = ["sh", "-c", f"{line} --host 127.0.0.1 --port {port}"], []
    with (
        Process(argv, {**environment, **QUIET}, log.append) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        while True:
            assert process.poll() is None, "\n".join(log)
            with contextlib.suppress(httpx.TransportError):
                if http.get("/health").is_success:
                    break
            time.sleep(0.5)
        yield Serving(http, log)
