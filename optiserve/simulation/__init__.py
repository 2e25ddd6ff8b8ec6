"""vLLM's scheduler in virtual time, over any function that gives the duration of a step."""
