import shutil
from dataclasses import replace

import pytest

import optiserve
from optiserve.report import figures
from optiserve.report.curves import CurvePoint, knee, pareto_front, time_by_phase
from tests.report.runs import quick_run, rewrite
from tests.studies import folder_of


def test_the_frames_agree_with_each_other(finished):
    run = optiserve.load_run(finished.layout.folder.parent)
    assert (run.folder, run.status, run.verdict.winner) == (finished.layout.folder, "completed", 3)
    assert list(run.trials["tune.max-num-seqs"][1:]) == [4, 16, 32]
    assert set(run.finalists.trial) == {0, 3}

    repeats = run.repeats[run.repeats["round"].isna()]
    assert list(repeats.groupby("trial").goodput.mean()) == pytest.approx(list(run.trials.score))
    requests = run.requests[run.requests["round"].isna() & run.requests.measured]
    medians = requests.groupby("trial").ttft_ms.median()
    assert list(medians) == pytest.approx(list(run.trials.ttft_p50_ms))
    for frame in (run.trials, run.finalists, run.repeats, run.requests):
        assert set(frame.engine) == {"simulated"}


def test_the_optuna_study_opens_after_a_move_and_without_its_database(copied):
    stored = optiserve.load_run(copied.layout.folder).optuna_study
    assert "better" in stored.user_attrs["verdict"]
    expected = [trial.values for trial in stored.trials]

    copied.layout.database.unlink()
    shutil.rmtree(folder_of(copied, copied.searched[1]))
    with pytest.warns(UserWarning, match="trials/0001/trial.json"):
        rebuilt = optiserve.load_run(copied.layout.folder).optuna_study
    assert [trial.values for trial in rebuilt.trials] == [expected[0], None, *expected[2:]]
    assert rebuilt.best_trial.params == {"max-num-seqs": 32}
    assert not copied.layout.database.exists()


def test_a_run_with_no_trial_has_empty_frames(copied):
    rewrite(copied, lambda result: result, status="running", verdict=None, finished=[])
    shutil.rmtree(copied.layout.trials)
    shutil.rmtree(copied.layout.folder / "finalists")
    run = optiserve.load_run(copied.layout.folder)
    assert run.verdict.outcome == "no_result"
    assert [len(run.trials.score), len(run.repeats.score), len(run.requests.ttft_ms)] == [0, 0, 0]


def test_the_figures_plot_the_runs_own_numbers(finished):
    run = optiserve.load_run(finished.layout.folder)
    traces = {trace.name: trace for trace in figures.history(run).data}
    assert traces["trial 3"].y == (finished.searched[3].score,)
    assert list(traces["best so far"].y[:-1]) == list(run.trials.score.cummax())
    traces = {trace.name: trace for trace in figures.front(run, "tpot").data}
    assert traces["baseline"].y == (run.trials.tpot_p99_ms[0],)
    assert traces["SLO 100 ms"].y == (100, 100)
    assert "simulated" in figures.time_spent(run).layout.xaxis.title.text
    assert not figures.load_curve(run).data
    with pytest.raises(optiserve.InputError, match="no benchmark run"):
        figures.front(run, benchmark="absent")


def test_a_profile_of_several_levels_gives_a_curve_with_its_knee_and_the_slo(tmp_path):
    sweep = {
        "name": "sweep",
        "profile": {"kind": "concurrent", "streams": [1, 2, 4, 8, 16, 32]},
        "constraints": [{"kind": "max_requests", "count": 64}],
        "data": [{"kind": "synthetic_text", "prompt_tokens": 64, "output_tokens": 32}],
    }
    stored = quick_run(tmp_path, workload=None, benchmark={"repeats": 1, "runs": [sweep]})
    curve = figures.load_curve(optiserve.load_run(stored.layout.folder))
    traces = {trace.name: trace for trace in curve.data}
    assert traces["baseline"].x == (1, 2, 4, 8, 16, 32)
    assert traces["knee, baseline"].x == (8,)
    assert traces["SLO 5000 ms"].y == (5000, 5000)


def test_a_burst_far_past_the_capacity_is_left_off_the_load_curve(fitted_copy):
    stored = fitted_copy
    capacity = stored.baseline.capacity["workload"]

    def highest_with(rate):
        def change(result):
            probe = result.repeats[0]
            burst = replace(probe, levels=[replace(probe.levels[0], rate=rate)])
            return replace(result, repeats=[burst, *result.repeats])

        run = optiserve.load_run(rewrite(stored, change).layout.folder)
        return max(figures.load_curve(run).data[0].x)

    assert highest_with(2.5 * capacity) == pytest.approx(2.5 * capacity)
    assert highest_with(80 * capacity) < 2.5 * capacity


def test_a_straight_line_has_no_knee():
    assert knee([CurvePoint(x, True, 2 * x, 1) for x in range(1, 6)]) is None


def test_the_front_keeps_what_nothing_beats():
    points = [(1, 1), (2, 3), (3, 2), (4, 5), (4, 6)]
    assert pareto_front(points, (True, False)) == [(4, 5), (3, 2), (1, 1)]
    assert pareto_front(points, (True, True)) == [(4, 6)]


def test_the_phases_add_up_to_the_time_taken(finished):
    total = sum(result.seconds for result in finished.searched)
    assert sum(time_by_phase(finished.searched).values()) == pytest.approx(total, abs=0.1)


def test_lost_requests_are_left_out_with_a_warning(copied):
    shutil.rmtree(folder_of(copied, copied.searched[1]) / "benchmarks")
    with pytest.warns(UserWarning, match="cannot be read"):
        assert set(optiserve.load_run(copied.layout.folder).requests.trial) == {0, 2, 3}
