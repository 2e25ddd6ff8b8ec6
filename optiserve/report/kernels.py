"""Kernel libraries that vLLM said it had to do without."""

from collections.abc import Iterable

from optiserve.records.notices import Notice, TrialWarning
from optiserve.records.trial import TrialResult


def kernel_warnings(results: Iterable[TrialResult]) -> list[Notice]:
    """Return these launches' warnings about missing kernels, each distinct one once."""
    warnings = (warning for result in results for warning in result.warnings)
    return list(dict.fromkeys(each for each in warnings if each.kind is TrialWarning.KERNELS_OFF))
