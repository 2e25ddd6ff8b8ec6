"""optuna-dashboard for one run, served on loopback only: it has no login, and it can edit."""

from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from optuna.artifacts import FileSystemArtifactStore

from optiserve.records.errors import InputError
from optiserve.report.optuna_study import STORAGE_VARIABLE, lacks_password, load_study
from optiserve.store.stored import StoredRun


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because the page polls every few seconds."""


@contextmanager
def dashboard_server(
    stored: StoredRun, port: int, storage: str | None = None
) -> Iterator[tuple[WSGIServer, str]]:
    """Yield a server that is bound but not yet serving, and the address of the run's page."""
    try:
        import optuna_dashboard  # type: ignore[import-untyped]
    except ImportError:
        raise InputError(
            "optuna-dashboard is not installed.\n"
            'Install optiserve\'s `dashboard` extra: in its checkout, pip install ".[dashboard]".'
        ) from None
    if storage is None and lacks_password(stored):
        raise InputError(
            f"This run's study is in {stored.config.optimization.storage}, whose password is not "
            f"stored.\nSet {STORAGE_VARIABLE} to the whole URL."
        )
    study = load_study(stored, storage)
    artifacts = FileSystemArtifactStore(stored.layout.artifacts)
    app = optuna_dashboard.wsgi(study._storage, artifact_store=artifacts)
    try:
        server = make_server("127.0.0.1", port, app, _Server, _QuietHandler)
    except OSError as error:
        raise InputError(
            f"Cannot listen on 127.0.0.1:{port}: {error.strerror}.\nChoose another with --port."
        ) from error
    with server:
        yield server, f"http://127.0.0.1:{server.server_port}/dashboard/studies/{study._study_id}"
