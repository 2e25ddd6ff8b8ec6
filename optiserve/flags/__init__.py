"""vLLM's flags: their spelling, help and rendering, and what they imply for GPUs and output."""
