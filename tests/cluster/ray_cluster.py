"""Several Ray nodes on this machine, on loopback, with GPUs that are only declared."""

import contextlib
import json
import os
import queue
import secrets
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from optiserve.cluster.connection import isolated_environment
from optiserve.processes.process import Process

READY = "cluster: "


@dataclass
class RayCluster:
    address: str
    raylets: dict
    token: str

    def kill_node(self, name):
        os.kill(self.raylets[name], signal.SIGKILL)


@contextlib.contextmanager
def ray_cluster(**nodes):
    """Each node is NAME=(GPUs, kind of card); the first is the head. It wants a token."""
    token, lines = secrets.token_hex(32), queue.SimpleQueue()
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        environment = {
            **isolated_environment(Path(home)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_TMPDIR": home,
            # Notice a dead node in seconds.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }
        environment.pop("OMP_NUM_THREADS", None)
        argv = [sys.executable, "-P", __file__, json.dumps(nodes)]
        with Process(argv, environment, lines.put, grace=0) as process:
            while not (line := _next(lines, process)).startswith(READY):
                pass
            yield RayCluster(**json.loads(line.removeprefix(READY)), token=token)


def _next(lines, process):
    assert process.poll() is None, "\n".join(process.tail())
    with contextlib.suppress(queue.Empty):
        return lines.get(timeout=1)
    return ""


def main(nodes):
    from ray.cluster_utils import Cluster

    cluster, raylets = Cluster(), {}
    for name, (gpus, card) in nodes.items():
        os.environ["STANDIN_NODE"] = name
        node = cluster.add_node(
            node_name=name,
            num_cpus=0,
            num_gpus=gpus,
            labels={"ray.io/accelerator-type": card},
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )
        raylets[name] = node.all_processes["raylet"][0].process.pid
    print(READY + json.dumps({"address": cluster.address, "raylets": raylets}), flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
