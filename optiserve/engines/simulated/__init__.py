"""vLLM's scheduler in virtual time, on the step-time model."""
