"""One thing that a run shows."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Wall: TypeAlias = Literal["capacity", "latency", "compute", "neither", "unknown"]
Effect: TypeAlias = Literal["mattered", "no_effect", "undecided"]
Check: TypeAlias = Literal[
    "prefix_cache",
    "eager",
    "fp8_backend",
    "unreached_limit",
    "range_edge",
    "client",
    "kernels",
    "unsent",
    "damaged",
    "missing",
]


@dataclass(frozen=True)
class Finding:
    kind: Wall | Effect | Check
    title: str
    evidence: str
    next_step: str
