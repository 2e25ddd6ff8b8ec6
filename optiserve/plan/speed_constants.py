"""The step-time model's constants. None belongs to a card or a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SpeedConstants:
    """The defaults are what `benchmarks/speed_model.py --fit` prints."""

    memory_efficiency: float = 0.85
    """The share of the datasheet's bandwidth that reading weights reaches."""
    cache_efficiency: float = 0.85
    """The same for reading the KV cache."""
    compute_efficiency: float = 0.7
    """The share of the datasheet's FLOPs that large matrix products reach."""
    attention_efficiency: float = 0.5
    """The same for attention over a prompt."""
    link_efficiency: float = 0.6
    """The share of the link's bandwidth that an all-reduce reaches."""
    activation_passes: float = 10.0
    """How often a layer's norms, activations and copies move a token's vector through memory."""
    layer_seconds: float = 40e-6
    """The least that one layer's kernels take, however small the batch."""
    launch_seconds: float = 500e-6
    """For the CPU to launch one layer's kernels when no CUDA graph replays them."""
    hop_seconds: float = 5e-6
    """The latency of an all-reduce, for each doubling of its ranks."""
    sequence_seconds: float = 15e-6
    """Sampling and bookkeeping, for each sequence in a step."""
    request_seconds: float = 10e-3
    """HTTP and tokenizing, for each request."""
    lockstep: float = 0.3
    """How far a closed loop's streams come back together, from 0 (evenly spread) to 1."""
    expert_efficiency: float = 0.4
    """The share of the datasheet's FLOPs that the routed experts' small products reach."""
    routing_seconds: float = 40e-6
    """What choosing experts and gathering their outputs adds to a layer."""
    routing_spread: float = 0.7
    """How independently a batch's tokens choose their experts, from 0 (all alike) to 1."""


FITTED = SpeedConstants()
