"""The names by which a study can ask for a figure."""

GOODPUTS = ("goodput", "goodput_per_gpu", "goodput_per_watt")
THROUGHPUTS = ("requests_per_second", "output_tokens_per_second", "total_tokens_per_second")
LATENCIES = (
    "time_to_first_token_ms",
    "time_per_output_token_ms",
    "inter_token_latency_ms",
    "end_to_end_latency_ms",
)
OWN = (*GOODPUTS, *THROUGHPUTS, *LATENCIES)
"""The metrics that optiserve computes from the requests. A load generator may add its own."""


def lower_is_better(metric: str) -> bool:
    return metric.endswith(("_ms", "_latency", "_delay")) or metric in ("duration", "failed")
