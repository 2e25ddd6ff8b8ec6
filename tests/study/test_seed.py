"""A run has one seed, and that seed gives the same search again."""

import json

import pytest
import yaml

from tests.studies import latest, merged, run_here, simulated_study
from tests.study.watch import Watch, halted

SPACE = {
    "max-num-seqs": {"min": 2, "max": 40, "step": 2},
    "max-num-batched-tokens": {"min": 256, "max": 4096, "step": 256},
}


def study_with(folder, sampler, seed, trials=3):
    study = simulated_study(
        folder,
        workload={"requests": 32, "output_tokens": 8},
        tune=SPACE,
        benchmark={"repeats": 1},
        optimization={"sampler": sampler, "trials": trials},
        analysis={"finalist_validation": False},
    )
    study["experiment"]["seed"] = seed
    return study


def stored_study(run):
    return yaml.safe_load(run.layout.study.read_text())


def seeds(run):
    state = json.loads(run.layout.state.read_text())
    return {state["seed"], stored_study(run)["experiment"].get("seed")}


def search(run):
    return [(result.candidate, result.scores) for result in run.searched]


def test_a_drawn_seed_is_stored_and_gives_the_same_trials_anew(tmp_path):
    study = study_with(tmp_path, "auto", None)
    halted(study, 3)
    first = run_here(study)
    assert len(seeds(first)) == 1
    assert search(run_here(stored_study(first), new=True)) == search(first)


@pytest.mark.slow
def test_each_run_draws_a_seed_of_its_own(tmp_path):
    study = study_with(tmp_path, "random", None, trials=1)
    assert len(seeds(run_here(study)) | seeds(run_here(study))) == 2


@pytest.mark.parametrize(
    ("seed", "named"), [(2, False), pytest.param(None, True, marks=pytest.mark.slow)]
)
def test_a_resumed_run_keeps_its_seed(tmp_path, seed, named):
    study, watch = study_with(tmp_path, "random", 1, trials=2), Watch()
    whole = run_here(study)
    halted(study, 2)
    other = merged(study, {"experiment": {"seed": seed}})
    resumed = run_here(other, watch, resume=latest(study) if named else None)
    assert seeds(resumed) == {1}
    assert search(resumed) == search(whole)
    assert any("keeps its own seed, 1" in text for text in watch.notices) == (seed is not None)


@pytest.mark.slow
def test_a_stop_does_not_change_what_the_auto_sampler_proposes(tmp_path):
    study = study_with(tmp_path, "auto", 3, trials=6)
    whole = run_here(study)
    halted(study, 5)
    assert search(run_here(study)) == search(whole)
