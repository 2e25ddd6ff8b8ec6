"""The choice of a node for each worker, from what the cluster reports. It needs no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from optiserve.cluster.slots import worker_size
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError


@dataclass(frozen=True)
class Node:
    """One machine of a Ray cluster."""

    id: str
    name: str
    """A readable name that no other node has."""
    aliases: frozenset[str]
    """What a worker's `node` may say: the id, name, host name, address, or a label `KEY=VALUE`."""
    gpus: int
    free_gpus: int
    accelerator: str = ""
    """Ray's name for the cards, which does not tell their memory."""

    def __str__(self) -> str:
        return f"{self.name} ({self.free_gpus} of {self.gpus} GPUs free)"


@dataclass(frozen=True)
class GpuRequest:
    """The GPUs that one worker needs, all on one node."""

    name: str
    gpus: int
    node: str | None = None

    def allows(self, node: Node) -> bool:
        return self.node is None or self.node in node.aliases


class GpusReserved(InputError):
    """The nodes are large enough, but other jobs have reserved their GPUs."""


def assign(config: StudyConfig, nodes: Sequence[Node]) -> list[tuple[GpuRequest, Node]]:
    """Return each worker's request and node, or raise `InputError` if the workers do not fit."""
    if not any(node.gpus for node in nodes):
        raise InputError(
            f"{config.where('execution.mode')}: no node of the cluster has a GPU: {_listed(nodes)}."
            "\nAdd GPU nodes before the study starts, or declare them with `ray start --num-gpus`."
        )
    if config.execution.gpu_allocation.workers:
        return _declared(config, nodes)
    largest = max(nodes, key=lambda node: node.gpus)
    size, _ = worker_size(config, largest.gpus, f"the largest node, {largest.name}")
    # Every node gets one worker before any gets a second, since neighbours disturb each other.
    hosts = [n for turn in range(largest.gpus) for n in nodes if n.free_gpus // size > turn]
    if not hosts:
        raise GpusReserved(
            f"{config.where('execution.mode')}: a trial needs {size} GPUs on one node, and no node "
            f"has that many free: {_listed(nodes)}.\nWait for the other jobs, or add a node."
        )
    kinds = [node.accelerator for node in hosts]
    commonest = max(kinds, key=kinds.count)
    hosts = [node for node in hosts if node.accelerator == commonest]
    hosts = hosts[: config.execution.max_parallel_trials]
    return [(GpuRequest(f"worker-{index}", size), node) for index, node in enumerate(hosts)]


def _declared(config: StudyConfig, nodes: Sequence[Node]) -> list[tuple[GpuRequest, Node]]:
    workers = config.execution.gpu_allocation.workers
    requests = [GpuRequest(worker.name, len(worker.devices), worker.node) for worker in workers]
    if any(node.free_gpus < node.gpus for node in nodes):
        # What could not be placed even on an empty cluster is not worth waiting for.
        _declared(config, [replace(node, free_gpus=node.gpus) for node in nodes])
    free = {node.id: node.free_gpus for node in nodes}
    chosen: dict[GpuRequest, Node] = {}
    for request in sorted(requests, key=lambda each: (each.node is None, -each.gpus)):
        where = config.where(f"execution.gpu_allocation.workers.{requests.index(request)}")
        allowed = [node for node in nodes if request.allows(node)]
        if not allowed:
            raise InputError(
                f"{where}: the cluster has no node {request.node}. It has {_listed(nodes)}.\nName "
                "one by its host name, address or id, or by a label as KEY=VALUE."
            )
        roomy = [node for node in allowed if free[node.id] >= request.gpus]
        if not roomy:
            reserved = any(node.free_gpus < node.gpus for node in allowed)
            raise (GpusReserved if reserved else InputError)(
                f"{where}: {request.name} needs {request.gpus} GPUs on one node, and none has that "
                f"many left for it: {_listed(allowed)}.\nAsk for fewer GPUs, or add a node."
            )
        # The tightest fit keeps room for the rest.
        chosen[request] = min(roomy, key=lambda node: free[node.id])
        free[chosen[request].id] -= request.gpus
    return [(request, chosen[request]) for request in requests]


def _listed(nodes: Sequence[Node]) -> str:
    return ", ".join(map(str, nodes[:8])) + (f" and {len(nodes) - 8} more" * (len(nodes) > 8))
