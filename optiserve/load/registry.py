"""The load generators that a study can name, and what the rest of the package asks of them."""

import contextlib
import importlib.metadata

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.load.guidellm.spec import GuideLlmSpec
from optiserve.load.timeouts import counted_timeout
from optiserve.load.vllm_bench.spec import VllmBenchSpec
from optiserve.records.load import GeneratorSpec

GENERATORS: dict[str, GeneratorSpec[StudyConfig, BenchmarkRun]] = {
    "guidellm": GuideLlmSpec(),
    "vllm": VllmBenchSpec(),
}
"""The keys are the values of `benchmark.engine`."""


def installed_versions() -> dict[str, str]:
    """Return the version of each generator's Python distribution, where it is installed."""
    versions = {}
    for package in filter(None, (spec.package for spec in GENERATORS.values())):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def benchmark_timeout(config: StudyConfig, run: BenchmarkRun) -> float:
    """Return `timeouts.benchmark`, or else a limit that follows from the run's own length."""
    if config.timeouts.benchmark is not None:
        return config.timeouts.benchmark
    if run.workload is not None:
        return counted_timeout(run.workload.arrival_seconds)
    return GENERATORS[config.benchmark.engine].timeout(run) or counted_timeout(0)
