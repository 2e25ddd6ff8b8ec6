"""The failure policy: how many failed requests a benchmark may have and still be scored."""

from collections.abc import Sequence
from fractions import Fraction

from optiserve.records.failure import Failure, FailureKind
from optiserve.records.request import LoadLevel
from optiserve.scoring.metrics import measured
from optiserve.scoring.refusals import diagnose


def check_failures(
    levels: Sequence[LoadLevel], max_percentage: float, context: int | None = None
) -> Failure | None:
    """Return the first breach, if any. The bound is inclusive, and each level needs one success.

    Errors in a warm-up or cool-down count too. Requests cut off at the deadline do not.
    `context` is the server's `max-model-len`, which may explain replies that came short.
    """
    if not levels:
        return Failure(FailureKind.FAILED_REQUESTS, "the load generator sent no request")
    for level in levels:
        ended = [request for request in level.requests if request.status != "cut_off"]
        failed = sum(request.status == "error" for request in ended)
        too_many = 100 * failed > Fraction(str(max_percentage)) * len(ended)
        if failed and (too_many or failed == len(ended)):
            cause = diagnose([level], context)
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
