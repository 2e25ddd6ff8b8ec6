"""The engines that a study file can name."""

from collections.abc import Callable
from functools import partial

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.engines.vllm.engine import VllmEngine
from optiserve.records.engine import EngineFactory

ENGINES: dict[str, Callable[[StudyConfig], EngineFactory[BenchmarkRun]]] = {
    "vllm": lambda config: partial(VllmEngine, config),
    "simulated": simulated_factory,
}
"""Each gives the factory for a study, or raises `InputError` if its engine cannot run it."""
