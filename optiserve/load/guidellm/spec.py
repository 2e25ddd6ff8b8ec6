"""What GuideLLM takes and reports. Reading a study uses this, so it does not import GuideLLM."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from optiserve.config import limits
from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.fields import listed, seconds
from optiserve.config.limits import amounts
from optiserve.config.study import StudyConfig
from optiserve.load.guidellm.generator import GuideLlm
from optiserve.load.timeouts import (
    counted_timeout,
    number_or_zero,
    seconds_to_arrive,
    timed_timeout,
)
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import Problem
from optiserve.records.load import Demand, GeneratorSpec

_METRICS = """
    request_concurrency request_latency request_dispatch_delay request_scheduled_latency
    turn_predecessor_delay turn_scheduling_delay root_dispatch_delay
    request_streaming_iterations_count prompt_token_count output_token_count total_token_count
    time_to_first_output_token_ms time_to_last_round_trip_ms avg_round_trip_time_ms
    prompt_tokens_per_second tokens_per_second output_tokens_per_iteration
    iter_tokens_per_iteration slo_attainment slo_determined_requests request_goodput
"""
_DEFAULT_LEVELS = {"sweep_size": 10, "max_probes": 15, "count": 10, "points_each_side": 5}
"""What is assumed for the options that set how many levels a searching profile measures."""


class GuideLlmSpec(GeneratorSpec[StudyConfig, BenchmarkRun]):
    title = "GuideLLM"
    create = GuideLlm
    package = "guidellm"
    metrics = _METRICS.split()
    option_keys = ("profile", "constraints", "data")
    required_keys = ("profile", "data")
    option_limits = (
        ("prefix_count", limits.MAX_REQUESTS),
        ("sweep_size|max_probes|points_each_side|turns", limits.MAX_LEVELS),
        ("seconds|rampup_duration|warmup|cooldown|delay", limits.MAX_LAUNCH_SECONDS),
    )

    def read_options(self, key: str, written: dict[str, FlagValue]) -> dict[str, FlagValue]:
        kind = written.get("kind")
        if not isinstance(kind, str) or not kind.strip():
            raise Problem("needs a `kind`, as GuideLLM names it.")
        if (key, kind) != ("constraints", "max_duration"):
            return written
        if (duration := written.get("seconds")) is None:
            raise Problem("max_duration needs `seconds`.")
        if isinstance(duration, list):
            return {**written, "seconds": [seconds(item) for item in duration]}
        return {**written, "seconds": seconds(duration)}

    def demand(self, run: BenchmarkRun) -> Demand:
        profile = [run.profile or {}]
        counts = amounts(_constraints(run, "max_requests"), "count")
        durations, rates = amounts(run.constraints, "seconds"), amounts(profile, "rates?")
        # A level ends with its count or its duration, whichever comes first.
        duration, count = max(durations, default=math.inf), max(counts, default=math.inf)
        return Demand(
            levels=max(1, len(rates), len(amounts(profile, "streams"))),
            requests=limits.amount(min(count, max(rates, default=math.inf) * duration)),
            tokens=sum(amounts(run.data, r"\w+_tokens")),
            seconds=limits.amount(min(duration, count / min(rates) if rates else math.inf)),
        )

    def timeout(self, run: BenchmarkRun) -> float:
        profile = run.profile or {}
        levels = _most_levels(profile)
        if timed := _constraints(run, "max_duration"):
            each = list(map(number_or_zero, listed(timed[0]["seconds"])))
            total = sum(each) + max(each, default=0) * max(0, levels - len(each))
            return timed_timeout(total, levels)
        count = next((each["count"] for each in run.constraints if "count" in each), 0)
        return counted_timeout(seconds_to_arrive(count, profile.get("rate")), levels)

    def notices(
        self, runs: Sequence[BenchmarkRun], metrics: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        if "time_per_output_token_ms" in metrics:
            message = "time_per_output_token_ms leaves out the first token; GuideLLM's has it."
            yield "optimization", message
        if timed := [index for index, run in enumerate(runs) if _constraints(run, "max_duration")]:
            message = "requests cancelled at max_duration are cut off, and do not count as failed."
            yield f"benchmark.runs.{timed[0]}.constraints", message


def _constraints(run: BenchmarkRun, kind: str) -> list[dict[str, FlagValue]]:
    return [each for each in run.constraints if each["kind"] == kind]


def _most_levels(profile: Mapping[str, FlagValue]) -> int:
    def option(name: str) -> int:
        return int(number_or_zero(profile.get(name))) or _DEFAULT_LEVELS[name]

    for key in ("streams", "rate", "rates"):
        if isinstance(values := profile.get(key), list):
            return max(1, len(values))
    if profile.get("kind") == "sweep":
        return option("sweep_size")
    if profile.get("kind") == "goodput":
        return option("max_probes")
    if profile.get("kind") == "knee":
        streams = profile.get("initial_streams")
        first = len(streams) if isinstance(streams, list) and streams else option("count")
        # It may go on to measure on both sides of the knee that it found.
        return first + 2 * option("points_each_side") + 1
    return 1
