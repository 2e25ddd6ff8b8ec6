"""The requests that a workload stands for."""
