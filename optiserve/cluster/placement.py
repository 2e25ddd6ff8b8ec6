"""Starting actors where they belong, and replacing those that are lost."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from optiserve.cluster.actor import Allocation, EngineActor
from optiserve.cluster.nodes import GpuRequest, GpusReserved, Node, assign
from optiserve.cluster.ray_worker import PlacedActor, kill_actor
from optiserve.cluster.slots import card_name, cores_for_gpus, http_ports, internal_port
from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.records.engine import EngineFactory
from optiserve.records.errors import InputError, OptiserveError
from optiserve.records.machine import Slot

_START_SECONDS = 120.0
"""How long an actor may take to start. Ray leaves a request that it cannot meet pending."""
_RELEASE_SECONDS, _RETRY_SECONDS = 8.0, 0.25
"""How long and how often to look for the GPUs that Ray frees just after their holder dies."""


class LocalPlacement:
    """Places actors on the private Ray. The slots assign the GPUs, so Ray reserves none."""

    def __init__(
        self,
        slots: Sequence[Slot],
        factory: EngineFactory[BenchmarkRun],
        environment: Mapping[str, str],
    ) -> None:
        self._slots, self._factory, self._environment = slots, factory, environment

    def place(self) -> list[PlacedActor]:
        return self._start(self._slots)

    def replace(self, slot: Slot) -> PlacedActor | None:
        try:
            return self._start([slot])[0]
        except OptiserveError:
            return None

    def _start(self, slots: Sequence[Slot]) -> list[PlacedActor]:
        placed = [PlacedActor(_new_actor(), slot) for slot in slots]
        calls = [p.actor.host.remote(self._factory, p.slot, self._environment) for p in placed]
        for slot, call in zip(slots, calls, strict=True):
            _result_of(call, slot.name)
        return placed


class ClusterPlacement:
    """Places actors on an existing cluster, where Ray chooses and reserves their GPUs."""

    def __init__(
        self,
        config: StudyConfig,
        factory: EngineFactory[BenchmarkRun],
        notify: Callable[[str], None],
    ) -> None:
        self._config, self._factory, self._notify = config, factory, notify
        self._requests: list[GpuRequest] = []
        self._card = ""
        self._replacing = threading.Lock()

    def place(self) -> list[PlacedActor]:
        """Start the workers on cards of one kind, or raise `InputError` if they do not fit."""
        requests, nodes = zip(*self._assign(), strict=True)
        actors = [_new_actor(n, r.gpus) for r, n in zip(requests, nodes, strict=True)]
        calls = [actor.allocation.remote() for actor in actors]
        names = [f"{r.name} on {n.name}" for r, n in zip(requests, nodes, strict=True)]
        allocations = list(map(_result_of, calls, names))
        cards = list(map(_card, allocations, nodes))
        self._card = max(cards, key=cards.count)
        kept = [index for index, card in enumerate(cards) if card == self._card]
        if len(kept) < len(cards) or " and " in self._card:
            found = {f"{card} on {node.name}" for card, node in zip(cards, nodes, strict=True)}
            problem = (
                f"results on unlike cards cannot be ranked together: {', '.join(sorted(found))}"
            )
            if self._config.execution.gpu_allocation.workers or " and " in self._card:
                raise InputError(
                    f"{self._config.where('execution.gpu_allocation')}: {problem}.\nGive each "
                    "worker a `node` that has one kind of card, the same for all."
                )
            self._notify(f"Only the {self._card} cards are used, because {problem}.")
        elif unlike := self._unlike(nodes[0]):
            self._notify(f"Left out, because their cards are of another kind: {unlike}.")
        for index in set(range(len(actors))) - set(kept):
            kill_actor(actors[index])
        self._requests = [requests[index] for index in kept]
        return [self._host(actors[i], requests[i], nodes[i], allocations[i]) for i in kept]

    def replace(self, slot: Slot) -> PlacedActor | None:
        """Start a lost worker again on any node that it allows and that has like cards free."""
        request = next(each for each in self._requests if each.name == slot.name)
        with self._replacing:
            deadline, tried = time.monotonic() + _RELEASE_SECONDS, set()
            while ray.is_initialized():
                nodes = [n for n in cluster_nodes() if request.allows(n) and n.id not in tried]
                for node in sorted(nodes, key=lambda node: -node.free_gpus):
                    if node.free_gpus >= request.gpus:
                        tried.add(node.id)
                        if placed := self._try(request, node):
                            return placed
                if time.monotonic() > deadline:
                    break
                time.sleep(_RETRY_SECONDS)
        return None

    def _assign(self) -> list[tuple[GpuRequest, Node]]:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            try:
                return assign(self._config, cluster_nodes())
            except GpusReserved:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)

    def _unlike(self, used: Node) -> str:
        if self._config.execution.gpu_allocation.workers:
            return ""
        others = [n for n in cluster_nodes() if n.gpus and n.accelerator != used.accelerator]
        return ", ".join(f"{node.name} ({node.accelerator or 'unnamed'})" for node in others)

    def _try(self, request: GpuRequest, node: Node) -> PlacedActor | None:
        actor = _new_actor(node, request.gpus)
        try:
            allocation = _result_of(actor.allocation.remote(), request.name)
            if _card(allocation, node) == self._card:
                return self._host(actor, request, node, allocation)
        except OptiserveError:
            pass
        kill_actor(actor)
        return None

    def _host(
        self, actor: Any, request: GpuRequest, node: Node, allocation: Allocation
    ) -> PlacedActor:
        index = self._requests.index(request)
        # Cores go with GPUs, so that workers of any study on the node get different ones.
        cores = cores_for_gpus(allocation.cores, allocation.positions, node.gpus)
        slot = Slot(
            name=request.name,
            devices=allocation.devices,
            ports=http_ports(self._config, index, len(self._requests)),
            internal_port=internal_port(self._config, index),
            cores=() if len(allocation.devices) == node.gpus else cores,
            node=node.name,
        )
        _result_of(actor.host.remote(self._factory, slot, None), f"{slot.name} on {node.name}")
        return PlacedActor(actor, slot)


def cluster_nodes() -> list[Node]:
    """Return the live nodes, sorted by name."""
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    free = available_resources_per_node()  # type: ignore[no-untyped-call]
    names = [
        # Unless it was given one, a node's name is its address.
        node["NodeName"]
        if node["NodeName"] != node["NodeManagerAddress"]
        else node["NodeManagerHostname"]
        for node in alive
    ]
    counts, nodes = Counter(names), []
    for node, name in zip(alive, names, strict=True):
        identity, labels = node["NodeID"], node.get("Labels") or {}
        unique = name if counts[name] == 1 else f"{name}-{identity[:6]}"
        known_as = {identity, unique, name, node["NodeManagerHostname"], node["NodeManagerAddress"]}
        nodes.append(
            Node(
                id=identity,
                name=unique,
                aliases=frozenset(known_as | {f"{key}={value}" for key, value in labels.items()}),
                gpus=int(node["Resources"].get("GPU", 0)),
                free_gpus=int(free.get(identity, {}).get("GPU", 0)),
                accelerator=labels.get("ray.io/accelerator-type", ""),
            )
        )
    return sorted(nodes, key=lambda node: node.name)


def _card(allocation: Allocation, node: Node) -> str:
    return " and ".join(sorted({card_name(gpu) for gpu in allocation.gpus})) or node.accelerator


def _new_actor(node: Node | None = None, gpus: int = 0) -> Any:
    _require_connection()
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus}
    if node is not None:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
            node.id, soft=False, _fail_on_unavailable=True
        )
    return ray.remote(EngineActor).options(**options).remote()


def _result_of(call: Any, worker: str) -> Any:
    """Return the result of a call to a new actor, or raise `OptiserveError` with the cause."""
    _require_connection()
    try:
        return ray.get(call, timeout=_START_SECONDS)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), OptiserveError):
            raise cause from None
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise OptiserveError(
            f"{worker} did not start: {lines[-1]}\nEvery node needs the same optiserve as the "
            "driver, in the Python that runs Ray."
        ) from None


def _require_connection() -> None:
    """Refuse a replacement that outlasts the pool: its next call would start a default Ray."""
    if not ray.is_initialized():
        raise OptiserveError("The study's workers are closed.")
