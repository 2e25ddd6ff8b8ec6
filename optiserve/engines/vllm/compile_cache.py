"""Sharing vLLM's compile cache among the servers of a node.

vLLM compiles into a folder for each configuration, and nothing stops two servers from writing the
same one at once. So a launch that may have to compile first waits for any that may be compiling
the same. Launches of other configurations, and of those already compiled, go ahead together.
"""

import fcntl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from optiserve.config.secrets import redact_settings
from optiserve.engines.vllm.environment import cache_key, compile_root
from optiserve.flags.json_fields import merge_dotted
from optiserve.records.candidate import Settings

# Two launches that differ in one of these are sure to compile into different folders.
_IN_THE_KEY = (
    *("max-num-seqs", "max-num-batched-tokens", "max-model-len", "block-size", "quantization"),
    *("tensor-parallel-size", "pipeline-parallel-size", "attention-backend", "speculative-config"),
)
# Two launches that differ only in these are sure to use the same folder.
_OUTSIDE_THE_KEY = (
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "enable-prefix-caching", "host", "port"),
    *("enable-chunked-prefill", "long-prefill-token-threshold", "scheduling-policy", "api-key"),
    *("async-scheduling", "stream-interval", "max-num-active-seqs", "max-num-scheduled-tokens"),
)
_POLL_SECONDS = 0.2
"""How often a waiting launch tries the lock again."""


@contextmanager
def turn_to_compile(
    installation: object,
    settings: Settings,
    environment: Mapping[str, str],
    while_waiting: Callable[[], None],
) -> Iterator[None]:
    """Hold the lock for compiling these settings, from before a launch until it is ready.

    `installation` is any JSON data that tells this model and vLLM from others. `while_waiting` is
    called between tries, and may raise to give up.
    """
    if settings.get("enforce-eager"):
        yield
        return
    flags = redact_settings(merge_dotted(settings))
    variables = redact_settings(
        {k: v for k, v in environment.items() if k.startswith("VLLM_") and k != "VLLM_PORT"}
    )
    # Beside what vLLM compiles, so that whoever clears that clears these too.
    folder = compile_root(environment) / "torch_compile_cache" / "optiserve"
    lock = folder / f"{cache_key(installation, [flags.get(name) for name in _IN_THE_KEY])}.lock"
    keyed = {name: value for name, value in flags.items() if name not in _OUTSIDE_THE_KEY}
    compiled = folder / f"{cache_key(installation, keyed, variables)}.compiled"
    with ExitStack() as stack:
        # Where nothing can be written or locked, vLLM's own complaint says more than ours would.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("a"))
            while not compiled.exists() and not _try_lock(file):
                while_waiting()
                time.sleep(_POLL_SECONDS)
        yield
        with suppress(OSError):
            compiled.touch()


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
