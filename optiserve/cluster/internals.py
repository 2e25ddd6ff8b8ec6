"""Every private part of Ray that we replace or switch, and a check of them before Ray starts.

After a rename, a replaced method or a variable would do nothing in silence, and Ray could then
reach beyond this machine. The check reads Ray's files, so it runs none of Ray's code.
"""

import mmap
from pathlib import Path

import ray

from optiserve.records.errors import OptiserveError

CHECKED_RELEASE = "2.61.0"
"""The release of Ray whose network connections were traced."""
LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Despite its name, this keeps Ray from finding its address by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
"""Only this file, in the home folder, stops the head from probing the clouds' metadata."""
LOW_INTERFERENCE = {
    # A server may fill the memory and starve Ray of CPU; neither is a reason to end its worker.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_failure_threshold": "1000",
    # A server inherits these from its worker, and would be timed at the lowest priority.
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    # Ray's bookkeeping shares the cores with the server that is being timed.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
UNUSED_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")
"""Methods of Ray's `Node`. Each starts a process that a study has no use for, and `init` has no
option for them. The last is the one that would report usage and probe the clouds."""

INTERNALS: dict[str, tuple[str, ...]] = {
    "_private/node.py": (
        *(f"def {service}(" for service in UNUSED_SERVICES),
        *(f"self.{service}(" for service in UNUSED_SERVICES),
        "ray_constants.NUM_REDIS_GET_RETRIES",
    ),
    "_private/ray_constants.py": (
        '"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"',
        '"RAY_ENABLE_UV_RUN_RUNTIME_ENV"',
        "\nENABLE_RAY_CLUSTER =",
        "\nRAY_ENABLE_UV_RUN_RUNTIME_ENV =",
        "\nRAY_DISABLE_FAILURE_SIGNAL_HANDLER =",
        "\nNUM_REDIS_GET_RETRIES =",
    ),
    "_private/services.py": (
        "ray_constants.ENABLE_RAY_CLUSTER",
        "def get_ray_address_from_environment(",
        "def find_node_ids(",
    ),
    "_private/worker.py": (
        "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "def listen_error_messages(",
        "target=listen_error_messages",
    ),
    "_common/usage/usage_constants.py": ('"RAY_USAGE_STATS_ENABLED"',),
    "_common/usage/usage_lib.py": ('"RAY_USAGE_STATS_REPORT_URL"',),
    "dashboard/modules/usage_stats/usage_stats_head.py": (f'"~/{BOOTSTRAP_FILE}"',),
    "core/src/ray/raylet/raylet": tuple(name.removeprefix("RAY_") for name in LOW_INTERFERENCE),
}
"""Files of Ray's package, each with the texts that it must hold."""


def check_internals() -> None:
    """Raise `OptiserveError` if the installed Ray lacks any text in `INTERNALS`."""
    package = Path(ray.__file__).parent
    for name, texts in INTERNALS.items():
        try:
            with (
                (package / name).open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                lost = [text.strip() for text in texts if content.find(text.encode()) < 0]
            faults = [f"no longer holds `{text}`" for text in lost]
        except (OSError, ValueError):
            faults = ["is gone"]
        if faults:
            raise OptiserveError(
                f"Ray {ray.__version__} was not started, since optiserve could not be sure to keep "
                f"it quiet and on this machine: its {name} {faults[0]}.\n"
                f"Run `pip install --force-reinstall ray=={CHECKED_RELEASE}`."
            )
