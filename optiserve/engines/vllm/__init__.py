"""The real engine: the `vllm` program, run as a server and watched from outside."""
