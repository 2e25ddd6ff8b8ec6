import shutil

import pytest

from optiserve.store.stored import read_run
from tests.report.runs import guided_run, small_run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run in which trial 3's max-num-seqs of 32 beats the baseline's 8. Do not change it."""
    return small_run(tmp_path_factory.mktemp("finished"), hardware={"price_per_gpu_hour": 2})


@pytest.fixture
def copied(finished, tmp_path):
    """The same run in another place, to change at will."""
    return read_run(shutil.copytree(finished.layout.folder, tmp_path / "study" / "run"))


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A guided capacity study whose winner sets only max-num-seqs. Do not change it."""
    return guided_run(tmp_path_factory.mktemp("fitted"))


@pytest.fixture
def fitted_copy(fitted, tmp_path):
    return read_run(shutil.copytree(fitted.layout.folder, tmp_path / "study" / "run"))
