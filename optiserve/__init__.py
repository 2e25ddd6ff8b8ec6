"""Finds the vLLM settings that serve the most requests inside a latency target."""

from optiserve.api import load_config, load_run, run_study
from optiserve.records.errors import InputError, OptiserveError

__all__ = ["InputError", "OptiserveError", "load_config", "load_run", "run_study"]
