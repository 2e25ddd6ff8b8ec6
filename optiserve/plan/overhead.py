"""GPU memory that is neither weights nor cache: activations, libraries and CUDA graphs."""

from dataclasses import dataclass

from optiserve.flags import versions
from optiserve.gpus.catalogue import Card
from optiserve.plan import weights
from optiserve.plan.engine_args import GIB, EngineArgs
from optiserve.plan.graphs import captured_graphs
from optiserve.plan.shape import ModelShape
from optiserve.plan.weights import Stage

CUDA_CONTEXT = 0.5 * GIB
"""Taken before vLLM looks at free memory, so it lies outside the memory fraction."""

_PCIE_BUFFERS = 0.35 * GIB
_RUNNER_V2_LOGIT_BYTES = 4
"""The 16-bit logits and one copy of them."""
_ENCODER_ELEMENTS = 13_000
"""Alive per image patch in a SigLIP-sized block."""
_PATCHES_PER_TOKEN, _MOST_PATCHES = 16, 65_536


@dataclass(frozen=True)
class Constants:
    """What arithmetic cannot give. `benchmarks/memory_fit.py` fits them to start-up logs."""

    library_gib: float = 0.25
    """Memory outside PyTorch on one GPU: cuBLAS, loaded kernels."""
    nvlink_gib: float = 1.85
    """More of it for collectives over NVLink."""
    logit_bytes: float = 14.9
    """Alive per logit while the sampler is profiled."""
    sorted_logit_bytes: float = 38.4
    """The same in releases that sorted the vocabulary."""
    graph_kib: float = 270.0
    """Per layer and captured CUDA graph."""
    runner_v2_graph_kib: float = 146.0


@dataclass(frozen=True)
class Overhead:
    """On one GPU, in bytes."""

    activations: float
    cold_activations: float
    """The peak of a launch that has to compile, as the first with any new setting does."""
    libraries: float
    cuda_graphs: float


def overhead(
    shape: ModelShape, args: EngineArgs, stage: Stage, card: Card, constants: Constants
) -> Overhead:
    """What vLLM's profiling run would measure on one GPU of `stage`."""
    hidden_states = args.max_num_batched_tokens * shape.hidden_size * args.dtype_bytes
    # Pipeline stages keep a buffer for hidden states and residuals; encoders one for their output.
    held: float = 2 * hidden_states * ((args.pipeline_parallel > 1) + args.encoders)
    held += _expert_workspace(shape, args)
    peak = max(
        _forward_peak(shape, args) + 4 * hidden_states,
        _sampler_peak(shape, args, constants) + hidden_states if stage.last else 0,
        _encoder_peak(args) if stage.first else 0,
    )
    # The compiler tunes its kernels on made-up inputs, of which the embedding table is one.
    table = shape.embedding_parameters * args.dtype_bytes / args.tensor_parallel
    cold = table + 2 * hidden_states if args.compiled and stage.first and not args.encoders else 0
    per_graph = constants.runner_v2_graph_kib if args.runner_v2 else constants.graph_kib
    return Overhead(
        activations=held + peak,
        cold_activations=held + max(peak, cold),
        libraries=constants.library_gib * GIB + _collectives(shape, args, card, constants),
        cuda_graphs=len(stage.layers) * captured_graphs(args, card) * per_graph * 1024,
    )


def _forward_peak(shape: ModelShape, args: EngineArgs) -> float:
    """The widest point of a step: a dense block's gate and up projections and their product."""
    width = max(layer.mlp for layer in shape.layers) / shape.hidden_size / 3
    return args.max_num_batched_tokens * 3 * width / args.tensor_parallel * args.dtype_bytes


def _sampler_peak(shape: ModelShape, args: EngineArgs, constants: Constants) -> float:
    if args.version < versions.LEAN_SAMPLER:
        per_logit = constants.sorted_logit_bytes
    else:
        per_logit = _RUNNER_V2_LOGIT_BYTES if args.runner_v2 else constants.logit_bytes
    return args.max_num_seqs * shape.vocabulary * (per_logit + args.dtype_bytes - 2)


def _encoder_peak(args: EngineArgs) -> float:
    patches = min(_PATCHES_PER_TOKEN * args.max_num_batched_tokens, _MOST_PATCHES)
    return patches * _ENCODER_ELEMENTS * args.dtype_bytes if args.encoders else 0


def _expert_workspace(shape: ModelShape, args: EngineArgs) -> float:
    """The two buffers that fused experts keep. The MXFP4 kernels keep none."""
    if not shape.experts or weights.is_mxfp4(args):
        return 0
    width, hidden = weights.expert_width(shape, args), shape.hidden_size
    routed = args.max_num_batched_tokens * args.data_parallel * shape.experts_per_token
    return routed * (max(2 * width, hidden) + max(width, hidden)) * args.dtype_bytes


def _collectives(shape: ModelShape, args: EngineArgs, card: Card, constants: Constants) -> float:
    if (weights.expert_ranks(args) if shape.experts else args.tensor_parallel) == 1:
        return 0
    return constants.nvlink_gib * GIB if card.nvlink else _PCIE_BUFFERS
