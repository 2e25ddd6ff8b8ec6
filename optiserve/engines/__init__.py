"""What serves a candidate: real vLLM, the simulator, or a table of measured rows."""
