from itertools import count

import optuna
import pytest
from optuna.trial import TrialState

from optiserve.records.failure import FailureKind
from optiserve.store.mirror import rebuild_study
from tests.search.rig import PLANE, Rules, anywhere, config_of, drive, hill, result_of, search_of

SCREEN = Rules(refuse=lambda params: params["x"] > 5)


class Killed(Exception):
    pass


class DoomedStorage(optuna.storages.InMemoryStorage):
    """Dies before the write that `lives` counts down to."""

    lives = None

    def write(self):
        if self.lives is not None:
            self.lives -= 1
            if self.lives < 0:
                raise Killed

    def __getattribute__(self, name):
        if name.startswith(("set_trial", "create_new_trial")):
            self.write()
        return super().__getattribute__(name)


def session(config, storage, stored, launches):
    """The study loop in small: every result is stored, then told."""
    search, study = search_of(config, storage, SCREEN)
    waiting = search.restore(stored)
    if not study.trials:
        waiting.append(search.baseline())
    while True:
        trial = waiting.pop(0) if waiting else search.ask(anywhere)
        for refused in search.turned_away():
            storage.write()
            stored.append(refused)
        if trial is None:
            return study
        launches.append(trial.number)
        score = 1.0 if trial.is_baseline else hill(trial.candidate.params)
        result = result_of(trial, score, violations={"slo": -0.1})
        storage.write()
        stored.append(result)
        search.tell(result)


def test_a_kill_before_any_write_loses_and_repeats_nothing():
    config = config_of(PLANE, "random", 2, seed=1)
    for lives in count():
        storage, stored, launches = DoomedStorage(), [], []
        storage.lives = lives
        try:
            session(config, storage, stored, launches)
            break
        except Killed:
            storage.lives = None
        finished, launches = {result.number for result in stored}, []
        study = session(config, storage, stored, launches)

        assert not finished & set(launches)
        assert sorted(result.number for result in stored) == [t.number for t in study.trials]
        assert sum(result.launched for result in stored) == 3
        for result in stored:
            trial = study.trials[result.number]
            assert trial.state.name.lower() == result.state
            assert (trial.params, trial.value) == (result.candidate.params, result.score)
            assert len(trial.intermediate_values) == len(result.scores)
    assert lives > 30 and not all(result.launched for result in stored)


def test_an_unfinished_trial_keeps_its_number_across_processes(tmp_path):
    config, url = config_of(PLANE, "tpe", 3), f"sqlite:///{tmp_path}/study.db"
    search, _ = search_of(config, url)
    baseline = result_of(search.baseline(), 1.0)
    search.tell(baseline)
    cut_short = search.ask(anywhere)

    search, study = search_of(config, url)
    assert search.restore([baseline]) == [cut_short]
    search.tell(result_of(cut_short, 2.0))
    assert len(drive(search, hill)) == 2
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 4


@pytest.mark.parametrize("sampler", ["auto", "tpe", "nsga2", "random"])
def test_more_trials_go_on_from_where_a_seeded_study_stopped(sampler):
    storage = optuna.storages.InMemoryStorage()
    first = drive(search_of(config_of(PLANE, sampler, 4), storage)[0], hill)
    search, study = search_of(config_of(PLANE, sampler, 8), storage)
    assert search.restore(first) == []
    both = first + drive(search, hill)
    assert len({result.candidate.key for result in both}) == len(study.trials) == 8
    if sampler != "auto":
        whole = drive(search_of(config_of(PLANE, sampler, 8))[0], hill)
        assert [one.candidate for one in both] == [one.candidate for one in whole]


def test_a_deleted_database_is_rebuilt_from_the_results_gaps_and_all():
    config = config_of(PLANE, "random", 4)
    results = drive(search_of(config)[0], lambda p: FailureKind.CRASHED if p["x"] > 9 else hill(p))
    del results[1]
    search, study = search_of(config)
    assert search.restore(results) == []
    assert study.trials[1].state is TrialState.FAIL
    for result in results:
        trial = study.trials[result.number]
        assert (trial.params, trial.value) == (result.candidate.params, result.score)
    assert [result.number for result in drive(search, hill)] == [4]


def test_a_rebuilt_copy_equals_the_study_that_ran():
    config = config_of(PLANE, "random", 5, server={"x": 30})
    search, study = search_of(config)
    search.tell(baseline := result_of(search.baseline(), 1.0, violations={"slo": -0.1}))
    results = drive(search, lambda p: FailureKind.CRASHED if p["x"] > 9 else hill(p))
    copy = rebuild_study(config, {}, [*results, baseline], "copy")

    def contents(trial):
        shown = (trial.state, trial.values, trial.params, trial.distributions, trial.user_attrs)
        return (*shown, trial.constraints, trial.intermediate_values)

    assert list(map(contents, copy.trials)) == list(map(contents, study.trials))
