"""A Ray whose private switches have moved is never started."""

import subprocess
from pathlib import Path

import pytest
import ray

from optiserve.cluster.connection import existing_ray, private_ray
from optiserve.records.errors import OptiserveError

PACKAGE = Path(ray.__file__).parent


@pytest.fixture
def renamed(tmp_path, monkeypatch):
    """Points `ray.__file__` at a copy of Ray with one change. Starting anything fails the test."""

    def mirror(source, copy, parts, old):
        copy.mkdir()
        for path in source.iterdir():
            if path.name != parts[0]:
                (copy / path.name).symlink_to(path)
            elif parts[1:]:
                mirror(path, copy / path.name, parts[1:], old)
            elif old:
                (copy / path.name).write_bytes(path.read_bytes().replace(old.encode(), b"moved"))

    def change(file, old):
        mirror(PACKAGE, tmp_path / "ray", Path(file).parts, old)
        monkeypatch.setattr(ray, "__file__", str(tmp_path / "ray" / "__init__.py"))
        monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("Ray was started"))

    return change


@pytest.mark.parametrize(
    ("file", "old"),
    [
        ("_private/node.py", "start_api_server"),
        ("_private/ray_constants.py", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
        ("_private/services.py", "ENABLE_RAY_CLUSTER"),
        ("_common/usage/usage_lib.py", "RAY_USAGE_STATS_REPORT_URL"),
        ("dashboard/modules/usage_stats/usage_stats_head.py", "ray_bootstrap_config"),
        ("core/src/ray/raylet/raylet", "worker_niceness"),
        ("_common/usage/usage_constants.py", ""),
    ],
)
def test_a_private_ray_is_not_started(renamed, file, old):
    renamed(file, old)
    said = f"was not started.*{file} .*{old or 'is gone'}.*\nRun `pip install"
    with pytest.raises(OptiserveError, match=said), private_ray(1):
        pass


def test_a_cluster_is_not_joined(renamed):
    renamed("_private/worker.py", "listen_error_messages")
    with (
        pytest.raises(OptiserveError, match="listen_error_messages"),
        existing_ray("127.0.0.1:0", "study.yaml:1"),
    ):
        pass
