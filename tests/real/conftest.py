import pytest

from tests.emulated import machine


@pytest.fixture(scope="session")
def emulated_folder(tmp_path_factory):
    """One for all tests, since vLLM takes ten seconds more to start with an empty cache."""
    return tmp_path_factory.mktemp("emulated")


@pytest.fixture(scope="session")
def h100s(emulated_folder):
    """The environment of a machine with two emulated H100s, and no delay in their start-up."""
    return machine.environment(emulated_folder, "h100_instant", 2)
