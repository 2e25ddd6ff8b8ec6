"""Logs in the forms that vLLM's source gives them."""

import pytest

from optiserve.engines.vllm.client import parse_state
from optiserve.engines.vllm.log import ServerLog
from optiserve.records.failure import FailureKind

INFO = "\x1b[0;36m(EngineCore_DP0 pid=71)\x1b[0;0m INFO 12-01 10:00:00 [worker.py:1] "
ERROR = "(Worker_TP1 pid=72) ERROR 12-01 10:00:01 [core.py:2] "
CLOSING = (
    "(APIServer pid=70) RuntimeError: Engine core initialization failed. See root cause above."
)


def read(*lines):
    log = ServerLog()
    for line in lines:
        log.read(line)
    return log


def test_the_final_cache_size_and_the_backend_table_are_read():
    lines = [
        "Model loading took 15.27 GiB memory and 3.5 seconds",
        "Backends selected for Qwen3ForCausalLM (m):",
        "| attention | all layers | FLASHINFER |",
        "Available KV cache memory: 55.10 GiB",
        "Extended KV cache to 6400 blocks (57.25 GiB).",
        "GPU KV cache size: 409,600 tokens",
        "Maximum concurrency for 40,960 tokens per request: 10.00x",
    ]
    log = read(*(INFO + line for line in lines))
    assert log.attention_backend == "FLASHINFER"
    assert log.figures == {
        "weights_gib": 15.27,
        "kv_cache_gib": 57.25,
        "kv_cache_tokens": 409600,
        "max_model_len": 40960,
        "max_concurrency": 10,
    }


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", FailureKind.OUT_OF_MEMORY),
        (
            "ValueError: To serve at least one request with the model's max",
            FailureKind.OUT_OF_MEMORY,
        ),
        (
            "ValueError: Free memory on device (1/80 GiB) is less than desired",
            FailureKind.OUT_OF_MEMORY,
        ),
        ("  Value error, Total number of heads must be divisible by", FailureKind.INVALID_ARGUMENT),
        ("vllm serve: error: argument --dtype: invalid choice", FailureKind.INVALID_ARGUMENT),
        ("NotImplementedError: Pipeline parallelism is not supported", FailureKind.UNSUPPORTED),
        (
            "torch.distributed.DistNetworkError: code: -98, name: EADDRINUSE",
            FailureKind.PORT_IN_USE,
        ),
        ("OSError: [Errno 28] No space left on device", FailureKind.BROKEN_MACHINE),
        ("AssertionError", FailureKind.CRASHED),
    ],
)
def test_the_cause_is_found_among_lines_that_only_look_like_one(cause, kind):
    log = read(
        INFO + "Free memory on device (79/80 GiB). If you run out of memory, lower it.",
        "WARNING 12-01 10:00:00 [x.py:1] ModuleNotFoundError: No module named 'triton'",
        "This CPU instruction is not supported, falling back",
        ERROR + "Traceback (most recent call last):",
        ERROR + '    raise ValueError("No available memory for the cache blocks")',
        ERROR + "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig",
        ERROR + cause,
        *[ERROR + '  File "core.py", line 1, in run'] * 2000,
        CLOSING,
    )
    failure = log.failure(1)
    assert (failure.kind, failure.message) == (kind, cause.strip())


def test_an_error_that_the_server_survived_is_not_the_cause_of_its_death():
    log = read(ERROR + "ValueError: this format is not supported")
    log.mark_healthy()
    log.read(INFO + "Avg prompt throughput: 1.0 tokens/s")
    failure = log.failure(-11)
    assert failure.kind is FailureKind.CRASHED
    assert "signal 11" in failure.message
    assert "Avg prompt throughput" in failure.message


def test_metrics_are_summed_over_data_parallel_engines():
    series = {
        "num_requests_running": (3, 4),
        "num_requests_waiting": (1, 0),
        "num_requests_waiting_by_reason": (1, 0),
        "kv_cache_usage_perc": (0.25, 0.75),
        "prefix_cache_hits_total": (10, 20),
        "prefix_cache_hits_created": (1.7e9, 1.7e9),
    }
    page = "".join(
        f'vllm:{name}{{engine="{engine}",model_name="a b}}"}} {value}\n'
        for name, values in series.items()
        for engine, value in enumerate(values)
    )
    state = parse_state(page)
    assert (state.running, state.waiting, state.kv_usage, state.prefix_hits) == (7, 1, 0.75, 30)
    assert parse_state("process_open_fds 12\n") is None
