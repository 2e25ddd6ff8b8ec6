"""A stored run's Optuna study: its own database, or a copy made from its trial files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState
from sqlalchemy import URL

from optiserve.config.dimension import is_number
from optiserve.config.secrets import REDACTED
from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError
from optiserve.records.trial import TrialResult
from optiserve.report.wording import setting
from optiserve.store.database import (
    create_study,
    open_storage,
    storage_errors,
    storage_url,
    study_name,
)
from optiserve.store.stored import StoredRun

STORAGE_VARIABLE = "OPTISERVE_STORAGE"

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


def lacks_password(stored: StoredRun) -> bool:
    """Whether the study lies in a database whose password was kept out of the run."""
    redacted = REDACTED in (stored.config.optimization.storage or "")
    return redacted and not os.environ.get(STORAGE_VARIABLE)


def load_study(stored: StoredRun, storage: str | None = None) -> optuna.Study:
    """From `storage` if given. With no database at hand, it is rebuilt in memory."""
    config = stored.config
    url = _url(stored, storage)
    if url is None:
        study = create_study(config, None, study_name(config, stored.layout))
        add_results(study, stored.searched)
        return study
    name = study_name(config, stored.layout)
    try:
        with storage_errors(url):
            return optuna.load_study(study_name=name, storage=open_storage(url))
    except KeyError:
        where = url.set(query={}).render_as_string(hide_password=True)
        raise InputError(
            f"{where} holds no study named {name}.\nName the database that the study ran with."
        ) from None


def add_results(study: optuna.Study, results: Sequence[TrialResult]) -> None:
    """Fill an empty study, so that each trial keeps its number."""
    params = {result.number: _params(result) for result in results}
    seen: dict[str, list[Any]] = {}
    for values in params.values():
        for name, value in values.items():
            seen.setdefault(name, []).append(value)
    distributions = {name: _distribution(values) for name, values in seen.items()}
    by_number = {result.number: result for result in results}
    for number in range(max(by_number, default=-1) + 1):
        if (result := by_number.get(number)) is None:
            lost = {"reason": "the run holds no result for this trial"}
            study.add_trial(optuna.create_trial(state=TrialState.FAIL, user_attrs=lost))
            continue
        study.add_trial(
            optuna.create_trial(
                state=_STATES[result.state],
                values=result.values if result.state == "complete" else None,
                params=params[number],
                distributions={name: distributions[name] for name in params[number]},
                user_attrs={"reason": str(result.failure)} if result.failure else {},
            )
        )


def with_storage(config: StudyConfig, storage: str | None) -> StudyConfig:
    optimization = config.optimization.model_copy(update={"storage": storage})
    return config.model_copy(update={"optimization": optimization})


def _url(stored: StoredRun, storage: str | None) -> URL | None:
    config = stored.config
    if storage is None and lacks_password(stored):
        return None
    fallback = config.optimization.storage
    if fallback is not None:
        fallback = os.environ.get(STORAGE_VARIABLE) or fallback
    url = storage_url(with_storage(config, storage or fallback), stored.layout)
    # Opening a SQLite file that is not there would make an empty one.
    if url.get_backend_name() != "sqlite" or Path(url.database or "").is_file():
        return url
    if storage:
        raise InputError(f"{url.database} does not exist.\nName the study's own database.")
    return None


def _params(result: TrialResult) -> dict[str, Any]:
    values = {**result.candidate.params, **result.candidate.env}
    return {name: value if is_number(value) else setting(value) for name, value in values.items()}


def _distribution(values: list[Any]) -> BaseDistribution:
    if all(map(is_number, values)):
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(list(dict.fromkeys(values)))
