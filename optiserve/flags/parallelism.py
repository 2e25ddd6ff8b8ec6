"""The flags that spread a server over several GPUs."""

import math

from optiserve.records.candidate import Settings

PARALLEL_SIZES = (
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "data-parallel-size",
    "prefill-context-parallel-size",
)
"""Their product is the number of GPUs that a server takes."""


def gpus_needed(settings: Settings) -> int:
    """Return how many GPUs a server with these settings takes."""
    return math.prod(
        size for name in PARALLEL_SIZES if isinstance(size := settings.get(name), int) and size
    )
