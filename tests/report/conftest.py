import shutil

import pytest

from optiserve.store.stored import read_run
from tests.report.runs import small_run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run in which trial 3's max-num-seqs of 32 beats the baseline's 8. Do not change it."""
    return small_run(tmp_path_factory.mktemp("finished"), hardware={"price_per_gpu_hour": 2})


@pytest.fixture
def copied(finished, tmp_path):
    """The same run in another place, to change at will."""
    return read_run(shutil.copytree(finished.layout.folder, tmp_path / "study" / "run"))
