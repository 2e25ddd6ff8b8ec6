"""The largest counts, rates and durations that a study may ask for.

They lie far above real use, and catch a slip that would otherwise run for ever or fill the
memory. A stored study is not held to them. `docs/limits.md` lists each one.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

from optiserve.config.benchmark import OPTION_KEYS, Generator
from optiserve.config.distribution import centre
from optiserve.config.fields import MAX_WAIT_SECONDS, listed
from optiserve.config.study import StudyConfig
from optiserve.config.workload import TrafficClass, Workload
from optiserve.flags.parallelism import PARALLEL_SIZES
from optiserve.records.errors import InputError, Problem
from optiserve.records.load import Demand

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
MAX_TURNS = 1_000
MAX_THINK_SECONDS = 3_600
MAX_CLASSES = 32

_NUMBERS = {
    "benchmark.min_repeats": MAX_REPEATS,
    "benchmark.repeats": MAX_REPEATS,
    "benchmark.warmup_repeats": MAX_REPEATS,
    "optimization.trials": MAX_TRIALS,
    "analysis.finalist_validation.top_k": 100,
    "analysis.finalist_validation.rounds": 100,
    "analysis.finalist_validation.max_rounds": 100,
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
_AMOUNTS = {
    **dict.fromkeys(("prompt_tokens", "output_tokens"), MAX_TOKENS),
    "turns": MAX_TURNS,
    "think_time": MAX_THINK_SECONDS,
}
"""Limits on a workload's amounts, which hold for every figure of a distribution."""
_OPTIONS = (
    (r"prefix_groups|requests|count|samples|num_p\w*|num_w\w*", MAX_REQUESTS),
    (r"(\w+_)?(concurrency|streams)", MAX_STREAMS),
    (r"(request_)?rates?", MAX_RATE),
    (r"\w+_tokens(_min|_max|_stdev)?|\w+_len", MAX_TOKENS),
)
"""Limits by the name of a workload's key or of any load generator's option, at any depth."""


def past_limits(config: StudyConfig, spec: Generator) -> Iterator[Problem]:
    """Yield a problem for each number that is too large, alone or multiplied by the others."""
    for limits, unit in ((_NUMBERS, ""), (_DURATIONS, " s"), (_LISTS, " entries")):
        for key, limit in limits.items():
            path = key.split(".")
            value = reduce(lambda part, name: part and getattr(part, name), path, config)
            size = len(value) if isinstance(value, list | tuple) else amount(value)
            yield from _over(size, limit, unit, *path)
    yield from _parallel_sizes(config)
    for index, run in enumerate(config.benchmark.runs):
        if run.workload:
            yield from _workload(run.workload, "benchmark", "runs", index, "workload")
        options = run.model_dump(include={"workload", *OPTION_KEYS})
        for name, size, place in _numbers(options, "", "benchmark", "runs", index):
            for names, limit in (*_OPTIONS, *spec.option_limits):
                if re.fullmatch(names, name):
                    yield from _over(size, limit, "", *place)
    yield from _products(config, spec)


def check_options(limit: int, **options: object) -> None:
    """Raise `InputError` if one of a command's options is over the limit."""
    for name, value in options.items():
        for problem in _over(amount(value), limit, ""):
            raise InputError(f"--{name.replace('_', '-')}: {problem}")


def _over(size: float, limit: int, unit: str, *path: str | int) -> Iterator[Problem]:
    if size > limit:
        cause = f"{_shown(size)}{unit} is over the limit of {limit:,}{unit}"
        yield Problem(f"{cause}. Lower it.", *path)


def _shown(size: float) -> str:
    return f"{math.ceil(size):,}" if size < 1e18 else f"{size:.3g}"


def _parallel_sizes(config: StudyConfig) -> Iterator[Problem]:
    for name in PARALLEL_SIZES:
        yield from _over(amount(config.server.get(name)), MAX_GPUS, "", "server", name)
        if tuned := config.tune.get(name):
            largest = max(map(amount, tuned.values or [tuned.max]))
            yield from _over(largest, MAX_GPUS, "", "tune", name)


def _workload(workload: Workload, *place: str | int) -> Iterator[Problem]:
    yield from _over(len(workload.mix), MAX_CLASSES, " classes", *place, "mix")
    for index, part in enumerate(workload.parts):
        path = (*place, "mix", index) if workload.mix else place
        for key, limit in _AMOUNTS.items():
            for _, size, found in _numbers(part.model_dump(include={key}), "", *path):
                yield from _over(size, limit, "", *found)
        slo = part.slo if isinstance(part, TrafficClass) else None
        for key, seconds in slo.limits.items() if slo else ():
            yield from _over(seconds, MAX_WAIT_SECONDS, " s", *path, "slo", key)


def _numbers(value: object, name: str, *path: str | int) -> Iterator[tuple[str, float, Any]]:
    """Yield the name, amount and path of each value in nested options."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(item, key.replace("-", "_"), *path, key)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _numbers(item, name, *path, index)
    else:
        yield name, amount(value), path


def _products(config: StudyConfig, spec: Generator) -> Iterator[Problem]:
    benchmark, finalists = config.benchmark, config.analysis.finalist_validation
    measured = max(benchmark.repeats, finalists.repeats if finalists else 0)
    repeats = benchmark.warmup_repeats + measured
    requests = seconds = 0.0
    for index, run in enumerate(benchmark.runs):
        if workload := run.workload:
            length = max(centre(p.prompt_tokens) + centre(p.output_tokens) for p in workload.parts)
            demand = Demand(1, workload.request_count, length, workload.arrival_seconds)
        else:
            demand = spec.demand(run)
        requests += repeats * demand.levels * demand.requests
        seconds += repeats * demand.levels * demand.seconds
        place: list[str | int] = ["benchmark", "runs", index, *(["workload"] if workload else [])]
        tokens = demand.requests * demand.tokens
        for size, limit, what, remedy in (
            (demand.levels, MAX_LEVELS, "load levels", "List fewer"),
            (demand.requests, MAX_REQUESTS, "requests in one load", "Lower the rate or the length"),
            (tokens, MAX_LOAD_TOKENS, "tokens in one load", "Send fewer or shorter requests"),
            (requests, MAX_LAUNCH_REQUESTS, "requests in one trial", "Lower them or the repeats"),
            (seconds, MAX_LAUNCH_SECONDS, "s of load in one trial", "Raise the rate, or send less"),
        ):
            if size > limit:
                cause = f"comes to {_shown(size)} {what}, over the limit of {limit:,}"
                yield Problem(f"{cause}. {remedy}.", *place)


def amounts(options: Iterable[Mapping[str, object]], names: str) -> list[float]:
    """Return the positive numbers under the matching names, whether alone or in lists."""
    values = [item for each in options for key, item in each.items() if re.fullmatch(names, key)]
    return [size for value in values for size in map(amount, listed(value)) if size > 0]


def amount(value: object) -> float:
    """Return `value` as a number, or 0 if it is not a finite one, such as an unpaced rate."""
    if type(value) is int:
        return min(value, sys.float_info.max)
    try:
        size = float(str(value))
    except ValueError:
        return 0.0
    return size if math.isfinite(size) else 0.0
