"""Logs and metrics that real vLLM printed, and lines in the forms that it prints on a GPU."""

import pytest

from optiserve.engines.vllm.client import parse_state
from optiserve.engines.vllm.log import ServerLog
from optiserve.records.failure import FailureKind
from tests import recorded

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


@pytest.mark.parametrize(
    ("build", "name", "context"),
    [("official", "tuned", 40960), ("official", "data-parallel", 40960), ("cpu", "tuned", 1024)],
)
def test_a_real_servers_log_and_metrics_tell_the_same(build, name, context):
    text = recorded.text(build, f"{name}.log")
    log, state = read(text), parse_state(recorded.text(build, f"{name}.metrics"))
    assert log.figures["kv_cache_tokens"] == int(state.cache_config["kv_cache_size_tokens"])
    assert (log.figures["max_model_len"], log.listening) == (context, True)
    assert log.figures["kv_cache_gib"] > 0
    assert (state.in_flight, state.preemptions, state.tokens) == (0, 0, 4 + 4)
    assert read(*text.split("\n")).figures == log.figures


@pytest.mark.parametrize(
    ("name", "kind", "quote"),
    [
        ("no-memory", FailureKind.OUT_OF_MEMORY, "To serve at least one request"),
        ("small-budget", FailureKind.INVALID_ARGUMENT, "max_num_batched_tokens (256)"),
        ("bad-choice", FailureKind.INVALID_ARGUMENT, "invalid choice: 'float12'"),
    ],
)
def test_the_cause_of_a_real_death_is_quoted(name, kind, quote):
    failure = read(*recorded.text("official", f"{name}.log").split("\n")).failure(1)
    assert failure.kind is kind
    assert quote in failure.message


def test_an_optional_import_that_failed_is_not_the_cause_of_a_later_death():
    lines = recorded.text("official", "tuned.log").split("\n")
    assert "ModuleNotFoundError: No module named 'torchcodec'" in lines
    failure = read(*lines, ERROR + "AssertionError").failure(1)
    assert (failure.kind, failure.message) == (FailureKind.CRASHED, "AssertionError")


def test_a_kernel_warning_that_each_process_repeats_is_kept_once():
    line = "W1229 05:42:27.262000 {} torch/_library/triton.py:53] Triton not available"
    assert read(line.format(71), line.format(72)).kernel_warnings == ["Triton not available"]


def test_only_warnings_that_a_kernel_library_is_off_are_kept():
    assert read(recorded.text("official", "tuned.log")).kernel_warnings == []
    off = recorded.text("official", "kernels-off.log")
    assert [line.split()[0] for line in read(off, off).kernel_warnings] == [
        "FlashInfer",
        "DeepGEMM",
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["gpu:71:71 [0] misc/shmutils.cc:87 NCCL WARN Error: failed to extend /dev/shm/nccl-x"],
        [
            ERROR + "torch.distributed.DistBackendError: NCCL error: unhandled system error",
            ERROR + "Error while creating shared memory segment /dev/shm/nccl-x, error: "
            "Cannot allocate memory (12)",
        ],
        [ERROR + "RuntimeError: Insufficient space in /dev/shm for the queue: 160 MiB required"],
        [ERROR + "torch._inductor.exc.InductorError: InvalidCxxCompiler: No working C++ compiler"],
        ["/tmp/a/cuda_utils.c:5:10: fatal error: Python.h: No such file or directory"],
        [ERROR + "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'"],
        [ERROR + "RuntimeError: Could not find nvcc and default cuda_home doesn't exist"],
        [
            ERROR
            + "RuntimeError: Error 804: forward compatibility was attempted on non supported HW"
        ],
        ["/bin/sh: 1: nvcc: not found"],
        ["cuda.py:1: UserWarning: CUDA initialization: Error 803: system has unsupported display"],
        [ERROR + "PermissionError: [Errno 13] Permission denied: '/u/.cache/vllm/modelinfos'"],
        ["ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"],
    ],
)
def test_what_a_machine_lacks_is_blamed_on_it_for_good(lines):
    failure = read(*lines, ERROR + "subprocess.CalledProcessError: status 1", CLOSING).failure(1)
    assert failure.kind is FailureKind.BROKEN_MACHINE
    assert failure.lasting
    assert failure.remedy in str(failure)


def test_a_tool_that_was_only_looked_for_does_not_hide_the_real_cause():
    log = read("/bin/sh: 1: nvcc: not found", ERROR + "torch.OutOfMemoryError: CUDA out of memory.")
    assert log.failure(1).kind is FailureKind.OUT_OF_MEMORY


@pytest.mark.parametrize("before", [0, 30_000])
def test_a_cause_is_found_before_and_after_a_flood_of_other_errors(before):
    noise = ERROR + "vllm.v1.engine.exceptions.EngineDeadError: see above\n"
    log = read(noise * before, ERROR + "torch.OutOfMemoryError: CUDA out of memory.")
    for _ in range(0 if before else 30):
        log.read(noise * 1000)
    assert log.failure(1).kind is FailureKind.OUT_OF_MEMORY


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
