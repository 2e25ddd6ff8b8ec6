from dataclasses import replace

from optuna.trial import TrialState

from optiserve.records.failure import Failure, FailureKind
from tests.search.rig import PLANE, anywhere, config_of, result_of, search_of

LOST = Failure(FailureKind.LOST_RACE, "behind")


def field(scatter=0.01, neighbours=0, **sections):
    """A baseline at 80, trials at 100 and 90, and one running."""
    search, study = search_of(config_of(PLANE, benchmark={"racing": True}, **sections))
    for score in (80, 100, 90):
        trial = search.baseline() if score == 80 else search.ask(anywhere)
        scores = [score * (1 - scatter), score, score * (1 + scatter)]
        fields = {"values": [score], "scores": scores, "neighbours": neighbours * (score != 80)}
        search.tell(result_of(trial, fields))
    return search, study, search.ask(anywhere)


def test_a_trial_races_against_the_last_finalist():
    search, _, trial = field()
    assert search.race(trial, [91.0], 0) is None
    assert "85 after 1 repeat, against 90 for trial 2" in search.race(trial, [85.0], 0).lost
    assert search.race(replace(trial, round=1), [85.0], 0) is None


def test_noisy_repeats_earn_more_patience():
    search, _, trial = field(scatter=0.2)
    assert search.race(trial, [85.0], 0) is None


def test_only_like_contention_sets_the_bar():
    search, _, trial = field(neighbours=3)
    assert search.race(trial, [85.0], 3)
    assert search.race(trial, [85.0], 0) is None
    assert search.race(trial, [10.0], 7) is None


def test_a_latency_loses_by_being_high():
    search, _, trial = field(optimization={"objectives": ["time_to_first_token_ms"]})
    assert search.race(trial, [70.0], 0) is None
    assert search.race(trial, [99.0], 0)


def test_a_lost_race_is_pruned_with_its_intermediate_values_and_unranked():
    search, study, trial = field()
    search.tell(result_of(trial, {"failure": LOST, "values": [99.0], "scores": [100.0, 98.0]}))
    stored = study.trials[trial.number]
    assert (stored.state, stored.intermediate_values) == (TrialState.PRUNED, {0: 100.0, 1: 99.0})
    assert [one.score for one in search.finalists(5)] == [100, 90]


def test_a_stopped_trial_that_nothing_came_near_is_rerun_after_all():
    search, _, trial = field()
    search.tell(result_of(trial, {"failure": LOST, "values": [120.0], "scores": [120.0]}))
    assert [one.score for one in search.finalists(2)] == [120, 100]


def test_the_bar_is_higher_while_many_trials_are_left():
    def verdict(trials):
        search, _ = search_of(config_of(PLANE, "auto", trials, server={"x": 3, "y": 3}))
        search.tell(result_of(search.baseline(), 100.0))
        return search.race(search.ask(anywhere), [101.0], 0)

    assert "later trials are expected to pass both" in verdict(30).lost
    assert verdict(15) is None
