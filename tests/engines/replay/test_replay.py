import json
from statistics import fmean, stdev

import pytest
import typer
from typer.testing import CliRunner

from optiserve.cli.replay import replay
from optiserve.engines.replay.engine import SCORE, Recording, ReplayEngine
from optiserve.records.candidate import Candidate, Launch
from optiserve.records.errors import InputError
from optiserve.records.machine import Slot
from tests.studies import latest, run_here, simulated_study

app = typer.Typer()
app.command()(replay)


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write(path, score):
    """Row `5 * a + b`. The columns bear names that would mean something in a study file."""
    lines = [f"{a},{b},{score(a, b)}" for a in range(5) for b in range(5)]
    path.write_text("\n".join(["tensor_parallel_size,port,speed", *lines]))
    return [path, "--params", "tensor_parallel_size,port", "--maximize", "speed"]


def peak(a, b):
    return "" if a == 4 else 100 - 8 * abs(a - 3) - 8 * abs(b - 1)


def test_the_json_lists_the_baseline_the_search_and_then_the_finalists(tmp_path):
    arguments = [*write(tmp_path / "t.csv", peak), "--trials", 14, "--seeds", 2, "--json"]
    printed = run(*arguments)
    assert printed == run(*arguments)
    runs = json.loads(printed)["runs"]
    assert [one["seed"] for one in runs] == [0, 1]
    for one in runs:
        assert one.keys() == {"seed", "launches", "winner_row", "outcome"}
        assert (one["winner_row"], one["outcome"]) == (16, "better")
        searched = [launch for launch in one["launches"] if "finalist" not in launch]
        assert searched == one["launches"][: len(searched)]
        assert searched[0] == {"row": 0, "repeats": 3}
        assert len({launch["row"] for launch in searched}) == len(searched) <= 15
        assert {launch["repeats"] for launch in searched if launch["row"] >= 20} == {0}
        assert any(launch["repeats"] == 1 for launch in searched)
        assert {"row": 16, "repeats": 3, "finalist": True} in one["launches"]


@pytest.mark.parametrize("sampler", ["tpe", "nsga2", "random", "grid", "one_at_a_time"])
def test_every_sampler_replays(tmp_path, sampler):
    table = write(tmp_path / "t.csv", peak)
    assert "Row 16 won 1 of 1" in run(*table, "--sampler", sampler, "--noise", 0)


def test_a_warm_start_is_followed(tmp_path):
    table = write(tmp_path / "t.csv", peak)
    other = write(tmp_path / "other.csv", lambda a, b: peak(a, b) * 2)[0]
    (one,) = json.loads(run(*table, "--warm-start", other, "--trials", 3, "--json"))["runs"]
    assert one["winner_row"] == 16


def test_a_negated_latency_replays_but_mixed_signs_do_not(tmp_path):
    assert "Row 24 won" in run(*write(tmp_path / "t.csv", lambda a, b: -(0.8 ** (a + b))))
    with pytest.raises(InputError, match="both signs"):
        run(*write(tmp_path / "t.csv", lambda a, b: a - 2))


@pytest.mark.parametrize("option", [("--sampler", "best"), ("--noise", "nan"), ("--noise", "-1")])
def test_a_bad_option_is_an_input_error(tmp_path, option):
    with pytest.raises(InputError, match=option[1]):
        run(*write(tmp_path / "t.csv", peak), *option)


def test_an_earlier_runs_results_replay(tmp_path):
    tune = {"max-num-seqs": [4, 16, 32], "gpu-memory-utilization": [0.05, 0.9]}
    study = simulated_study(tmp_path, tune=tune)
    run_here(study)
    results = latest(study) / "results.csv"
    for params in ([], ["--params", "max_num_seqs,gpu_memory_utilization"]):
        printed = run(results, "--maximize", "score", *params)
        assert "7 configurations" in printed and "better" in printed and "seqs=32" in printed


def test_a_repeat_gets_the_noise_and_a_launch_half_of_it():
    engine = ReplayEngine(Recording(lambda candidate: 1.0, 0.02), Slot("w"), {}, print)
    launches = []
    for seed in range(1000):
        engine.launch(Launch(Candidate(), {}, {}, 1), seed)
        launches.append([engine.measure(None, k).levels[0].reported[SCORE] for k in range(4)])
    assert fmean(stdev(launch) ** 2 for launch in launches) == pytest.approx(0.02**2, rel=0.1)
    assert stdev(map(fmean, launches)) ** 2 == pytest.approx(0.01**2 + 0.02**2 / 4, rel=0.15)
