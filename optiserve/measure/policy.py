"""The failure policy: how many failed requests a benchmark may have and still be scored."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from optiserve.measure.metrics import measured
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.request import LoadLevel


def check_failures(levels: Sequence[LoadLevel], max_percentage: float) -> Failure | None:
    """The first breach, if any. The bound is inclusive, and each level needs one success.

    Errors in a warm-up or cool-down count too. Requests cut off at the deadline do not.
    """
    if not levels:
        return Failure(FailureKind.FAILED_REQUESTS, "the load generator sent no request")
    for level in levels:
        ended = [request for request in level.requests if request.status != "cut_off"]
        errors = Counter(request.error for request in ended if request.status == "error")
        failed = errors.total()
        too_many = 100 * failed > Fraction(str(max_percentage)) * len(ended)
        if failed and (too_many or failed == len(ended)):
            cause = " ".join((errors.most_common(1)[0][0] or "no reason given").split())[:300]
            return Failure(
                FailureKind.FAILED_REQUESTS,
                f"{failed} of {len(ended)} requests failed (limit {max_percentage:g}%): {cause}",
            )
        if not any(request.status == "ok" for request in measured(level)):
            return Failure(
                FailureKind.FAILED_REQUESTS,
                "no request finished inside the measured window; give the run more time",
            )
    return None
