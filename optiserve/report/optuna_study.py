"""A stored run's Optuna study: its own database, or a copy made from its trial files."""

import os
from pathlib import Path

import optuna
from sqlalchemy import URL

from optiserve.config.secrets import REDACTED
from optiserve.records.errors import InputError
from optiserve.store.database import (
    open_storage,
    public_url,
    storage_errors,
    storage_url,
    study_name,
)
from optiserve.store.mirror import rebuild_study
from optiserve.store.stored import StoredRun

STORAGE_VARIABLE = "OPTISERVE_STORAGE"


def lacks_password(stored: StoredRun) -> bool:
    """Return whether the study lies in a database whose password was kept out of the run."""
    redacted = REDACTED in (stored.config.optimization.storage or "")
    return redacted and not os.environ.get(STORAGE_VARIABLE)


def load_study(stored: StoredRun, storage: str | None = None) -> optuna.Study:
    """Open the run's study, from `storage` if given. With no database, rebuild it in memory."""
    config = stored.config
    url, name = _url(stored, storage), study_name(config, stored.layout)
    if url is None:
        return rebuild_study(config, stored.state.effective, stored.searched, name)
    try:
        with storage_errors(url):
            return optuna.load_study(study_name=name, storage=open_storage(url))
    except KeyError:
        raise InputError(
            f"{public_url(url)} holds no study named {name}.\n"
            "Name the database that the study ran with."
        ) from None


def _url(stored: StoredRun, storage: str | None) -> URL | None:
    config = stored.config
    if storage is None and lacks_password(stored):
        return None
    fallback = config.optimization.storage
    if fallback is not None:
        fallback = os.environ.get(STORAGE_VARIABLE) or fallback
    url = storage_url(config.with_value("optimization.storage", storage or fallback), stored.layout)
    # Opening a SQLite file that is not there would make an empty one.
    if url.get_backend_name() != "sqlite" or Path(url.database or "").is_file():
        return url
    if storage:
        raise InputError(f"{url.database} does not exist.\nName the study's own database.")
    return None
