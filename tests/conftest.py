import os

import pytest

from tests.standin.harness import StandIn

# Tests run two at a time, and a small matrix gains nothing from threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Help texts and compile caches stay out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTISERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def standin(tmp_path):
    """A stand-in `vllm`, none of whose processes may outlive the test."""
    program = StandIn(tmp_path)
    yield program
    assert program.survivors(within=20) == []
