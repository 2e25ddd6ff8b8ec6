"""A deleted trial is named and measured again, and takes no other with it."""

import shutil
from dataclasses import replace

import pytest

from optiserve.records.failure import FailureKind, StepFailed
from optiserve.report.diagnosis import diagnose
from optiserve.store.stored import read_run
from tests.compatibility.observed import command
from tests.studies import merged, run_here, simulated_study
from tests.study.scripted import LAUNCH_SECONDS, Script
from tests.study.watch import Halted, Watch

RERUN = "finalists/after-0004/round-1/0003"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return simulated_study(
        tmp_path_factory.mktemp("whole"),
        workload={"requests": 32},
        benchmark={"repeats": 1},
        analysis={"finalist_validation": {"top_k": 1}},
    )


@pytest.fixture(scope="module")
def whole(study):
    return run_here(study)


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole.layout.folder, tmp_path / whole.layout.folder.name)


def delete(folder, paths):
    for path in (folder / name for name in paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def launches(run):
    return {(result.number, result.trial.round): result for result in (*run.searched, *run.reruns)}


@pytest.mark.parametrize(
    ("deleted", "lost"),
    [
        (["trials/0000"], [(0, None)]),
        (["trials/0001/trial.json"], [(1, None)]),
        (["trials/0002"], [(2, None)]),
        (["trials/0003"], [(3, None)]),
        ([RERUN], [(3, 1)]),
        (
            ["trials/0000", "trials/0003", f"{RERUN}/trial.json", "study.db", "result.json"],
            [(0, None), (3, None), (3, 1)],
        ),
    ],
    ids=["baseline", "first-by-its-file", "middle", "last-and-winner", "rerun", "several"],
)
def test_it_is_named_and_it_alone_is_launched_again(study, whole, folder, deleted, lost):
    delete(folder, deleted)
    kept = {key: result for key, result in launches(whole).items() if key not in lost}
    assert launches(read_run(folder)) == kept
    said, page = command("report", folder).stdout, (folder / "report.html").read_text()
    watch = Watch()
    resumed = run_here(study, watch, resume=folder)
    for name in deleted[: len(lost)]:
        assert all(name in text for text in (said, page, " ".join(watch.notices)))
    assert watch.launched == lost
    assert kept.items() <= launches(resumed).items()
    assert (resumed.damaged, resumed.state.verdict) == ([], whole.state.verdict)


def test_it_is_still_named_after_a_resume_that_did_not_get_to_it(study, whole, folder):
    delete(folder, ["trials/0003"])
    with pytest.raises(Halted):
        run_here(study, Watch(halt=1), resume=folder)
    stored = read_run(folder)
    assert stored.reruns == whole.reruns
    assert diagnose(stored)[-1].title == "1 trial is missing"


def test_export_and_rescoring_name_a_deleted_winner(whole, folder):
    delete(folder, ["trials/0003"])
    exported = command("export", folder)
    assert exported.status == 2
    assert "trials/0003/trial.json" in exported.stderr
    rescored = command("report", folder, "--ttft", "4s", "-o", folder.with_name("looser"))
    assert "trials/0003/trial.json" in rescored.stdout
    assert len(read_run(folder.with_name("looser")).reruns) == len(whole.reruns)


@pytest.mark.slow
def test_the_reruns_of_a_shorter_search_never_stand_in(study):
    study = merged(study, {"optimization": {"sampler": "grid", "trials": 2}})
    short = run_here(study, new=True)
    longer = run_here(merged(study, {"optimization": {"trials": 3}}), resume=short.layout.folder)
    assert longer.damaged == []
    delete(longer.layout.folder, ["trials/0003"])
    assert read_run(longer.layout.folder).reruns == longer.reruns != short.reruns


def test_a_backup_of_a_trial_is_no_trial(whole, folder):
    shutil.copytree(folder / "trials/0002", folder / "trials/0002.bak")
    assert launches(read_run(folder)) == launches(whole)


@pytest.mark.parametrize(("number", "second_time"), [(1, 200), (3, None)], ids=["best", "crash"])
def test_the_finalists_stay_whatever_the_second_measurement_gives(number, second_time):
    def start(launch):
        if again and second_time is None:
            raise StepFailed(FailureKind.CRASHED, "staged")
        return LAUNCH_SECONDS

    def serve(launch):
        return second_time if again else 100 + 10 * launch.params.get("max-num-seqs", 0)

    again, analysis = False, {"finalist_validation": {"top_k": 1}, "drift_threshold": 1}
    script = Script(serve, start, tune={"max-num-seqs": [1, 2, 3]}, analysis=analysis)
    first = script.play()
    script.run.missing = [script.run.searched.pop(number).trial]
    again, script.launches = True, []
    assert replace(script.play(), notices=first.notices) == first
    assert [launch.params for launch in script.launches] == [{"max-num-seqs": number}]
