"""Workers in the test's own process, for studies that go through the command or `run_study`."""

from unittest import mock

from tests.studies import local_pool


def workers_in_process():
    """A context in which no study waits for Ray to start."""
    return mock.patch(
        "optiserve.study.session._ray_pool",
        lambda config, slots, factory, notify: local_pool(config, slots, factory),
    )
