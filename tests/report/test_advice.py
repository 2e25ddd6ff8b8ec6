"""Advice agrees with the verdict, and with what the study has already done."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from optiserve.records.candidate import Candidate
from optiserve.report import diagnosis
from optiserve.report.comparison import compare
from optiserve.report.diagnosis import diagnose
from optiserve.report.effects import SettingEffect, setting_effects
from optiserve.report.latency_advice import latency_advice
from tests.report.runs import quick_run

SEATS, BUDGET = "max-num-seqs", "max-num-batched-tokens"


def with_state(stored, **changes):
    return replace(stored, state=replace(stored.state, **changes))


def with_verdict(stored, **changes):
    return with_state(stored, verdict=replace(stored.state.verdict, **changes))


def with_winner(stored, params):
    """Return the baseline and the winner alone, as if the winner had these settings."""
    winner = stored.searched[stored.state.verdict.winner]
    winner = replace(winner, trial=replace(winner.trial, candidate=Candidate(params)))
    return replace(stored, searched=[stored.baseline, winner])


def advice_of(stored):
    return " ".join(finding.next_step for finding in diagnose(stored))


@pytest.mark.parametrize(
    ("outcome", "seats", "advice"),
    [
        ("better", 32, f"Pin {SEATS} at 32"),
        ("better", 16, f"Pin {SEATS} at 16"),
        ("keep_baseline", None, f"Leave {SEATS} as in the baseline"),
        ("inconclusive", 16, "nothing to pin"),
    ],
)
def test_only_a_value_of_the_recommended_command_is_pinned(finished, outcome, seats, advice):
    winner = next(r for r in finished.searched if r.candidate.params.get(SEATS) == seats)
    text = advice_of(with_verdict(finished, outcome=outcome, winner=winner.number))
    assert advice in text
    assert text.count("Pin") == (outcome == "better")


def test_an_unproven_winner_and_the_baseline_are_not_both_to_be_kept(tmp_path):
    stored = quick_run(tmp_path, server={SEATS: 64}, tune={SEATS: [128]})
    unproven = with_verdict(stored, outcome="inconclusive", winner=1)
    assert [finding.kind for finding in diagnose(unproven)[:2]] == ["neither", "neither"]
    assert "Keep" not in advice_of(unproven)
    assert advice_of(with_verdict(unproven, outcome="better")).count("Keep") == 1


@pytest.mark.parametrize("outcome", ["better", "inconclusive"])
def test_no_change_of_the_winner_is_said_to_gain_nothing(fitted, monkeypatch, outcome):
    effects = [SettingEffect(SEATS, "mattered"), SettingEffect(BUDGET, "undecided")]
    monkeypatch.setattr(diagnosis, "setting_effects", lambda stored: effects)
    stored = with_verdict(with_winner(fitted, {SEATS: 16, BUDGET: 2048}), outcome=outcome)
    titles = [finding.title for finding in diagnose(stored)]
    assert not any("No further gain" in title for title in titles)
    assert (f"{BUDGET} is part of the winning change" in titles) == (outcome == "better")


def test_the_only_change_of_a_proven_winner_did_move_something(tmp_path):
    share = "gpu-memory-utilization"
    stored = quick_run(tmp_path, tune={SEATS: [4, 8, 12, 16, 20, 24], share: [0.7, 0.9]})
    winner = next(r for r in stored.searched if r.candidate.params == {SEATS: 8, share: 0.7})
    for outcome, effect in (("inconclusive", "no_effect"), ("better", "undecided")):
        found = setting_effects(with_verdict(stored, outcome=outcome, winner=winner.number))
        assert {each.name: each.verdict for each in found} == {SEATS: "mattered", share: effect}


def at_latency_wall(stored, limit, queues=False):
    """Return the advice for the winner, had it given way at that limit of the SLO."""
    load, spot = SimpleNamespace(max_running_binds=queues), SimpleNamespace(limit=limit, group=None)
    return latency_advice(stored, compare(stored).chosen, "workload", load, spot)


def test_a_winner_is_not_sent_back_towards_the_baseline(finished):
    lower_budget = with_winner(finished, {BUDGET: 256})
    assert f"A higher {BUDGET} scored no better" in at_latency_wall(lower_budget, "ttft")
    fewer_seats = with_winner(finished, {SEATS: 4})
    assert f"A higher {SEATS} scored no better" in at_latency_wall(fewer_seats, "ttft", True)
    assert SEATS not in at_latency_wall(with_winner(finished, {SEATS: 16}), "tpot")


def test_a_move_that_the_search_simulated_is_not_advised(fitted):
    stored = with_winner(fitted, {SEATS: 16})
    assert f"expects no gain from a lower {BUDGET}" in at_latency_wall(stored, "tpot")
    assert f"Raise {BUDGET}" in at_latency_wall(stored, "ttft")
    assert "Shorten the step" in at_latency_wall(with_state(stored, search_end=None), "tpot")


def test_a_layout_that_was_tuned_is_not_advised(finished):
    flag = "tensor-parallel-size"
    assert flag in at_latency_wall(finished, "tpot")
    assert flag not in at_latency_wall(with_winner(finished, {flag: 2}), "tpot")


def test_a_simulated_study_claims_nothing_of_a_flag_that_it_ignores(fitted, monkeypatch):
    effects = [SettingEffect("speculative-config", "undecided"), SettingEffect("seed", "no_effect")]
    monkeypatch.setattr(diagnosis, "setting_effects", lambda stored: effects)
    titles = [f.title for f in diagnose(fitted) if f.kind in ("undecided", "no_effect")]
    assert titles == ["A simulated study cannot judge speculative-config and seed"]


@pytest.mark.parametrize(
    ("sampler", "trials", "advice"),
    [
        ("auto", 9, "No candidate is left to try"),
        ("grid", 9, "No candidate is left to try"),
        ("grid", 1, "let the whole grid run"),
        ("random", 1, "run `sampler: grid`"),
    ],
)
def test_a_grid_is_advised_only_if_it_was_not_run(tmp_path, sampler, trials, advice):
    optimization = {"sampler": sampler, "trials": trials}
    stored = quick_run(tmp_path, tune={SEATS: [4, 16]}, optimization=optimization)
    assert advice in advice_of(stored)
