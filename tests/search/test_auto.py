import math
from statistics import fmean

import numpy as np
import pytest

from optiserve.records.candidate import Candidate
from optiserve.records.trial import Trial
from optiserve.report.notices import describe
from optiserve.search.gaussian_process import GaussianProcess, Inputs
from optiserve.search.priors import EarlierRun, Guess
from optiserve.search.samplers.auto import AutoSampler
from optiserve.search.space import Space
from optiserve.search.surrogate import ScoreModel
from tests.search.rig import PLANE, Rules, anywhere, config_of, drive, hill, result_of, search_of

CORNER = {"x": 0, "y": 20}


def launches_to_the_top(priors=(), seed=0, formula=hill):
    search, _ = search_of(config_of(PLANE, "auto", 40, seed, server=CORNER), priors=priors)
    search.tell(result_of(search.baseline(), formula(CORNER)))
    while (trial := search.ask(anywhere)) and hill(trial.candidate.params) < 99.5:
        search.tell(result_of(trial, formula(trial.candidate.params)))
    return trial.number if trial else math.inf


def earlier(formula, **options):
    """Another grid, wider than this study's, and a setting that this one does not tune."""
    points = [{"x": x, "y": y, "z": 1} for x in range(-3, 26, 4) for y in range(1, 20, 4)]
    results = [result_of(Trial(i, Candidate(p)), formula(p)) for i, p in enumerate(points)]
    return EarlierRun(results, **options)


def test_it_climbs_a_hill_in_far_fewer_launches_than_chance():
    # 21 of 441 points are near the top, so chance needs 20 launches.
    assert fmean(launches_to_the_top(seed=seed) for seed in range(3)) <= 11


def test_one_collapse_beside_the_top_does_not_drive_it_away():
    asked = []

    def formula(params):
        asked.append(hill(params) > 95)
        return 5.0 if asked[-1] and sum(asked) == 1 else hill(params)

    assert launches_to_the_top(formula=formula) <= 20
    assert any(asked)


@pytest.mark.parametrize(
    "prior",
    [
        earlier(lambda p: 3 * hill(p)),
        earlier(lambda p: 1 / hill(p), maximize=False),
        Guess(lambda c: hill(c.params or CORNER)),
    ],
)
def test_a_good_prior_leads_straight_to_the_top(prior):
    assert launches_to_the_top([prior]) <= 4


@pytest.mark.parametrize(
    "prior",
    [
        earlier(lambda p: 200 - hill(p)),
        earlier(lambda p: hill(p, top=(2, 18))),
        earlier(lambda p: 1.0),
        EarlierRun([]),
        Guess(lambda c: math.nan),
    ],
)
def test_a_wrong_or_empty_prior_is_soon_ignored(prior):
    assert launches_to_the_top([prior]) <= 14


def test_a_baseline_off_the_grid_is_evidence():
    def third_trial(baseline):
        screen = Rules({"x": 16.5})
        search, _ = search_of(config_of({"x": PLANE["x"]}, "auto", 3), screen=screen)
        search.tell(result_of(search.baseline(), baseline))
        search.tell(result_of(search.ask(anywhere), 50.0))
        return search.ask(anywhere).candidate.params["x"]

    assert third_trial(baseline=10.0) < 10 < third_trial(baseline=90.0)


def test_parallel_workers_are_sent_to_different_places():
    search, _ = search_of(config_of(PLANE, "auto", 30, server=CORNER))
    search.tell(result_of(search.baseline(), hill(CORNER)))
    batch = np.array([list(search.ask(anywhere).candidate.params.values()) for _ in range(5)])
    gaps = np.abs(batch[:, None] - batch[None]).max(axis=2) + 99 * np.eye(5)
    assert gaps.min() >= 4


def test_it_stops_early_and_says_why_unless_racing_is_off():
    def run(**sections):
        search, _ = search_of(config_of({"x": {"min": 0, "max": 44, "step": 1}}, **sections))
        return len(drive(search, lambda p: 10.0 + p["x"], baseline=5.0)), search.stop_reason

    launches, reason = run(sampler="auto", trials=30)
    assert launches < 20 and describe(reason).startswith("stopped early")
    assert run(sampler="auto", trials=30, benchmark={"racing": False})[0] == 30


def test_it_minimises_too():
    latency = {"objectives": ["time_to_first_token_ms"]}
    search, _ = search_of(config_of(PLANE, "auto", 14, optimization=latency))
    drive(search, lambda params: 150 - hill(params))
    assert search.finalists(1)[0].score < 51


def test_a_best_at_the_very_end_of_wide_ranges_is_still_found():
    wide = {name: {"min": 0, "max": 200, "step": 1} for name in "xyz"}
    search, _ = search_of(config_of(wide, "auto", 12, server=dict.fromkeys("xyz", 100)))
    drive(search, lambda p: 100 + (p["x"] - p["y"] + p["z"]) / 20, baseline=105.0)
    assert search.finalists(1)[0].score > 119.5


def test_the_middle_is_preferred_in_a_wide_range_and_not_in_a_short_list():
    def believed(dimension):
        space = Space(config_of({"x": dimension}))
        ends = Inputs(np.array([[0.0], [1.0]]), np.zeros((2, 0)))
        process, rng = GaussianProcess(space.ordered), np.random.default_rng(0)
        model = ScoreModel(process, ends, np.zeros(2), np.full(2, 1e-4), None, rng, space.fineness)
        end, middle = model.predict(Inputs(np.array([[0.0], [0.5]]), ends.priors))[0].mean(axis=0)
        return middle - end

    assert believed({"min": 0, "max": 200, "step": 1}) > 0.1
    assert believed({"values": [1, 2, 3, 4, 5]}) == pytest.approx(0)


def test_a_study_gets_its_trials_from_the_public_samplers_answer_to_optuna(monkeypatch):
    answer_of = AutoSampler.sample_relative
    answers = []

    def spy(self, study, trial, search_space):
        answers.append(answer_of(self, study, trial, search_space))
        return answers[-1]

    monkeypatch.setattr(AutoSampler, "sample_relative", spy)
    results = drive(search_of(config_of(PLANE, "auto", 4))[0], hill)
    assert [result.candidate.params for result in results] == answers
