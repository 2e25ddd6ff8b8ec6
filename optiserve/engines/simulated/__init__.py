"""An engine that needs no GPU: the simulated scheduler on the planner's step time."""
