"""The database that holds a run's Optuna study: its address, opening it, and its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from optiserve.config.study import StudyConfig
from optiserve.records.errors import InputError, OptiserveError
from optiserve.store.layout import Layout

_CONNECT_ARGS = {"sqlite": {"timeout": 120}, "postgresql": {"connect_timeout": 15}}
"""Seconds to wait. A dashboard, a backup or a notebook may hold SQLite's lock for a while."""


def public_url(url: URL) -> str:
    """Return the URL without its password and query, for messages."""
    return url.set(query={}).render_as_string(hide_password=True)


def storage_url(config: StudyConfig, layout: Layout) -> URL:
    if config.optimization.storage is None:
        return URL.create("sqlite", database=str(layout.database))
    return _parse(config.optimization.storage)


def study_name(config: StudyConfig, layout: Layout) -> str:
    """Return the study's name. In a shared database it also names the run, as there are many."""
    name = config.experiment.name
    return name if config.optimization.storage is None else f"{name}/{layout.folder.name}"


def open_storage(url: URL) -> optuna.storages.RDBStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    options = {"connect_args": {**_CONNECT_ARGS.get(url.get_backend_name(), {})}}
    try:
        with storage_errors(url):
            text = url.render_as_string(hide_password=False)
            return optuna.storages.RDBStorage(
                text, engine_kwargs={**options, "pool_pre_ping": True}
            )
    except ImportError as error:
        raise InputError(
            f"optimization.storage needs a driver for {url.drivername} that is not installed.\n"
            "For PostgreSQL, install optiserve's `postgres` extra."
        ) from error


def check_storage(config: StudyConfig) -> None:
    """Fail before any run folder exists if the user's own database cannot be reached."""
    if config.optimization.storage is not None:
        open_storage(_parse(config.optimization.storage)).engine.dispose()


@contextmanager
def open_study(config: StudyConfig, layout: Layout) -> Iterator[optuna.Study]:
    """Create or load the run's study. Storage errors inside the block become `OptiserveError`."""
    url = storage_url(config, layout)
    storage = open_storage(url)
    try:
        with storage_errors(url):
            yield create_study(config, storage, study_name(config, layout))
    finally:
        storage.remove_session()
        storage.engine.dispose()


def create_study(
    config: StudyConfig, storage: optuna.storages.BaseStorage | None, name: str
) -> optuna.Study:
    """Create or load a study with these objectives. With no storage, it lives in memory."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    way = optuna.study.StudyDirection
    directions = [way.MAXIMIZE if one.maximize else way.MINIMIZE for one in config.objectives]
    study = optuna.create_study(
        storage=storage, study_name=name, directions=directions, load_if_exists=True
    )
    # `Study.set_metric_names` writes this attribute, with a warning that it is experimental.
    labels = [objective.label for objective in config.objectives]
    study._storage.set_study_system_attr(study._study_id, "study:metric_names", labels)
    study.set_user_attr("engine", config.engine.kind)
    return study


def attach_logs(study: optuna.Study, number: int, trial_folder: Path, artifacts: Path) -> None:
    """List a trial's logs in optuna-dashboard. Optuna allows it only while the trial runs."""
    storage = study._storage
    trial = storage.get_trial(
        storage.get_trial_id_from_study_id_trial_number(study._study_id, number)
    )
    if trial.state.is_finished():
        return
    artifacts.mkdir(exist_ok=True)
    for name in ("command.txt", "server.log", "benchmark.log"):
        if (trial_folder / name).exists():
            optuna.artifacts.upload_artifact(
                artifact_store=optuna.artifacts.FileSystemArtifactStore(artifacts),
                file_path=str(trial_folder / name),
                study_or_trial=trial,
                storage=storage,
                mimetype="text/plain",
            )


@contextmanager
def storage_errors(url: URL) -> Iterator[None]:
    """Turn a database error into an `OptiserveError` that has a remedy and no password."""
    try:
        yield
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        root = error if isinstance(error, SQLAlchemyError) else error.__cause__
        cause = " ".join(str(getattr(root, "orig", None) or root or error).split())
        if url.password:
            cause = cause.replace(url.password, "***")
        remedy = "Check the database, then run the same command to go on."
        if url.get_backend_name() == "sqlite":
            remedy = (
                "Check the disk, then run the same command to go on. If the file is damaged, "
                "delete it: it is rebuilt from the trials' own files."
            )
        where = public_url(url)
        raise OptiserveError(f"The Optuna storage {where} failed: {cause}\n{remedy}") from None


def _parse(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise InputError(
            "optimization.storage is not a database URL.\n"
            "Write it as postgresql://USER:${PASSWORD}@HOST/DATABASE or sqlite:///FILE."
        ) from None
    # SQLAlchemy's default driver differs by version; ours is the one that the extra installs.
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    return url
