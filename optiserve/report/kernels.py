"""Kernel libraries that vLLM said it had to do without."""

from collections.abc import Iterable, Iterator

from optiserve.records.notices import (
    Notice,
    TrialWarning,
)
from optiserve.records.trial import TrialResult
from optiserve.report.finding import Finding


def kernel_warnings(results: Iterable[TrialResult]) -> list[Notice]:
    """Each distinct warning once."""
    warnings = (warning for result in results for warning in result.warnings)
    return list(dict.fromkeys(each for each in warnings if each.kind is TrialWarning.KERNELS_OFF))


def missing_kernels(results: Iterable[TrialResult]) -> Iterator[Finding]:
    if warnings := kernel_warnings(results):
        yield Finding(
            "kernels",
            "vLLM ran without some of its kernels",
            " ".join(warning.facts["line"] for warning in warnings),
            "An installation that has them, as vLLM's container image does, may rank the settings "
            "otherwise. Install them as vLLM says, and run the study again with --new.",
        )
