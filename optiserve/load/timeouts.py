"""How long one execution of a run may take before its load generator counts as hung."""

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.flags.numbers import read_number

CLIENT_START = 120.0
"""Importing a load generator and loading its tokenizer, on a busy machine."""
LEVEL_START = 15.0
UNTIMED_LEVEL = 3600.0
"""A level that ends after a count of requests lasts as long as the server makes it."""


def benchmark_timeout(config: StudyConfig, run: BenchmarkRun) -> float:
    """`timeouts.benchmark`, or else every level's duration with a margin and the client's start."""
    if config.timeouts.benchmark is not None:
        return config.timeouts.benchmark
    levels = _levels(run)
    durations = [each["seconds"] for each in run.constraints if each["kind"] == "max_duration"]
    if durations:
        listed = durations[0] if isinstance(durations[0], list) else [durations[0]]
        each = [_amount(item) for item in listed]
        expected = sum(each) + max(each, default=0) * max(0, levels - len(each))
        return expected + max(30.0, expected / 4) + levels * LEVEL_START + CLIENT_START
    return _arrival_seconds(run) + levels * UNTIMED_LEVEL + CLIENT_START


def _levels(run: BenchmarkRun) -> int:
    profile = run.profile or {}
    for key in ("streams", "rate", "rates"):
        if isinstance(values := profile.get(key), list):
            return max(1, len(values))
    if profile.get("kind") == "sweep":
        return int(_amount(profile.get("sweep_size"))) or 10
    if profile.get("kind") == "goodput":
        return int(_amount(profile.get("max_probes"))) or 15
    if profile.get("kind") == "knee":
        streams = profile.get("initial_streams")
        first = len(streams) if isinstance(streams, list) else int(_amount(profile.get("count")))
        # It may go on to measure on both sides of the knee that it found.
        return (first or 10) + 2 * (int(_amount(profile.get("points_each_side"))) or 5) + 1
    return 1


def _arrival_seconds(run: BenchmarkRun) -> float:
    """How long the requests of a counted run take to arrive, where its rate is known."""
    if run.workload is not None:
        return run.workload.request_count / run.workload.rate if run.workload.rate else 0.0
    if run.profile is None:
        count, rates = run.args.get("num-prompts", 1000), run.args.get("request-rate")
    else:
        count = next((each["count"] for each in run.constraints if "count" in each), 0)
        rates = run.profile.get("rate")
    known = [_amount(rate) for rate in (rates if isinstance(rates, list) else [rates])]
    return sum(_amount(count) / rate for rate in known if rate > 0)


def _amount(value: object) -> float:
    return float(read_number(str(value)) or 0)
