"""A study's folder means its newest run, whatever has become of `latest`."""

import shutil

import pytest

import optiserve
from optiserve.store.stored import read_run
from tests.compatibility.observed import command
from tests.studies import latest, merged, run_here, simulated_study
from tests.study.watch import Watch, halted


def small_study(folder):
    return simulated_study(
        folder,
        workload={"requests": 32},
        tune={"max-num-seqs": [32]},
        benchmark={"repeats": 1},
        analysis={"finalist_validation": False},
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A finished run, and a newer one that stopped after its baseline."""
    study = small_study(tmp_path_factory.mktemp("original"))
    run_here(study)
    halted(study, 2)
    return latest(study).parent


@pytest.fixture
def study(tmp_path):
    return small_study(tmp_path)


def copied(original, study, link):
    """The study's folder with this done to its link. Returns the newest run."""
    path = latest(study)
    shutil.copytree(original, path.parent, symlinks=link != "followed")
    if link != "followed":
        path.unlink()
    if link == "dangling":
        path.symlink_to("20200101-000000-000000")
    if link == "as-text":
        path.write_text((original / "latest").readlink().name)
    return max(path.parent.glob("2*")).resolve()


@pytest.mark.parametrize(
    "link", ["followed", "absent", "dangling", pytest.param("as-text", marks=pytest.mark.slow)]
)
def test_the_newest_run_is_read_and_goes_on(original, study, link):
    newest, watch = copied(original, study, link), Watch()
    names = [newest.parent, latest(study)]
    assert [optiserve.load_run(name).folder for name in names] == [newest, newest]
    assert run_here(study, watch, resume=latest(study)).layout.folder == newest
    assert watch.launched == [(1, None)]
    assert latest(study).resolve() == newest
    assert "--max-num-seqs 32" in command("export", newest.parent).stdout
    assert run_here(study).layout.folder == latest(study).resolve() != newest


def test_the_same_command_keeps_a_copy_and_says_where(original, study):
    newest, watch = copied(original, study, "followed"), Watch()
    run_here(study, watch)
    assert str(newest / "report.html") in command("report", newest.parent).stdout
    (copy,) = newest.parent.glob("latest-copy-*")
    assert len(read_run(copy).searched) == 1
    assert any(str(copy) in notice for notice in watch.notices)


@pytest.mark.slow
def test_a_warm_start_learns_from_a_study_with_no_link(original, study, tmp_path):
    earlier = copied(original, study, "absent").parent
    warm = {"optimization": {"trials": 1, "warm_start": [str(earlier)]}}
    assert run_here(merged(small_study(tmp_path / "next"), warm)).state.status == "completed"


def test_a_copy_that_holds_later_work_is_the_run(original, study):
    newest = copied(original, study, "absent")
    further = shutil.copytree(newest, newest.parent.parent / "elsewhere" / newest.name)
    run_here(study, resume=further)
    further.rename(latest(study))
    assert optiserve.load_run(newest.parent).status == "completed"


def test_a_link_to_an_older_run_is_followed(original, study):
    oldest = min(copied(original, study, "absent").parent.glob("2*"))
    latest(study).symlink_to(oldest.name)
    assert optiserve.load_run(oldest.parent).folder == oldest
