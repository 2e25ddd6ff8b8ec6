"""The names by which a study can ask for a figure."""

import re

GOODPUTS = ("goodput", "goodput_per_gpu", "goodput_per_watt")
THROUGHPUTS = ("requests_per_second", "output_tokens_per_second", "total_tokens_per_second")
LATENCIES = (
    "time_to_first_token_ms",
    "time_per_output_token_ms",
    "inter_token_latency_ms",
    "end_to_end_latency_ms",
)
OWN = (*GOODPUTS, *THROUGHPUTS, *LATENCIES)

_RAW = {
    "guidellm": ("request_latency", "tokens_per_second", "request_goodput"),
    "vllm": ("request_throughput", "output_throughput", "request_goodput"),
}
_VLLM_LATENCY = re.compile(r"(mean|median|std|p\d+(\.\d+)?)_(ttft|tpot|itl|e2el)_ms")


def raw_names(generator: str) -> tuple[str, ...]:
    """The figures that a load generator reports under names of its own."""
    return _RAW[generator]


def is_raw(metric: str, generator: str) -> bool:
    return metric in _RAW[generator] or bool(
        generator == "vllm" and _VLLM_LATENCY.fullmatch(metric)
    )


def lower_is_better(metric: str) -> bool:
    return metric.endswith(("_ms", "_latency", "_delay"))
