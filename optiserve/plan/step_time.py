"""How long one engine step takes, from the bytes that it reads and the arithmetic that it does."""

import math
from collections import Counter

from optiserve.gpus.catalogue import Card
from optiserve.plan.engine_args import EngineArgs
from optiserve.plan.graphs import largest_graph
from optiserve.plan.quantization import Part
from optiserve.plan.shape import ModelShape, State
from optiserve.plan.speed_constants import FITTED, SpeedConstants
from optiserve.plan.weights import bytes_per_weight

HOST_LINK = 25e9
"""Bytes a second from the host's memory, for weights that are offloaded to it."""


def ridge_point(card: Card) -> float:
    """Return the tokens a step at which 16-bit arithmetic takes as long as reading the weights."""
    return card.flops() / card.bandwidth


def _overlapped(first: float, second: float) -> float:
    """Return the time of two things done at once: the longer one's, and a little more if alike."""
    return float((first**3 + second**3) ** (1 / 3))


class StepTime:
    """The duration of a step on one data-parallel replica of `shape` on `card`."""

    def __init__(
        self, shape: ModelShape, card: Card, args: EngineArgs, constants: SpeedConstants = FITTED
    ) -> None:
        self.args = args
        self.constants = constants
        self.token_budget = args.max_num_batched_tokens * args.pipeline_parallel
        """The most tokens that `seconds` is given. A pipeline holds one batch in each stage."""
        self._card = card
        self._bandwidth = card.bandwidth * constants.memory_efficiency
        ranks, depth = args.tensor_parallel, len(shape.layers)

        head = shape.embedding_parameters / ranks
        parts = {part: count / ranks for part, count in shape.matrices.items() if part != "experts"}
        self._read_weights = sum(self._read(part, count) for part, count in parts.items())
        self._read_weights += head * args.dtype_bytes / self._bandwidth
        self._multiply = sum(self._arithmetic(part, count) for part, count in parts.items())
        self._multiply /= constants.compute_efficiency
        self._logits = 2 * head / card.flops() / constants.compute_efficiency

        # Data-parallel replicas share one set of experts, which so sees all of their tokens.
        experts = shape.matrices["experts"] / (ranks * args.data_parallel)
        self._chosen = shape.experts_per_token / shape.experts if shape.experts else 0.0
        self._read_experts = self._read("experts", experts)
        routed = experts * args.data_parallel * self._chosen
        self._multiply_experts = self._arithmetic("experts", routed) / constants.expert_efficiency

        self._attention = self._attention_costs(shape)
        vector = shape.hidden_size * args.dtype_bytes
        sparse = sum(layer.experts > 0 for layer in shape.layers)
        used = shape.matrices["mlp"] + shape.matrices["experts"] * self._chosen
        inner = used / shape.hidden_size
        moved = depth * vector * constants.activation_passes + 2 * inner * args.dtype_bytes / ranks
        wide = ranks * args.data_parallel
        reductions = [(2 * depth - sparse, ranks, 1), (sparse, wide, args.data_parallel)]
        sent = sum(count * 2 * (n - 1) / n * vector * copies for count, n, copies in reductions)
        sent += (args.pipeline_parallel - 1) * vector
        hops = sum(count * math.log2(n) for count, n, _ in reductions) + args.pipeline_parallel - 1
        self._per_token = moved / self._bandwidth + sent / (card.link * constants.link_efficiency)

        states = [layer.cache for layer in shape.layers if isinstance(layer.cache, State)]
        state = sum(s.recurrent * (4 if s.float32 else args.dtype_bytes) for s in states) / ranks
        self._per_sequence = constants.sequence_seconds + 2 * state / self._bandwidth
        self._fixed = (
            depth * constants.layer_seconds
            + sparse * constants.routing_seconds
            + hops * constants.hop_seconds
            + args.offloaded_bytes * args.pipeline_parallel / HOST_LINK
        )
        self._launch = depth * constants.launch_seconds
        self._graphed = largest_graph(args, card)

    def seconds(
        self, decodes: float, context: float, chunks: float = 0, prefill: float = 0, seen: float = 0
    ) -> float:
        """Return the time in which every running sequence advances once.

        `decodes` sequences, whose contexts sum to `context`, gain a token each. `chunks` pieces
        of prompts hold `prefill` tokens, and the contexts of those tokens sum to `seen`.
        """
        stages = self.args.pipeline_parallel
        if stages > 1:
            # The batches in a pipeline all move at the pace of the heaviest.
            share = min(stages, max(1, decodes))
            decodes, context = decodes / share, context / share
            share = min(stages, max(1, chunks, prefill / self.args.max_num_batched_tokens))
            chunks, prefill, seen = chunks / share, prefill / share, seen / share
        tokens, sequences = decodes + prefill, decodes + chunks
        total = self._fixed + tokens * self._per_token + sequences * self._per_sequence
        total += _overlapped(self._read_weights, tokens * self._multiply + sequences * self._logits)
        if self._chosen:
            routed = tokens * self.args.data_parallel
            draws = 1 + (routed - 1) * self.constants.routing_spread
            touched = 1 - (1 - self._chosen) ** draws
            total += _overlapped(touched * self._read_experts, tokens * self._multiply_experts)
        for window, read, attend in self._attention:
            cached = context if window is None else min(context, decodes * window)
            attended = seen if window is None else min(seen, prefill * window)
            total += cached * read + attended * attend
        return total if tokens <= self._graphed else _overlapped(total, self._launch)

    def _read(self, part: Part, parameters: float) -> float:
        size = bytes_per_weight(part, self.args.quantization, self.args.dtype_bytes)
        return parameters * size / self._bandwidth

    def _arithmetic(self, part: Part, parameters: float) -> float:
        """Return the seconds to multiply one token by these weights, at the datasheet's rate."""
        weights = self.args.quantization
        precision = weights.compute if weights and part in weights.parts else "16bit"
        return 2 * parameters / self._card.flops(precision)

    def _attention_costs(self, shape: ModelShape) -> list[tuple[int | None, float, float]]:
        """Return each window with the seconds to read one cached token and to attend to one."""
        args, constants = self.args, self.constants
        bandwidth = self._card.bandwidth * constants.cache_efficiency
        flops = self._card.flops() * constants.attention_efficiency
        costs = []
        for layer, count in Counter(shape.attention_layers).items():
            size = layer.token_bytes(args.tensor_parallel, args.kv_bytes or args.dtype_bytes)
            work = 4 * shape.heads * shape.head_size / args.tensor_parallel
            read = count * size / args.decode_context_parallel / bandwidth
            costs.append((layer.window, read, count * work / flops))
        return costs
