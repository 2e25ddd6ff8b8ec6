"""The hardware and software under a worker."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Gpu:
    """One device as its driver reports it."""

    index: int
    """In PCI order."""
    uuid: str
    name: str
    memory_total_gib: float
    memory_free_gib: float
    tenants: int = 0
    """Processes that hold memory on it now."""
    nvlink: bool = False


@dataclass(frozen=True)
class Slot:
    """The share of a machine that one worker owns, and no other."""

    name: str
    devices: tuple[str, ...] = ()
    """Indices or UUIDs, as `CUDA_VISIBLE_DEVICES` takes them. With no driver, only labels."""
    ports: tuple[int, ...] = ()
    """HTTP ports to try in order. With none, the system picks a free one."""
    internal_port: int | None = None
    """The first of the ports that vLLM may use for its own sockets."""
    cores: tuple[int, ...] = ()
    """Its CPU cores. With none, it has the machine to itself."""
    node: str = ""


@dataclass(frozen=True)
class Machine:
    """What a worker found where it runs."""

    gpus: tuple[Gpu, ...] = ()
    """The worker's own devices; empty with no driver."""
    physical_cores: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    """By distribution name."""

    @property
    def card(self) -> str | None:
        return self.gpus[0].name if self.gpus else None


def is_cpu_build(vllm_version: str | None) -> bool:
    return (vllm_version or "").endswith("+cpu")
