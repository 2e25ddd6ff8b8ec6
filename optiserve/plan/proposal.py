"""The search space of `tune: auto`, from the model, the card, the version and the workload."""

from collections.abc import Iterator
from typing import TypeAlias

from optiserve.config.dimension import Dimension
from optiserve.config.study import StudyConfig
from optiserve.config.workload import Workload
from optiserve.flags import versions
from optiserve.flags.help import FlagHelp
from optiserve.flags.parallelism import PARALLEL_SIZES
from optiserve.plan.engine_args import SMALL_CARD_LIMITS, switch, whole
from optiserve.plan.planner import Planner
from optiserve.plan.resolve import TEXT_ONLY, resolve_settings
from optiserve.records.candidate import FlagValue

Proposed: TypeAlias = Iterator[tuple[str, Dimension]]

_NGRAM: FlagValue = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
_FEWEST_SEQS, _FEWEST_CPU_SEQS, _MOST_SEQS = 32, 4, 512
"""The range of `max-num-seqs` to try. On a GPU, a larger default widens it."""
_SMALLEST_BUDGET, _SMALLEST_CPU_BUDGET, _LARGEST_BUDGET = 512, 64, 32_768
"""The range of `max-num-batched-tokens`, which also stops at four times a GPU's default."""
_SMALLEST_FINE_BUDGET = 128
"""Where the fitted simulator scores the space, budgets start here and include the half steps."""
_HIGH_FRACTION = 0.95
"""The `gpu-memory-utilization` that is tried beside the default."""
_TENSOR = "tensor-parallel-size"


def propose_space(
    config: StudyConfig, planner: Planner | None, gpus: int, flags: FlagHelp | None = None
) -> dict[str, Dimension]:
    """Return the settings worth tuning on at most `gpus` GPUs, each with its reason.

    It leaves out what the user fixed or tunes already, and what the vLLM behind `flags` lacks.
    With no planner it proposes only what needs no knowledge of model or card.
    """
    proposed = [*_batch_limits(config, planner), *_traffic(config, planner)]
    if planner and planner.hardware.card:
        layout = dict(_layout(config, planner, gpus))
        proposed += [*layout.items(), *_to_fit(config, planner, layout), *_memory(config, planner)]
        proposed += _lossy(config, planner) if config.quality.allow_lossy else ()
    taken = {flag.partition(".")[0] for flag in (*config.server, *config.tune)}
    return {
        flag: dimension
        for flag, dimension in proposed
        if flag not in taken and (flags is None or flags.find(flag))
    }


def fewest_gpus(config: StudyConfig, planner: Planner | None, available: int) -> int:
    """Return the fewest GPUs on which a proposed space has trials that start, or 1 if unknown."""
    sizes = _doublings(1, available)
    return next((size for size in sizes if planner and _starts(config, planner, size)), 1)


def _workloads(config: StudyConfig) -> list[Workload]:
    return [run.workload for run in config.benchmark.runs if run.workload]


def _doublings(low: int, high: int) -> list[int]:
    return [2**power for power in range(24) if low <= 2**power <= high]


def _batch_limits(config: StudyConfig, planner: Planner | None) -> Proposed:
    server = config.server
    fixed_seqs = whole(server, "max-num-seqs")
    seqs, budget = fixed_seqs or SMALL_CARD_LIMITS[0], SMALL_CARD_LIMITS[1]
    fitted = server.get("max-model-len") in (-1, "auto")
    context = 0 if fitted else whole(server, "max-model-len")
    if planner and planner.hardware.known:
        args = planner.args(server, config.env)
        seqs, budget, context = args.max_num_seqs, args.max_num_batched_tokens, args.max_model_len
    on_cpu = planner is not None and planner.hardware.is_cpu

    streams = [workload.concurrency or 0 for workload in _workloads(config)]
    if streams and all(streams):
        # Every limit at or above the number of streams admits them all.
        most = max(streams)
        limits = {max(1, most // 4), max(1, most // 2), most, max(most, seqs)}
        why = f"a limit under the {most} streams steadies tokens but makes requests queue"
    else:
        span = (_FEWEST_CPU_SEQS, seqs) if on_cpu else (_FEWEST_SEQS, max(seqs, _MOST_SEQS))
        limits = {seqs, *_doublings(*span)}
        why = "a lower limit steadies tokens and saves memory, a higher one shortens the queue"
    ceiling = whole(server, "max-num-batched-tokens") or max(limits)
    fitting = [limit for limit in limits if limit <= ceiling] or [ceiling]
    yield "max-num-seqs", Dimension(values=tuple(fitting), log=True, reason=why)

    is_fine = config.is_guided and not on_cpu
    smallest = _SMALLEST_FINE_BUDGET if is_fine else _SMALLEST_BUDGET
    lowest = max(_SMALLEST_CPU_BUDGET if on_cpu else smallest, fixed_seqs or 0)
    if not switch(server, "chunked-prefill", True):
        lowest = max(lowest, context or budget)
    highest = budget if on_cpu else min(4 * budget, _LARGEST_BUDGET)
    budgets = {max(budget, lowest), *_doublings(lowest, highest)}
    if is_fine:
        budgets |= {3 * each // 2 for each in _doublings(lowest, min(highest, budget) // 2)}
    why = "small steps protect the time per token, large ones bring first tokens sooner"
    yield "max-num-batched-tokens", Dimension(values=tuple(budgets), log=True, reason=why)


def _traffic(config: StudyConfig, planner: Planner | None) -> Proposed:
    workloads = _workloads(config)
    parts = [part for workload in workloads for part in workload.parts]
    real_text = bool(parts) and all(part.dataset for part in parts)
    if any(part.shared_prefix_tokens or part.dataset for part in parts):
        why = "prompts may share a prefix; this shows what reusing it is worth"
        yield "enable-prefix-caching", Dimension(values=(True, False), reason=why)
    names = ({name for part in each.parts for name in part.adapters} for each in workloads)
    if (adapters := max(map(len, names), default=0)) > 1:
        why = f"a step serves only this many of the {adapters} adapters, and each slot takes memory"
        yield "max-loras", Dimension(values=(*_doublings(1, adapters), adapters), reason=why)
    # Made-up text either never repeats or repeats endlessly, so it says nothing of drafts.
    if real_text and planner and planner.hardware.card and not planner.shape.recurrent:
        why = "n-gram drafts pay when answers repeat their prompts, as real text may"
        yield "speculative-config", Dimension(values=(None, _NGRAM), reason=why)


def _layout(config: StudyConfig, planner: Planner, gpus: int) -> Proposed:
    if any(size in config.server or size in config.tune for size in PARALLEL_SIZES):
        return
    sizes = [size for size in _doublings(1, gpus) if _starts(config, planner, size)]
    if not sizes or gpus == 1:
        return
    why = "more GPUs a replica bring cache and speed, at the price of all-reduces"
    if sizes != [1]:
        yield _TENSOR, Dimension(values=tuple(sizes), reason=why)
    if planner.shape.experts and sizes != [1]:
        why = "whole experts on each GPU may beat slices of every expert"
        split: dict[str, tuple[FlagValue, ...]] = {_TENSOR: tuple(n for n in sizes if n > 1)}
        yield "enable-expert-parallel", Dimension(values=(False, True), when=split, reason=why)
    copies = _doublings(1, gpus // sizes[0])
    when: dict[str, tuple[FlagValue, ...]] = {} if sizes == [1] else {_TENSOR: (sizes[0],)}
    if len(copies) > 1 and planner.hardware.card and not planner.hardware.card.nvlink:
        why = "without NVLink, pipeline stages talk far less than tensor shards"
        yield "pipeline-parallel-size", Dimension(values=tuple(copies), when=when, reason=why)
    elif len(copies) > 1:
        why = "replicas of the smallest layout that fits need no all-reduce between them"
        yield "data-parallel-size", Dimension(values=tuple(copies), when=when, reason=why)


def _starts(config: StudyConfig, planner: Planner, tensor_parallel: int) -> bool:
    """Return whether the model starts on this many GPUs, if need be with a shorter context."""
    settings = {**config.server, _TENSOR: tensor_parallel}
    found = resolve_settings(planner, settings, config.env)
    settings |= {each.flag: each.value for each in found if each.flag != TEXT_ONLY}
    fits = planner.fit(settings, config.env).fits
    return fits is not False and not planner.refusal(settings, config.env, _workloads(config))


def _to_fit(config: StudyConfig, planner: Planner, layout: dict[str, Dimension]) -> Proposed:
    """Fix for every trial the values that let it start, where the defaults may not."""
    settings = dict(config.server)
    if _TENSOR in layout:
        settings[_TENSOR] = layout[_TENSOR].value(0)
    for found in resolve_settings(planner, settings, config.env):
        if found.flag in ("max-model-len", "gpu-memory-utilization"):
            yield found.flag, Dimension(values=(found.value,), reason=found.reason)


def _memory(config: StudyConfig, planner: Planner) -> Proposed:
    args = planner.args(config.server, config.env)
    # The extensible cache already takes all that is free, so a lower fraction only costs cache.
    if not (args.extensible_cache or args.fixed_cache or planner.hardware.used_gib):
        why = "the cheapest extra cache, until too little is left for peaks"
        fractions = args.memory_fraction, _HIGH_FRACTION
        yield "gpu-memory-utilization", Dimension(values=fractions, reason=why)
    if args.cuda_graphs and planner.version >= versions.LEAN_SAMPLER:
        why = "finer CUDA graphs help small batches (throughput only doubles the two limits)"
        yield "performance-mode", Dimension(values=("balanced", "interactivity"), reason=why)


def _lossy(config: StudyConfig, planner: Planner) -> Proposed:
    card, args = planner.hardware.card, planner.args(config.server, config.env)
    if card and card.capability >= 8 and args.kv_bytes != 1 and planner.shape.attention_layers:
        why = "lossy: an 8-bit cache holds twice the tokens"
        yield "kv-cache-dtype", Dimension(values=("auto", "fp8"), reason=why)
    if card and "fp8" in card.rates and args.quantization is None:
        method = "fp8_per_tensor" if planner.version >= versions.NAMED_FP8 else "fp8"
        why = "lossy: 8-bit weights halve what each step reads, and leave more cache"
        yield "quantization", Dimension(values=(None, method), reason=why)
