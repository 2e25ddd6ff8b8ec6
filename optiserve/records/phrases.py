"""The words by which a report knows a stored warning or note.

Runs keep these as plain text, so a phrase that is reworded is no longer found in older runs.
"""

CLIENT_SATURATED = "A client process used a whole core"
CLIENT_LATE = "The client sent over"
"""Each begins a warning whose first sentence is the cause, and whose rest is the remedy."""

CPU_CACHE_CHOSEN = "it ran with VLLM_CPU_KVCACHE_SPACE="
"""In a server's warning, followed by the GiB that the engine chose."""

KERNELS_OFF = "vLLM lacks kernels here that its container image has. It says: "
"""Begins a server's warning, and is followed by vLLM's own."""

ACCURACY_UNTESTED = "Accuracy was not tested"
"""Begins a note of the verdict."""

CUT_SHORT = "the stream ended after"
STOPPED_EARLY = "the server stopped the reply at an end token, though it was sent ignore_eos"
"""Each begins the error of a request whose reply is shorter than the length forced on it."""
