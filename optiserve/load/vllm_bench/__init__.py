"""`vllm bench serve`, run as a program for each repeat."""
