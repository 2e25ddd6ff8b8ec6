"""From a load generator's own options to the traffic that it would send."""

import math
from collections.abc import Mapping
from dataclasses import replace

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.fields import listed
from optiserve.engines.simulated.synthetic import Length, Synthetic
from optiserve.load.vllm_bench.arguments import (
    DEFAULT_INPUT_LEN,
    DEFAULT_OUTPUT_LEN,
    DEFAULT_PROMPTS,
)
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import InputError

_MOST_STDEVS = 5
"""A normal length with no bound of its own stays this many deviations from its mean."""
_SPREAD = ("", "_stdev", "_min", "_max")
_DATA_KEYS = {f"{side}_tokens{part}" for side in ("prompt", "output") for part in _SPREAD}
_DATA_KEYS |= {"kind", "prefix_tokens", "prefix_count"}
_PROFILE_KEYS = {"kind", "streams", "rate", "max_concurrency", "warmup", "cooldown"}
_ERROR_LIMITS = ("max_errors", "max_error_rate", "max_global_error_rate")
_BENCH_ARGS = {
    *("dataset-name", "num-prompts", "request-rate", "burstiness", "max-concurrency"),
    *("input-len", "output-len", "random-input-len", "random-output-len"),
    *("random-prefix-len", "random-range-ratio"),
    # These change what is reported or generated, and not how long it takes.
    *("seed", "temperature", "extra-body", "ignore-eos", "goodput", "num-warmups", "endpoint"),
    *("percentile-metrics", "metric-percentiles", "disable-tqdm", "tokenizer", "trust-remote-code"),
}


def synthetic_levels(run: BenchmarkRun) -> list[Synthetic]:
    """Return the traffic of each load level, or raise `InputError` if it cannot be simulated."""
    try:
        return [_bench(run.args)] if run.profile is None else _guidellm(run, run.profile)
    except ValueError as error:
        raise InputError(
            f"The simulated engine cannot run the benchmark {run.name}: {error}.\n"
            "Describe the traffic as a `workload`."
        ) from None


def _guidellm(run: BenchmarkRun, profile: Mapping[str, FlagValue]) -> list[Synthetic]:
    if [data["kind"] for data in run.data] != ["synthetic_text"]:
        raise ValueError("its data must be one synthetic_text entry")
    data = run.data[0]
    _refuse_others(data, _DATA_KEYS)
    traffic = Synthetic(
        prompt=_length(data, "prompt_tokens"),
        output=_length(data, "output_tokens"),
        prefix_tokens=int(_number(data, "prefix_tokens", 0)),
        prefixes=_count(data, "prefix_count") or 1,
        warmup=_number(profile, "warmup", 0),
        cooldown=_number(profile, "cooldown", 0),
    )
    for constraint in run.constraints:
        if constraint["kind"] == "max_requests":
            traffic = replace(traffic, requests=_count(constraint, "count"))
        elif constraint["kind"] == "max_duration":
            traffic = replace(traffic, duration=_number(constraint, "seconds"))
        elif constraint["kind"] not in _ERROR_LIMITS:
            raise ValueError(f"it does not model the constraint {constraint['kind']}")
    if traffic.requests is None and math.isinf(traffic.duration):
        raise ValueError("it needs max_requests or max_duration to end")
    return _levels(traffic, profile)


def _levels(traffic: Synthetic, profile: Mapping[str, FlagValue]) -> list[Synthetic]:
    kind, limit = profile["kind"], _count(profile, "max_concurrency")
    if kind == "synchronous":
        levels = [replace(traffic, streams=1)]
    elif kind == "concurrent":
        levels = [replace(traffic, streams=math.ceil(n)) for n in _several(profile, "streams")]
    elif kind == "throughput" and limit is not None:
        levels = [replace(traffic, streams=limit)]
    elif kind in ("poisson", "constant", "async"):
        paced = replace(traffic, streams=limit, burstiness=1 if kind == "poisson" else math.inf)
        levels = [replace(paced, rate=rate) for rate in _several(profile, "rate")]
    elif kind == "throughput":
        raise ValueError("the throughput profile needs max_concurrency")
    else:
        raise ValueError(f"it does not model the profile {kind}")
    _refuse_others(profile, _PROFILE_KEYS)
    return levels


def _bench(args: Mapping[str, FlagValue]) -> Synthetic:
    if args.get("dataset-name", "random") != "random":
        raise ValueError("it reads no dataset")
    _refuse_others(args, _BENCH_ARGS)
    ratio = _number(args, "random-range-ratio", 0)
    rate, burstiness = _number(args, "request-rate", math.inf), _number(args, "burstiness", 1)
    if not rate or not burstiness or ratio >= 1:
        raise ValueError("request-rate and burstiness must be above 0, and the range ratio below 1")

    def length(name: str, default: int) -> Length:
        mean = _count(args, name) or _count(args, f"random-{name}") or default
        return Length(mean, max(1, math.floor(mean * (1 - ratio))), math.ceil(mean * (1 + ratio)))

    return Synthetic(
        prompt=length("input-len", DEFAULT_INPUT_LEN),
        output=length("output-len", DEFAULT_OUTPUT_LEN),
        prefix_tokens=int(_number(args, "random-prefix-len", 0)),
        streams=_count(args, "max-concurrency"),
        rate=None if math.isinf(rate) else rate,
        burstiness=burstiness,
        requests=_count(args, "num-prompts") or DEFAULT_PROMPTS,
    )


def _length(data: Mapping[str, FlagValue], name: str) -> Length:
    mean = _count(data, name)
    if mean is None:
        raise ValueError(f"it needs {name}")
    stdev = _number(data, f"{name}_stdev", 0)
    least = _count(data, f"{name}_min") or max(1, round(mean - _MOST_STDEVS * stdev))
    most = _count(data, f"{name}_max") or round(mean + _MOST_STDEVS * stdev)
    return Length(mean, least, max(least, most), stdev)


def _refuse_others(options: Mapping[str, FlagValue], known: set[str]) -> None:
    if others := sorted(name for name in options if name.partition(".")[0] not in known):
        raise ValueError(f"it does not model {', '.join(others)}")


def _number(options: Mapping[str, FlagValue], name: str, default: float | None = None) -> float:
    value = options.get(name)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        number = float(str(default if value is None else value))
    except ValueError:
        number = math.nan
    if not number >= 0 or (math.isinf(number) and name not in ("request-rate", "burstiness")):
        raise ValueError(f"{name} must be one number, of 0 or more")
    return number


def _count(options: Mapping[str, FlagValue], name: str) -> int | None:
    return int(_number(options, name, 0)) or None


def _several(options: Mapping[str, FlagValue], name: str) -> list[float]:
    numbers = [_number({name: value}, name) for value in listed(options.get(name))]
    if not numbers or not all(numbers):
        raise ValueError(f"{name} must be above 0")
    return numbers
