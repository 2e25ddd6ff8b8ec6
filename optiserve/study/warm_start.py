"""The earlier runs that `optimization.warm_start` names."""

from collections.abc import Mapping, Sequence

from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.fit import Fit
from optiserve.search.priors import EarlierRun
from optiserve.store.stored import StoredRun, read_run

_SAME_SPEED = ("model", "card", "engine")
"""A fit is taken over from a run whose identity agrees in these. Its traffic and SLO may differ."""


def earlier_runs(config: StudyConfig) -> list[StoredRun]:
    """Read those runs. An unreadable one raises `InputError`."""
    try:
        runs = [read_run(path) for path in config.optimization.warm_start]
        return [run for run in runs if run.config]
    except InputError as error:
        raise InputError(f"{config.where('optimization.warm_start')}: {error}") from None


def as_prior(stored: StoredRun) -> EarlierRun:
    """Return a run's scores for the sampler."""
    baseline = stored.config.server | stored.state.effective
    return EarlierRun(stored.searched, stored.config.objectives[0].maximize, baseline)


def earlier_fits(runs: Sequence[StoredRun], identity: Mapping[str, str]) -> list[Fit]:
    """Return the fits of the same model on the same card, with each run's first trial first."""
    return [
        estimate.fit
        for run in runs
        if all(identity.get(part) == run.state.identity.get(part) for part in _SAME_SPEED)
        for result in run.searched
        for estimate in result.estimates.values()
    ]
