"""The largest counts, rates and durations that a study may ask for.

They lie far above real use, and catch a slip that would otherwise run for ever or fill the
memory. A stored study is not held to them. `docs/limits.md` lists each one.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from optiserve.config.benchmark import BenchmarkRun, Workload
from optiserve.config.study import StudyConfig
from optiserve.flags.parallelism import PARALLEL_SIZES
from optiserve.records.errors import InputError, Problem

MAX_REQUESTS = 1_000_000
MAX_STREAMS = 100_000
MAX_RATE = 1_000_000
MAX_TOKENS = 20_000_000
"""Twice the longest context of a published model."""
MAX_LOAD_TOKENS = 10_000_000_000
MAX_LAUNCH_REQUESTS = 20_000_000
MAX_LAUNCH_SECONDS = 7 * 86_400
MAX_LEVELS = 1_000
MAX_REPEATS = 1_000
MAX_TRIALS = 100_000
MAX_SEEDS = 10_000
MAX_GPUS = 4_096
MAX_WAIT_SECONDS = 2_000_000
"""23 days, just inside what the system's timers take."""

_NUMBERS = {
    "benchmark.min_repeats": MAX_REPEATS,
    "benchmark.repeats": MAX_REPEATS,
    "benchmark.warmup_repeats": MAX_REPEATS,
    "optimization.trials": MAX_TRIALS,
    "analysis.finalist_validation.top_k": 100,
    "analysis.finalist_validation.rounds": 100,
    "analysis.finalist_validation.repeats": MAX_REPEATS,
    "execution.retry.max_attempts": 100,
    "execution.max_parallel_trials": MAX_GPUS,
    "execution.gpu_allocation.gpus_per_trial": MAX_GPUS,
    "engine.count": MAX_GPUS,
    "quality.max_tokens": MAX_TOKENS,
}
_DURATIONS = {
    "optimization.budget": 365 * 86_400,
    **dict.fromkeys(("slo.ttft", "slo.tpot", "slo.e2e", "quality.timeout"), MAX_WAIT_SECONDS),
    **dict.fromkeys(("timeouts.startup", "timeouts.benchmark"), MAX_WAIT_SECONDS),
    **dict.fromkeys(("execution.shutdown_grace", "execution.drain_grace"), MAX_WAIT_SECONDS),
}
_LISTS = {
    "benchmark.runs": 100,
    "optimization.warm_start": 100,
    "execution.gpu_allocation.workers": MAX_GPUS,
    "quality.prompts": 10_000,
}
_OPTIONS = {
    r"requests|count|samples|num_p\w*|num_w\w*|prefix_count|\w+_num_prefixes": MAX_REQUESTS,
    r"(\w+_)?(concurrency|streams)": MAX_STREAMS,
    r"(request_)?rates?|ramp_up_\w+_rps": MAX_RATE,
    r"\w+_tokens(_min|_max|_stdev)?|\w+_len": MAX_TOKENS,
    r"sweep_size|max_probes|points_each_side|turns": MAX_LEVELS,
    r"seconds|rampup_duration|warmup|cooldown|delay": MAX_LAUNCH_SECONDS,
}
"""By the name of a workload's key or a load generator's own option, at any depth."""
_BENCH_PROMPTS = 1000
"""What `vllm bench serve` sends unless it is told."""


@dataclass(frozen=True)
class _Demand:
    """One execution of a run. What its options leave open counts as 0."""

    levels: int
    requests: float
    """Of its largest level."""
    tokens: float
    """Of one request."""
    seconds: float
    """The least that its longest level lasts."""


def past_limits(config: StudyConfig) -> Iterator[Problem]:
    """A problem for each number that is too large, alone or multiplied by the others."""
    for limits, unit in ((_NUMBERS, ""), (_DURATIONS, " s"), (_LISTS, " entries")):
        for key, limit in limits.items():
            path = key.split(".")
            value = reduce(lambda part, name: part and getattr(part, name), path, config)
            amount = len(value) if isinstance(value, list | tuple) else _amount(value)
            yield from _over(amount, limit, unit, *path)
    yield from _parallel_sizes(config)
    for index, run in enumerate(config.benchmark.runs):
        options = run.model_dump(include={"workload", "profile", "constraints", "data", "args"})
        yield from _options(options, "", "benchmark", "runs", index)
    yield from _products(config)


def check_options(limit: int, **options: object) -> None:
    """Raise `InputError` if one of a command's options is over the limit."""
    for name, value in options.items():
        for problem in _over(_amount(value), limit, ""):
            raise InputError(f"--{name.replace('_', '-')}: {problem}")


def _over(amount: float, limit: int, unit: str, *path: str | int) -> Iterator[Problem]:
    if amount > limit:
        yield Problem(
            f"{_shown(amount)}{unit} is over the limit of {limit:,}{unit}. Lower it.", *path
        )


def _shown(amount: float) -> str:
    return f"{math.ceil(amount):,}" if amount < 1e18 else f"{amount:.3g}"


def _parallel_sizes(config: StudyConfig) -> Iterator[Problem]:
    for name in PARALLEL_SIZES:
        yield from _over(_amount(config.server.get(name)), MAX_GPUS, "", "server", name)
        if tuned := config.tune.get(name):
            largest = max(map(_amount, tuned.values or [tuned.max]))
            yield from _over(largest, MAX_GPUS, "", "tune", name)


def _options(value: object, name: str, *path: str | int) -> Iterator[Problem]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _options(item, key.replace("-", "_"), *path, key)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _options(item, name, *path, index)
    else:
        for names, limit in _OPTIONS.items():
            if re.fullmatch(names, name):
                yield from _over(_amount(value), limit, "", *path)


def _products(config: StudyConfig) -> Iterator[Problem]:
    benchmark, finalists = config.benchmark, config.analysis.finalist_validation
    repeats = benchmark.warmup_repeats + max(
        benchmark.repeats, finalists.repeats if finalists else 0
    )
    requests = seconds = 0.0
    for index, run in enumerate(benchmark.runs):
        demand = _workload_demand(run.workload) if run.workload else _native_demand(run)
        requests += repeats * demand.levels * demand.requests
        seconds += repeats * demand.levels * demand.seconds
        place: list[str | int] = ["benchmark", "runs", index]
        place += ["workload"] if run.workload else []
        tokens = demand.requests * demand.tokens
        for amount, limit, what, remedy in (
            (demand.levels, MAX_LEVELS, "load levels", "List fewer"),
            (demand.requests, MAX_REQUESTS, "requests in one load", "Lower the rate or the length"),
            (tokens, MAX_LOAD_TOKENS, "tokens in one load", "Send fewer or shorter requests"),
            (requests, MAX_LAUNCH_REQUESTS, "requests in one trial", "Lower them or the repeats"),
            (seconds, MAX_LAUNCH_SECONDS, "s of load in one trial", "Raise the rate, or send less"),
        ):
            if amount > limit:
                cause = f"comes to {_shown(amount)} {what}, over the limit of {limit:,}"
                yield Problem(f"{cause}. {remedy}.", *place)


def _workload_demand(workload: Workload) -> _Demand:
    requests = workload.request_count
    tokens = (workload.prompt_tokens or 0) + (workload.output_tokens or 0)
    return _Demand(1, requests, tokens, requests / workload.rate if workload.rate else 0)


def _native_demand(run: BenchmarkRun) -> _Demand:
    if run.profile is None:
        counts = _amounts([run.args], "num-prompts") or [_BENCH_PROMPTS]
        rates, durations = _amounts([run.args], "request-rate"), []
        tokens = sum(_amounts([run.args], r"[\w-]+-len"))
        levels = 1
    else:
        ends = [each for each in run.constraints if each["kind"] == "max_requests"]
        counts, durations = _amounts(ends, "count"), _amounts(run.constraints, "seconds")
        rates = _amounts([run.profile], "rates?")
        tokens = sum(_amounts(run.data, r"\w+_tokens"))
        levels = max(1, len(rates), len(_amounts([run.profile], "streams")))
    # A load ends with its count or its duration, whichever comes first.
    duration, count = max(durations, default=math.inf), max(counts, default=math.inf)
    requests = min(count, max(rates) * duration if rates else math.inf)
    seconds = min(duration, count / min(rates) if rates else math.inf)
    return _Demand(levels, _amount(requests), tokens, _amount(seconds))


def _amounts(options: Iterable[Mapping[str, object]], names: str) -> list[float]:
    """The positive numbers under the matching names, whether alone or in lists."""
    values = [item for each in options for key, item in each.items() if re.fullmatch(names, key)]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [amount for amount in map(_amount, items) if amount > 0]


def _amount(value: object) -> float:
    """0 for what is not a finite number. A rate of `inf` means that requests are not paced."""
    if type(value) is int:
        return min(value, sys.float_info.max)
    try:
        amount = float(str(value))
    except ValueError:
        return 0.0
    return amount if math.isfinite(amount) else 0.0
