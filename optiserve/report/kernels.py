"""Kernel libraries that vLLM said it had to do without."""

from collections.abc import Iterable, Iterator

from optiserve.records.phrases import KERNELS_OFF
from optiserve.records.trial import TrialResult
from optiserve.report.finding import Finding


def kernel_warnings(results: Iterable[TrialResult]) -> list[str]:
    """Each distinct warning once."""
    warnings = (warning for result in results for warning in result.warnings)
    return list(dict.fromkeys(each for each in warnings if each.startswith(KERNELS_OFF)))


def missing_kernels(results: Iterable[TrialResult]) -> Iterator[Finding]:
    if warnings := kernel_warnings(results):
        yield Finding(
            "kernels",
            "vLLM ran without some of its kernels",
            " ".join(warning.removeprefix(KERNELS_OFF) for warning in warnings),
            "An installation that has them, as vLLM's container image does, may rank the settings "
            "otherwise. Install them as vLLM says, and run the study again with --new.",
        )
