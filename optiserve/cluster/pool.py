"""A study's workers, from the start of Ray to the end of its last process."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import ray

from optiserve.cluster.connection import existing_ray, private_ray
from optiserve.cluster.placement import ClusterPlacement, LocalPlacement
from optiserve.cluster.ray_worker import RayWorker
from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.records.engine import EngineFactory
from optiserve.records.machine import Slot
from optiserve.records.worker import Worker

_CLOSE_SECONDS = 30.0
"""How long the engines may take to close, on top of `execution.shutdown_grace`."""


@contextlib.contextmanager
def ray_workers(
    config: StudyConfig,
    slots: Sequence[Slot],
    factory: EngineFactory[BenchmarkRun],
    notify: Callable[[str], None],
) -> Iterator[list[Worker[BenchmarkRun]]]:
    """Yield a worker for each slot on a private Ray or, with no slots, on `execution.address`.

    Enter it outside the event loop, from any thread. It leaves the environment and the signal
    handlers as they were. `notify` is told which of a cluster's GPUs are left out.
    """
    placement: LocalPlacement | ClusterPlacement
    if slots:
        # Importing Ray sets RAY_CLIENT_MODE, so it is not the user's.
        user = {name: value for name, value in os.environ.items() if name != "RAY_CLIENT_MODE"}
        connection, placement = private_ray(len(slots)), LocalPlacement(slots, factory, user)
    else:
        address = config.execution.address or "auto"
        connection = existing_ray(address, config.where("execution.address"))
        placement = ClusterPlacement(config, factory, notify)
    with connection:
        workers = [RayWorker(p, placement.replace, remote=not slots) for p in placement.place()]
        try:
            yield list(workers)
        finally:
            # Whatever is not closed in time ends with its actor.
            closing = [worker.actor.close.remote() for worker in workers]
            limit = config.execution.shutdown_grace + _CLOSE_SECONDS
            ray.wait(closing, num_returns=len(closing), timeout=limit)
