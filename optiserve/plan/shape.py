"""A model as memory and speed see it: layers, parameters and cache entries."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from optiserve.plan.quantization import Quantization
from optiserve.records.errors import InputError


class UnknownModel(InputError):
    """The model was read, but the planner has no account of how it is built."""


@dataclass(frozen=True)
class Attention:
    """What one attention layer caches."""

    kv_heads: int
    entry: int
    """Elements per token and KV head: the key and the value, or MLA's one latent vector."""
    window: int | None = None
    """The most tokens that it looks back on; None is the whole context."""
    kind: Literal["full", "sliding", "chunked"] = "full"
    latent: bool = False
    """MLA: one head, which every tensor-parallel rank holds whole."""

    def token_bytes(self, tensor_parallel: int, element_bytes: float) -> float:
        """Cache bytes for one token on one GPU. Ranks beyond the KV heads hold copies."""
        return max(1, self.kv_heads // tensor_parallel) * self.entry * element_bytes


@dataclass(frozen=True)
class State:
    """The recurrent state of a Mamba or linear-attention layer: elements per request."""

    convolution: int
    recurrent: int
    float32: bool = False
    """The recurrent part is kept in 32 bits whatever the model's dtype."""


@dataclass(frozen=True)
class Layer:
    """One decoder block. The counts are parameters."""

    cache: Attention | State | None
    attention: int = 0
    """Of the token mixer, whatever its kind, with `kv_projection` and `replicated`."""
    kv_projection: int = 0
    """The part that splits over no more ranks than there are KV heads."""
    replicated: int = 0
    """The part that every tensor-parallel rank holds whole."""
    mlp: int = 0
    """The dense feed-forward block, or the shared experts."""
    experts: int = 0
    """All routed experts."""
    unquantized: int = 0
    """Norms and the router."""


@dataclass(frozen=True)
class ModelShape:
    """Everything that the planner knows of a model."""

    name: str
    family: str
    """The language model's `model_type`."""
    layers: tuple[Layer, ...]
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    tied_embeddings: bool
    context: int
    """The longest context that vLLM accepts."""
    default_context: int
    dtype: str
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    extra_embedding_parameters: int = 0
    """Learned positions and per-layer embeddings."""
    rotary_elements: int = 0
    """The table of sines and cosines, which vLLM counts among the weights."""
    encoder_parameters: int = 0
    """Vision and audio towers."""
    quantization: Quantization | None = None
    """Of the checkpoint."""
    checkpoint_scale: float | None = None
    """The safetensors headers' bytes over those that the config implies; None without headers."""
    notes: tuple[str, ...] = ()
    """What was assumed rather than read."""

    @property
    def embedding_parameters(self) -> int:
        """Of the input table. The output head is as large, and is the same tensor if tied."""
        return self.vocabulary * self.hidden_size

    @cached_property
    def attention_parameters(self) -> int:
        return sum(layer.attention for layer in self.layers)

    @cached_property
    def mlp_parameters(self) -> int:
        return sum(layer.mlp for layer in self.layers)

    @cached_property
    def expert_parameters(self) -> int:
        return sum(layer.experts for layer in self.layers)

    @cached_property
    def parameters(self) -> int:
        """Of the language model, without the encoders."""
        return (
            sum(x.attention + x.mlp + x.experts + x.unquantized for x in self.layers)
            + self.embedding_parameters * (1 if self.tied_embeddings else 2)
            + self.extra_embedding_parameters
        )

    @property
    def active_parameters(self) -> int:
        """`parameters` with only the experts that one token is routed to."""
        idle = 1 - self.experts_per_token / self.experts if self.experts else 0
        return self.parameters - round(self.expert_parameters * idle)

    @cached_property
    def attention_layers(self) -> list[Attention]:
        """The layers that keep a KV cache."""
        return [layer.cache for layer in self.layers if isinstance(layer.cache, Attention)]

    @property
    def multimodal(self) -> bool:
        return self.encoder_parameters > 0

    @cached_property
    def recurrent(self) -> bool:
        return any(isinstance(layer.cache, State) for layer in self.layers)

    @cached_property
    def latent(self) -> bool:
        return any(attention.latent for attention in self.attention_layers)
