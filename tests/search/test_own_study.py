"""`optiserve.AutoSampler` in a user's own Optuna study."""

import math
import pickle

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import optiserve

pytestmark = pytest.mark.filterwarnings("error")
PLANE = {name: IntDistribution(0, 20) for name in "xy"}


def optimized(objective, trials, space=None, direction="minimize", **options):
    study = optuna.create_study(direction=direction, sampler=optiserve.AutoSampler(space, seed=0))
    study.optimize(objective, n_trials=trials, **options)
    return study


def distinct(study):
    return len({str(sorted(trial.params.items())) for trial in study.trials})


def hill(trial):
    x, y = (trial.suggest_int(name, 0, 20) for name in "xy")
    return 100 - 0.1 * (x - 14) ** 2 - 0.1 * (y - 6) ** 2


@pytest.mark.parametrize("space", [None, PLANE])
def test_it_climbs_a_hill_in_an_inferred_or_a_given_space(space):
    def objective(trial):
        if trial.suggest_int("x", 0, 20) < 3:
            raise optuna.TrialPruned
        return hill(trial)

    study = optimized(objective, 16, space, "maximize")
    assert distinct(study) == 16 and study.best_value > 99


def test_it_minimises_over_every_kind_of_parameter():
    def objective(trial):
        rate = trial.suggest_float("rate", 1e-6, 1, log=True)
        share = trial.suggest_float("share", 0.7, 0.95, step=0.05)
        seats = trial.suggest_int("seats", 1, 1_000_000, log=True)
        batch = trial.suggest_int("batch", 8, 64, step=8)
        kind = trial.suggest_categorical("kind", ["a", None, True])
        trial.suggest_float("fixed", 1, 1)
        misses = abs(math.log10(rate) + 4) + abs(math.log10(seats) - 2)
        return 1 + misses + (0.95 - share) + batch / 64 + (kind is not None)

    study = optimized(objective, 30)
    assert study.best_value < 2 and study.best_params["kind"] is None
    assert all(
        trial.params == trial.system_attrs["optiserve:proposed"] for trial in study.trials[1:]
    )


def test_it_finds_a_negative_minimum_of_a_continuous_range_and_repeats_with_its_seed():
    def objective(trial):
        return (trial.suggest_float("x", -10, 10) - 2) ** 2 - 5

    study = optimized(objective, 15)
    assert study.best_params["x"] == pytest.approx(2, abs=0.5)
    assert [t.params for t in optimized(objective, 15).trials] == [t.params for t in study.trials]


@pytest.mark.parametrize("fault", [ValueError, optuna.TrialPruned, math.inf])
def test_it_leaves_a_region_that_fails(fault):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if x > 0.5 and fault is not math.inf:
            raise fault
        return math.inf if x > 0.5 else 1 + (x - 0.3) ** 2

    study = optimized(objective, 20, catch=[ValueError])
    assert sum(trial.params["x"] > 0.5 for trial in study.trials[5:]) <= 4


def test_a_used_up_space_stops_optimize_but_ask_still_answers():
    def objective(trial):
        return trial.suggest_categorical("a", [64, 16, 32]) + trial.suggest_int("b", 0, 1)

    study = optimized(objective, 20)
    assert distinct(study) == len(study.trials) == 6
    study.tell(again := study.ask(), objective(again))


def test_a_parameter_of_only_some_trials_keeps_the_study_going():
    def objective(trial):
        deep = trial.suggest_categorical("deep", [False, True])
        return trial.suggest_float("depth", 1, 2) if deep else 3.0

    assert len(optimized(objective, 8).trials) == 8


def test_it_keeps_a_constraint_and_takes_several_objectives():
    study = optuna.create_study(directions=["maximize"] * 2, sampler=optiserve.AutoSampler(seed=0))

    def objective(trial):
        score = hill(trial)
        trial.set_constraint("x", trial.params["x"] / 9 - 1)
        return score, score + trial.params["y"] / 10

    study.optimize(objective, n_trials=20)
    assert max(trial.values[0] for trial in study.best_trials) > 94


def test_threads_a_database_an_enqueued_trial_and_a_pickled_sampler_repeat_no_point(tmp_path):
    options = {"study_name": "mine", "storage": f"sqlite:///{tmp_path}/mine.db"}
    study = optuna.create_study(sampler=optiserve.AutoSampler(PLANE, seed=0), **options)
    study.enqueue_trial({"x": 0, "y": 20})
    study.optimize(hill, n_trials=2)
    study = optuna.load_study(sampler=pickle.loads(pickle.dumps(study.sampler)), **options)
    study.optimize(hill, n_trials=6, n_jobs=3)
    assert distinct(study) == 8


def test_a_space_of_plain_lists_is_refused_with_the_remedy():
    optiserve.AutoSampler({"a": CategoricalDistribution([1]), "b": FloatDistribution(0, 1)})
    with pytest.raises(TypeError, match="Give an IntDistribution"):
        optiserve.AutoSampler({"a": [1, 2]})
