"""The samplers, side by side: each proposes points of the space, the most wanted first."""
