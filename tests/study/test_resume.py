import errno
import json
from dataclasses import replace
from pathlib import Path

import pytest

from optiserve.config.identity import study_identity
from optiserve.records.errors import InputError, OptiserveError
from optiserve.records.measurement import Completion
from optiserve.store.database import open_study
from optiserve.store.files import write_record
from optiserve.store.stored import read_run
from optiserve.study.loading import parse_config
from optiserve.study.observer import Observer
from tests.studies import (
    folder_of,
    latest,
    merged,
    result_of,
    run_here,
    simulated_study,
    standin_study,
)
from tests.study.watch import Halted, Watch, halted


def optuna_states(study):
    with open_study(parse_config(study), read_run(latest(study)).layout) as opened:
        return [trial.state.name for trial in opened.trials]


@pytest.fixture
def study(tmp_path):
    return simulated_study(tmp_path, analysis={"finalist_validation": {"top_k": 1}})


@pytest.mark.parametrize("launch", [1, 3, 6], ids=["baseline", "search", "finalists"])
def test_the_same_command_goes_on_from_where_it_died(study, launch):
    before = halted(study, launch)
    folder = latest(study).resolve()
    after = Watch()
    run = run_here(study, after)
    assert run.layout.folder == folder
    searched, reruns = [(n, None) for n in range(4)], [(0, 1), (3, 1), (3, 2), (0, 2)]
    assert before + after.launched == searched + reruns
    assert (run.state.status, run.state.verdict.outcome) == ("completed", "better")
    assert optuna_states(study) == ["COMPLETE"] * 4


def test_a_run_with_fixed_rounds_keeps_them_under_a_study_that_names_none(tmp_path):
    fixed = {"finalist_validation": {"top_k": 2, "rounds": 3}}
    halted(simulated_study(tmp_path, analysis=fixed), 3)
    run = run_here(simulated_study(tmp_path, analysis={"finalist_validation": True}))
    assert len(run.reruns) == 9


def test_new_leaves_an_unfinished_run_alone_and_a_finished_run_is_not_reopened(study):
    halted(study, 2)
    folders = {latest(study).resolve()}
    folders |= {run_here(study, new=True).layout.folder, run_here(study).layout.folder}
    assert len(folders) == 3


def test_a_budget_shortens_the_loads_and_raising_it_keeps_their_length(tmp_path):
    def study(budget):
        workload = {"prompt_tokens": 4096, "output_tokens": 2, "requests": None, "load": "capacity"}
        search = {"budget": budget, "sampler": "grid"}
        return simulated_study(
            tmp_path, workload=workload, slo={"ttft": "500ms"}, optimization=search
        )

    def longest(run):
        return max(repeat.seconds for result in run.searched for repeat in result.repeats)

    first = run_here(study("4m"))
    assert first.state.seconds <= 240
    more = run_here(study("10h"), resume=first.layout.folder)
    assert len(more.searched) > len(first.searched)
    assert longest(more) < longest(run_here(study("10h"), new=True)) / 3


def test_raising_trials_extends_a_finished_run_with_fresh_finalists(study):
    study = merged(study, {"tune": {"max-num-seqs": {"min": 10, "max": 32, "step": 2}}})
    first = run_here(merged(study, {"optimization": {"sampler": "tpe", "trials": 2}}))
    longer, watch = merged(study, {"optimization": {"sampler": "tpe", "trials": 4}}), Watch()
    second = run_here(longer, watch, resume=latest(study))
    assert second.searched[:3] == first.searched
    assert [number for number, round_ in watch.launched if round_ is None] == [3, 4]
    assert len({result.candidate.key for result in second.searched}) == 5
    seeds = [{r.seed for one in run.reruns for r in one.repeats} for run in (first, second)]
    assert all(seeds)
    assert not seeds[0] & seeds[1]

    again = Watch()
    assert run_here(longer, again, resume=latest(study)).state.verdict == second.state.verdict
    assert again.launched == []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"workload": {"output_tokens": 16}}, "workload"),
        ({"slo": {"ttft": "4s"}}, "slo"),
        ({"server": {"model": "meta-llama/Llama-3.1-8B-Instruct"}}, "model"),
        ({"benchmark": {"engine": "vllm"}}, "load generator"),
    ],
)
def test_fault_24_a_changed_study_is_never_mixed_in(study, change, named):
    halted(study, 2)
    old, changed, watch = latest(study).resolve(), merged(study, change), Watch(halt=2)
    with pytest.raises(InputError, match=f"cannot be resumed: it differs in .*{named}"):
        run_here(changed, resume=old)
    with pytest.raises(Halted):
        run_here(changed, watch)
    assert latest(study).resolve() != old
    assert any(f"differs in {named}" in notice for notice in watch.notices)
    assert run_here(study).layout.folder == old


def test_another_vllm_version_is_never_mixed_in(tmp_path, standin, monkeypatch):
    study = standin_study(tmp_path, standin)
    halted(study, 2)
    monkeypatch.setenv("STANDIN_VERSION", "0.36.0")
    with pytest.raises(InputError, match="differs in vLLM version"):
        run_here(study, resume=latest(study))


@pytest.mark.parametrize("name", ["requests.json.gz", "trial.json", "result.json"])
def test_a_full_disk_is_a_clear_error_and_the_run_goes_on_later(study, name, monkeypatch):
    class FillDisk(Observer):
        def started(self, worker, trial):
            if trial.number == 2:
                monkeypatch.setattr(Path, "open", open_on_full_disk)

    def open_on_full_disk(path, *arguments, **options):
        """/dev/full fails every write as a full disk does."""
        full = path.name == f".{name}.partial"
        return real_open(Path("/dev/full") if full else path, *arguments, **options)

    real_open = Path.open
    with pytest.raises(OptiserveError, match=f"(?s){name}: No space left.*same command") as caught:
        run_here(study, FillDisk())
    assert caught.value.__cause__.errno == errno.ENOSPC
    monkeypatch.undo()
    assert result_of(study)["baseline"]["state"] == "complete"
    assert len(read_run(latest(study)).searched) >= 2
    assert run_here(study).state.verdict.outcome == "better"
    assert optuna_states(study) == ["COMPLETE"] * 4


def test_what_is_derived_is_rebuilt(study):
    halted(study, 4)
    (latest(study) / "result.json").write_text('{"format_')
    (latest(study) / "study.db").write_bytes(b"half a file" * 200)
    with pytest.raises(OptiserveError, match=r"(?s)study.db failed.*delete it"):
        run_here(study)
    (latest(study) / "study.db").unlink()
    watch = Watch()
    run_here(study, watch)
    assert watch.launched[0] == (3, None)
    assert len(result_of(study)["trials"]) == 3
    assert optuna_states(study) == ["COMPLETE"] * 4


def test_a_damaged_trial_file_is_named_and_the_rest_stays_readable(study):
    halted(study, 4)
    damaged = latest(study) / "trials/0001/trial.json"
    damaged.write_text(damaged.read_text()[:100])
    with pytest.raises(InputError, match=r"(?s)0001/trial.json cannot be read.*--new"):
        run_here(study)
    assert [result.number for result in read_run(latest(study)).searched] == [0, 2]


def test_a_run_of_a_later_format_is_refused(study):
    halted(study, 1)
    state = latest(study) / "run.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format_version": 3}))
    with pytest.raises(InputError, match="Upgrade optiserve"):
        read_run(latest(study))


def test_answers_to_other_quality_prompts_are_never_compared(study):
    halted(study, 2)
    study = merged(study, {"quality": {"prompts": ["one", "two"]}})
    halted(study, 5)
    stored = read_run(latest(study))
    (rerun,) = stored.reruns
    answered = replace(rerun, completions=[Completion("a", ["a"], [{"a": 0.0}])] * 2)
    write_record(folder_of(stored, rerun) / "trial.json", answered)
    with pytest.raises(InputError, match=r"another quality\.prompts"):
        run_here(merged(study, {"quality": {"prompts": ["one"]}}))
    assert run_here(study).layout.folder == stored.layout.folder


def test_a_dataset_counts_by_its_content_wherever_it_lies(tmp_path, standin):
    def identity(folder, prompt):
        dataset = tmp_path / folder / "prompts.jsonl"
        dataset.parent.mkdir()
        dataset.write_text(json.dumps({"prompt": prompt}) + "\n")
        workload = {"dataset": str(dataset), "output_tokens": 8, "load": {"concurrency": 1}}
        study = standin_study(tmp_path, standin) | {"workload": workload}
        return study_identity(parse_config(study))

    assert identity("here", "Hello") == identity("there", "Hello") != identity("new", "Goodbye")
