"""The parts of a diagnosis. Code and the page's styles tell them apart by `kind` alone."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Wall: TypeAlias = Literal["capacity", "latency", "compute", "neither", "unknown"]
Effect: TypeAlias = Literal["mattered", "no_effect", "undecided"]
Setup: TypeAlias = Literal[
    "prefix_cache", "eviction", "eager", "fp8_backend", "unreached_limit", "range_edge"
]
Fault: TypeAlias = Literal["client", "kernels", "unsent", "damaged"]


@dataclass(frozen=True)
class Finding:
    """A bottleneck, a setting's effect, a flaw in the study's setup, or a fault in its run."""

    kind: Wall | Effect | Setup | Fault
    title: str
    evidence: str
    next_step: str
