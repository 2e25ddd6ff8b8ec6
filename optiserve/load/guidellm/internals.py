"""Every part of GuideLLM that we replace, override or match by its text, and a check of them.

Python lets an override of a method that is gone, or a match of a reworded error, do nothing in
silence, and the load would then be timed or ended wrongly.
"""

import importlib.metadata
import inspect
import pkgutil

from optiserve.records.errors import InputError, OptiserveError

RELEASE = "0.8.1"
"""The release that pyproject.toml pins. `INTERNALS` lists what to look at before moving it."""
_REMEDY = (
    f"Run `pip install --force-reinstall --no-deps guidellm=={RELEASE}`, "
    "or set benchmark.engine to vllm."
)
NOTHING_SENT = "No measurement start or end times"
NOTHING_SERVED = "Invalid rates in sweep"
"""Two errors of GuideLLM's that are results to us."""
REQUESTS_EXHAUSTED = "requests_exhausted"
"""The constraint that ends a level whose data ran out."""

_BACKEND = "guidellm.backends.openai.http:OpenAIHTTPBackend"
_GROUP = "guidellm.scheduler:WorkerProcessGroup"
_ENVIRONMENT = "guidellm.scheduler:NonDistributedEnvironment"

INTERNALS: dict[str, tuple[str, ...]] = {
    # updates.py
    f"{_GROUP}.request_updates": (),
    "guidellm.scheduler.worker_group:WorkerGroupState.__init__": (
        "self.shutdown_event",
        "self.send_requests_stopped_event",
        "self.constraint_reached_event",
        "self.requests_generated_event",
    ),
    # senders.py
    f"{_BACKEND}.process_startup": ("self._async_client = httpx.AsyncClient",),
    f"{_BACKEND}.resolve": (),
    f"{_BACKEND}._aiter_lines": (),
    f"{_BACKEND}._resolve_streaming": (
        "self._aiter_lines(",
        "timings.first_token_iteration",
        "timings.last_token_iteration",
    ),
    "guidellm.scheduler:AsyncPoissonStrategy.next_request_time": (),
    "guidellm.scheduler.worker": (".next_request_time(", "request_info.error = repr("),
    # benchmark.py
    f"{_ENVIRONMENT}.sync_run_params": (),
    f"{_ENVIRONMENT}.update_run_iteration": (),
    f"{_ENVIRONMENT}.sync_run_error": (),
    "guidellm.scheduler.scheduler": (
        ".request_updates()",
        ".sync_run_params(",
        ".update_run_iteration(",
        ".sync_run_error(",
    ),
    "guidellm.benchmark.benchmarker": ("benchmark_class.compile(",),
    "guidellm.benchmark.schemas.metrics": (NOTHING_SENT,),
    "guidellm.benchmark.profiles.sweep": (NOTHING_SERVED,),
    # benchmark.py, and the variables that generator.py sets
    "guidellm.scheduler.worker_group": (
        REQUESTS_EXHAUSTED,
        "settings.mp_max_pending_buffer_percent",
        "settings.max_worker_processes",
        "settings.mp_context_type",
        "settings.mp_poll_interval",
    ),
    "guidellm.scheduler.environments": ("settings.scheduler_start_delay_non_distributed",),
    "guidellm.settings": ('env_prefix="GUIDELLM__"',),
}
"""Each name must exist, and its source must hold each of its texts."""


def require_pinned_release() -> None:
    """Raise `InputError` if another release is installed, as pip allows with only a warning."""
    if (installed := importlib.metadata.version("guidellm")) != RELEASE:
        raise InputError(
            f"GuideLLM {installed} is installed, but optiserve works only with {RELEASE}, parts "
            f"of which it replaces.\n{_REMEDY}"
        )


def check_internals() -> None:
    """Raise `OptiserveError` if a part has moved. Call it before any part is replaced."""
    for name, texts in INTERNALS.items():
        try:
            source = inspect.getsource(pkgutil.resolve_name(name))
            faults = [f"no longer holds `{text}`" for text in texts if text not in source]
        except (ImportError, AttributeError):
            faults = ["is gone"]
        if faults:
            raise OptiserveError(
                f"GuideLLM has been changed where optiserve relies on it: {name} {faults[0]}.\n"
                f"{_REMEDY}"
            )
