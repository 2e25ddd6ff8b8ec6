"""Where a launch's loads begin, given the launches before it."""

from optiserve.flags.equality import changed
from optiserve.records.fit import CapacityEstimate
from optiserve.records.measurement import ServerFacts
from optiserve.records.trial import Trial, TrialResult
from optiserve.scoring.common_load import COMMON_SHARE, first_scored_rate
from optiserve.scoring.estimator import Start
from optiserve.scoring.reading import Expectation
from optiserve.study.context import Context


def start_of(context: Context, trial: Trial, run: str, server: ServerFacts) -> Start:
    """Return the launched server as the datasheet has it, with the fit of the likest trial."""
    ours = trial.candidate
    model, is_known = context.predictor.server(context.config.launch(ours), server)

    def distance(other: TrialResult) -> int:
        theirs = other.candidate
        return len(changed(ours.params | ours.env, theirs.params | theirs.env))

    fitted = [result for result in reversed(context.run.searched) if run in result.estimates]
    if not fitted:
        return Start(model, is_known, next(iter(context.earlier_fits), None))
    nearest = min(fitted, key=distance)
    estimate = nearest.estimates[run]
    return Start(model, is_known, estimate.fit, Expectation.of(estimate), not distance(nearest))


def common_rate(context: Context, run: str, found: CapacityEstimate | None = None) -> float | None:
    """Return the rate at which every trial's latency is measured, or None if it is not set yet.

    The first launch to find its capacity sets it, by passing what it `found`.
    """
    if rate := first_scored_rate(context.run.searched, run) or (
        found and COMMON_SHARE * found.rate
    ):
        context.common_rates.setdefault(run, rate)
    return context.common_rates.get(run)
