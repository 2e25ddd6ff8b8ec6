"""Settings with vLLM's defaults filled in, so that equal servers compare as equal."""

from optiserve.flags import versions
from optiserve.plan.engine_args import EngineArgs
from optiserve.plan.shape import ModelShape
from optiserve.records.candidate import FlagValue, Settings


def effective_settings(
    settings: Settings, args: EngineArgs, shape: ModelShape, *, trust_defaults: bool
) -> dict[str, FlagValue]:
    """`settings` in one spelling. Two that give the same result start the same server.

    A default that depends on the card or the version is filled in only with `trust_defaults`:
    merging two servers that differ would lose a trial, while keeping two alike only costs one.
    """
    given = {flag: value for flag, value in settings.items() if value is not None}
    for feature in ("prefix-caching", "chunked-prefill"):
        if isinstance(given.get(f"disable-{feature}"), bool) and f"enable-{feature}" not in given:
            given[f"enable-{feature}"] = not given.pop(f"disable-{feature}")
    filled: dict[str, FlagValue] = {
        "dtype": "auto",
        "kv-cache-dtype": "auto",
        "enforce-eager": False,
        "enable-chunked-prefill": True,
        **({} if shape.recurrent else {"enable-prefix-caching": True}),
        **({"enable-expert-parallel": False} if shape.experts else {}),
        **given,
        "tensor-parallel-size": args.tensor_parallel,
        "pipeline-parallel-size": args.pipeline_parallel,
        "data-parallel-size": args.data_parallel,
    }
    resolved: dict[str, FlagValue] = {
        "max-model-len": "auto" if args.auto_fit else args.max_model_len,
        "gpu-memory-utilization": args.memory_fraction,
        "max-num-seqs": args.max_num_seqs,
        "max-num-batched-tokens": args.max_num_batched_tokens,
    }
    known = set(given) | ({"max-model-len", "gpu-memory-utilization"} if trust_defaults else set())
    # vLLM may change an unset budget for large images and for experts shared between replicas.
    if trust_defaults and not args.encoders and not (shape.experts and args.data_parallel > 1):
        known |= set(resolved)
        if args.version >= versions.LEAN_SAMPLER:
            filled["performance-mode"] = _mode_that_remains(args)
    return filled | {flag: value for flag, value in resolved.items() if flag in known}


def _mode_that_remains(args: EngineArgs) -> str:
    """`throughput` only doubles the unset limits, and `interactivity` only adds CUDA graphs."""
    spent = ("throughput",) if args.cuda_graphs else ("throughput", "interactivity")
    return "balanced" if args.performance_mode in spent else args.performance_mode
