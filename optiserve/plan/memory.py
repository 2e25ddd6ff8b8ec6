"""Where one GPU's memory goes, and what vLLM leaves of it for the KV cache."""

from dataclasses import dataclass

from optiserve.flags import versions
from optiserve.gpus.catalogue import Card
from optiserve.plan.engine_args import GIB, EngineArgs
from optiserve.plan.overhead import CUDA_CONTEXT, Overhead
from optiserve.plan.shape import ModelShape
from optiserve.plan.weights import Stage

_OVERHEAD_DOUBT = 0.75
"""The share of the estimated overhead that a release or a kernel might do without."""


@dataclass(frozen=True)
class Memory:
    """One GPU of one pipeline stage, in bytes."""

    stage: Stage
    overhead: Overhead
    total: float
    tenants: float
    """Held by other processes."""
    room: float
    """The most that the cache can be given. It is negative if the rest does not fit."""
    cold_room: float
    """The same in a launch that has to compile."""
    best_room: float
    """The same if every doubt falls in its favour and the other tenants leave."""


def account(
    shape: ModelShape, args: EngineArgs, stage: Stage, used: Overhead, card: Card, tenants: float
) -> Memory:
    """Share out the memory of one GPU as this version of vLLM does."""
    total = card.memory_gib * GIB
    weights = stage.weights + stage.lora
    fixed = args.kv_cache_bytes or args.blocks_override
    graphs = used.cuda_graphs if fixed or args.version >= versions.GRAPHS_COUNTED else 0

    def room(activations: float, tenants: float) -> float:
        free = total - tenants - CUDA_CONTEXT
        limit = free if fixed else total * args.memory_fraction
        if args.extensible_cache:
            limit = min(limit, free - max(GIB, 0.75 * activations))
        return limit - weights - used.libraries - graphs - activations

    unsure = weights * _weight_doubt(shape, args) + stage.lora / 2
    unsure += _OVERHEAD_DOUBT * (used.activations + used.libraries + graphs)
    if fixed or args.extensible_cache:
        unsure += CUDA_CONTEXT / 2
    return Memory(
        stage=stage,
        overhead=used,
        total=total,
        tenants=tenants,
        room=room(used.activations, tenants),
        cold_room=room(used.cold_activations, tenants),
        best_room=room(used.activations, 0) + unsure,
    )


def _weight_doubt(shape: ModelShape, args: EngineArgs) -> float:
    """The share by which the loaded weights may be smaller than estimated."""
    doubt = args.quantization.doubt if args.quantization else 0
    if shape.checkpoint_scale is not None:
        return doubt + 0.01
    encoders = shape.encoder_parameters / shape.parameters if args.encoders else 0
    return doubt + 0.03 + encoders / 4
