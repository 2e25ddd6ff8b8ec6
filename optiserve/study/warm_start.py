"""The earlier runs that `optimization.warm_start` names."""

from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.search.priors import EarlierRun
from optiserve.store.stored import read_run


def earlier_runs(config: StudyConfig) -> list[EarlierRun]:
    """Read those runs as priors for the sampler. An unreadable one raises `InputError`."""
    priors = []
    for path in config.optimization.warm_start:
        try:
            stored = read_run(path)
            baseline = stored.config.server | stored.state.effective
            priors.append(
                EarlierRun(stored.searched, stored.config.objectives[0].maximize, baseline)
            )
        except InputError as error:
            raise InputError(f"{config.where('optimization.warm_start')}: {error}") from None
    return priors
