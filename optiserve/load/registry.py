"""The load generators that a study can name."""

from collections.abc import Mapping, Sequence

from optiserve.config.study import StudyConfig
from optiserve.load.generator import LoadGenerator
from optiserve.load.guidellm.generator import GuideLlm
from optiserve.load.vllm_bench.generator import VllmBench


def load_generator(
    config: StudyConfig,
    environment: Mapping[str, str],
    vllm_command: Sequence[str],
    cores: tuple[int, ...],
) -> LoadGenerator:
    """The study's load generator, kept to `cores` if there are any. It starts nothing yet."""
    if config.benchmark.engine == "vllm":
        return VllmBench(config, environment, vllm_command, cores)
    return GuideLlm(config, environment, cores)
