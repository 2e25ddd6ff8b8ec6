import os

import pytest

from tests.load.driver import Driver
from tests.standin.harness import StandIn


@pytest.fixture(scope="package")
def guidellm(tmp_path_factory):
    """One warm GuideLLM for every test, with several senders, in surroundings that must not count.

    The proxy is a port of this machine that nothing can listen on.
    """
    home = StandIn(tmp_path_factory.mktemp("guidellm"))
    environment = {
        **os.environ,
        "http_proxy": "http://127.0.0.1:0",
        "no_proxy": "",
        "NO_PROXY": "",
        "GUIDELLM__MAX_CONCURRENCY": "0",
    }
    with Driver("guidellm", home, environment, GUIDELLM__MAX_WORKER_PROCESSES="3") as driver:
        yield driver


@pytest.fixture
def bench(standin):
    with Driver("vllm", standin) as driver:
        yield driver


@pytest.fixture(params=["guidellm", "bench"])
def either(request):
    return request.getfixturevalue(request.param)
