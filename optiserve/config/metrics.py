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

_GUIDELLM = """
    request_concurrency request_latency request_dispatch_delay request_scheduled_latency
    turn_predecessor_delay turn_scheduling_delay root_dispatch_delay
    request_streaming_iterations_count prompt_token_count output_token_count total_token_count
    time_to_first_output_token_ms time_to_last_round_trip_ms avg_round_trip_time_ms
    prompt_tokens_per_second tokens_per_second output_tokens_per_iteration
    iter_tokens_per_iteration slo_attainment slo_determined_requests request_goodput
"""
_VLLM = """
    duration completed failed total_input_tokens total_output_tokens total_input_sequences
    request_throughput request_goodput output_throughput total_token_throughput
    input_sequence_throughput max_output_tokens_per_s max_concurrent_requests rtfx
    spec_decode_acceptance_rate spec_decode_acceptance_length spec_decode_num_drafts
    spec_decode_draft_tokens spec_decode_accepted_tokens diffusion_committed_throughput
    diffusion_steps_per_canvas diffusion_committed_per_step diffusion_committed_tokens
    diffusion_denoising_steps diffusion_canvas_positions
    mean_ttft_ms mean_tpot_ms mean_itl_ms mean_e2el_ms
"""
RAW = {"guidellm": tuple(_GUIDELLM.split()), "vllm": tuple(_VLLM.split())}
"""The figures that each load generator reports under names of its own."""

_VLLM_LATENCY = re.compile(r"(median|std|p\d+(\.\d+)?)_(ttft|tpot|itl|e2el)_ms")


def is_raw(metric: str, generator: str) -> bool:
    return metric in RAW[generator] or bool(generator == "vllm" and _VLLM_LATENCY.fullmatch(metric))


def lower_is_better(metric: str) -> bool:
    return metric.endswith(("_ms", "_latency", "_delay")) or metric in ("duration", "failed")
