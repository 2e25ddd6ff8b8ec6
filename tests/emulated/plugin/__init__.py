"""The part that runs inside vLLM. Its modules are the only ones in the project that import it."""

import os

# A server that is started by hand stays on this machine too.
LOOPBACK_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
}


def register():
    """vLLM calls this as it starts, through the entry point that `install.py` writes."""
    for name, value in LOOPBACK_ONLY.items():
        os.environ.setdefault(name, value)
    return f"{__name__}.platform.EmulatedPlatform"
