"""Starting actors where they belong, and replacing those that are lost."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from optiserve.cluster.actor import EngineActor, Site
from optiserve.cluster.nodes import Node, NoRoom, Request, assign
from optiserve.cluster.ray_worker import Placed, dismiss
from optiserve.cluster.slots import card_name, http_ports, internal_port, share_of
from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.records.engine import EngineFactory
from optiserve.records.errors import InputError, OptiserveError
from optiserve.records.machine import Slot

_START_SECONDS = 120.0
_RELEASE_SECONDS = 8.0
"""Ray takes a moment to free the GPUs of an actor, or of a driver, that has just died."""


class LocalPlacement:
    """On the private Ray. The slots already say who has which GPU, so Ray reserves none."""

    def __init__(
        self,
        slots: Sequence[Slot],
        factory: EngineFactory[BenchmarkRun],
        environment: Mapping[str, str],
    ) -> None:
        self._slots, self._factory, self._environment = slots, factory, environment

    def place(self) -> list[Placed]:
        return self._start(self._slots)

    def replace(self, slot: Slot) -> Placed | None:
        try:
            return self._start([slot])[0]
        except OptiserveError:
            return None

    def _start(self, slots: Sequence[Slot]) -> list[Placed]:
        placed = [Placed(_new_actor(), slot) for slot in slots]
        calls = [p.actor.host.remote(self._factory, p.slot, self._environment) for p in placed]
        for slot, call in zip(slots, calls, strict=True):
            _answer(call, slot.name)
        return placed


class ClusterPlacement:
    """On an existing cluster, where Ray chooses and reserves each worker's GPUs."""

    def __init__(
        self,
        config: StudyConfig,
        factory: EngineFactory[BenchmarkRun],
        notify: Callable[[str], None],
    ) -> None:
        self._config, self._factory, self._notify = config, factory, notify
        self._requests: list[Request] = []
        self._card = ""
        self._replacing = threading.Lock()

    def place(self) -> list[Placed]:
        """Raises `InputError` if the cluster cannot hold the study."""
        seats = self._assign()
        actors = [_new_actor(node, request.gpus) for request, node in seats]
        calls = [actor.site.remote() for actor in actors]
        sites = [
            _answer(c, f"{r.name} on {n.name}") for c, (r, n) in zip(calls, seats, strict=True)
        ]
        cards = [_card(site, node) for site, (_, node) in zip(sites, seats, strict=True)]
        self._card = max(cards, key=cards.count)
        kept = [index for index, card in enumerate(cards) if card == self._card]
        if len(kept) < len(seats) or " and " in self._card:
            found = {f"{card} on {node.name}" for card, (_, node) in zip(cards, seats, strict=True)}
            problem = (
                f"results on unlike cards cannot be ranked together: {', '.join(sorted(found))}"
            )
            if self._config.execution.gpu_allocation.workers or " and " in self._card:
                raise InputError(
                    f"{self._config.where('execution.gpu_allocation')}: {problem}.\nGive each "
                    "worker a `node` that has one kind of card, the same for all."
                )
            self._notify(f"Only the {self._card} cards are used, because {problem}.")
        elif unlike := self._unlike(seats[0][1]):
            self._notify(f"Left out, because their cards are of another kind: {unlike}.")
        for index in set(range(len(seats))) - set(kept):
            dismiss(actors[index])
        self._requests = [seats[index][0] for index in kept]
        return [self._host(actors[i], *seats[i], sites[i]) for i in kept]

    def replace(self, slot: Slot) -> Placed | None:
        """Any node will do that the worker allows, and that has free cards of the study's kind."""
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
                time.sleep(0.25)
        return None

    def _assign(self) -> list[tuple[Request, Node]]:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            try:
                return assign(self._config, cluster_nodes())
            except NoRoom:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.25)

    def _unlike(self, used: Node) -> str:
        if self._config.execution.gpu_allocation.workers:
            return ""
        others = [n for n in cluster_nodes() if n.gpus and n.accelerator != used.accelerator]
        return ", ".join(f"{node.name} ({node.accelerator or 'unnamed'})" for node in others)

    def _try(self, request: Request, node: Node) -> Placed | None:
        actor = _new_actor(node, request.gpus)
        try:
            site = _answer(actor.site.remote(), request.name)
            if _card(site, node) == self._card:
                return self._host(actor, request, node, site)
        except OptiserveError:
            pass
        dismiss(actor)
        return None

    def _host(self, actor: Any, request: Request, node: Node, site: Site) -> Placed:
        index = self._requests.index(request)
        # Cores go with GPUs, so that workers of any study on the node get different ones.
        whole = len(site.devices) == node.gpus
        slot = Slot(
            name=request.name,
            devices=site.devices,
            ports=http_ports(self._config, index, len(self._requests)),
            internal_port=internal_port(self._config, index),
            cores=() if whole else share_of(site.cores, site.positions, node.gpus),
            node=node.name,
        )
        _answer(actor.host.remote(self._factory, slot, None), f"{slot.name} on {node.name}")
        return Placed(actor, slot)


def cluster_nodes() -> list[Node]:
    """The live ones, by name."""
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


def _card(site: Site, node: Node) -> str:
    return " and ".join(sorted({card_name(gpu) for gpu in site.gpus})) or node.accelerator


def _new_actor(node: Node | None = None, gpus: int = 0) -> Any:
    _require_link()
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus}
    if node is not None:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
            node.id, soft=False, _fail_on_unavailable=True
        )
    return ray.remote(EngineActor).options(**options).remote()


def _answer(call: Any, worker: str) -> Any:
    """A request that Ray cannot meet stays pending for ever, so every wait has a limit."""
    _require_link()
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


def _require_link() -> None:
    """A replacement may outlast the pool, and Ray would then start itself with its defaults."""
    if not ray.is_initialized():
        raise OptiserveError("The study's workers are closed.")
