"""Whole studies on each kind of traffic."""

import pytest

from optiserve.records.errors import InputError
from optiserve.records.failure import FailureKind
from optiserve.records.measurement import Measurement
from optiserve.study.observer import Observer
from tests.scoring.samples import level
from tests.studies import ROOT, run_here, simulated_study
from tests.study.scripted import Script

DATA = ROOT / "studies/data"
CHAT = {"prompt_tokens": {"median": 500, "p95": 2000}, "output_tokens": {"median": 60, "p95": 200}}
BATCH = {"prompt_tokens": 6000, "output_tokens": 16}
SESSIONS = {**CHAT, "turns": {"median": 3, "p95": 8}, "think_time": "2s"}
QUICK = {"benchmark": {"repeats": 1}, "analysis": {"finalist_validation": False}}


def mix(batch_slo):
    batch = {"name": "batch", "share": 0.2, **BATCH, "slo": batch_slo}
    return {"mix": [{"name": "chat", "share": 0.8, **CHAT}, batch]}


def study(folder, workload, **sections):
    found = simulated_study(folder, **{"tune": {"max-num-seqs": [64]}, **sections})
    return found | {"workload": workload}


def baseline(folder, workload, **sections):
    return run_here(study(folder, workload, tune=None, **QUICK, **sections)).searched[0]


@pytest.mark.parametrize(
    "workload",
    [{"trace": str(DATA / "made-up-log.csv")}, SESSIONS, mix({"e2e": "20s"})],
    ids=["trace", "sessions", "mix"],
)
def test_a_capacity_study_finds_that_two_seats_are_too_few(tmp_path, workload):
    sections = {"server": {"max-num-seqs": 2}, "benchmark": {"repeats": 1}}
    run = run_here(study(tmp_path, {**workload, "requests": 300}, **sections))
    assert (run.state.verdict.outcome, run.state.verdict.winner) == ("better", 1)
    for result in run.searched:
        (capacity,), (metrics,) = result.capacity.values(), result.metrics.values()
        assert metrics.goodput == pytest.approx(capacity, rel=0.25)


def test_a_small_class_with_a_tight_slo_sets_the_capacity(tmp_path):
    server = {"max-num-seqs": 64}
    loose, tight = (
        baseline(tmp_path / name, mix({"ttft": limit}), server=server)
        for name, limit in (("loose", "60s"), ("tight", "400ms"))
    )
    assert tight.capacity["workload"] < 0.6 * loose.capacity["workload"]
    assert tight.metrics["workload"].classes["batch"].attainment >= 0.95


def test_a_small_class_that_misses_is_not_hidden_by_the_large_one(tmp_path):
    workload = mix({"ttft": "20ms"})
    workload["mix"][1]["share"] = 0.02
    result = baseline(tmp_path, {**workload, "load": {"rate": 2}})
    assert result.failure.kind is FailureKind.MISSED_SLO
    assert "batch" in result.failure.message


def test_sessions_lose_their_hits_when_the_cache_cannot_hold_them_over_a_pause(tmp_path):
    workload = {**SESSIONS, "think_time": "30s", "load": {"rate": 2}}

    def hit_rate(blocks):
        server = {"max-num-seqs": 64, "max-model-len": 16384, "num-gpu-blocks-override": blocks}
        result = baseline(tmp_path / str(blocks), workload, server=server | {"block-size": 16})
        return result.repeats[0].counters.prefix_hit_rate

    assert hit_rate(1100) < 0.1 < 0.6 < hit_rate(25_000)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_stops_when_the_longest_prompts_miss_on_an_idle_server(tmp_path, seed):
    # About 8% of these take over 150 ms to read.
    workload = {"prompt_tokens": {"median": 1000, "p95": 7000}, "output_tokens": 16}
    result = baseline(tmp_path, workload, slo={"ttft": "150ms"}, experiment={"seed": seed})
    assert "the longest requests need a looser SLO" in result.failure.message
    assert result.seconds < 3600


class Notices(Observer):
    def __init__(self):
        self.texts = []

    def notice(self, text):
        self.texts.append(text)


def test_a_study_says_how_much_of_its_trace_it_uses_and_notices_a_changed_one(tmp_path):
    log = tmp_path / "log.csv"
    rows = [f"{index / 4},{9000 if index == 7 else 300},20\n" for index in range(80)]
    log.write_text("time,prompt_tokens,output_tokens\n" + "".join(rows))
    workload = {"trace": str(log), "load": {"scale": 2}}
    form, observer = study(tmp_path, workload, server={"max-model-len": 4096}, **QUICK), Notices()

    run = run_here(form, observer)

    assert any("79 requests used, 1 skipped" in text for text in observer.texts)
    assert run.searched[0].metrics["workload"].requests_per_second == pytest.approx(8, rel=0.1)
    log.write_text(log.read_text().replace(",300,", ",301,"))
    with pytest.raises(InputError, match="workload"):
        run_here(form, resume=run.layout.folder)


@pytest.mark.parametrize(("delays", "state"), [(1, "complete"), (99, "failed")])
def test_a_load_that_the_client_delayed_is_sent_again_and_never_scored(delays, state):
    def serve(launch):
        if launch.params and len(launch.seeds) <= delays:
            return Measurement([level(900)], 10, delayed="the client needs more cores.")
        return 10

    script = Script(serve, tune={"max-num-seqs": [8]}, **QUICK)
    script.play()

    trial = script.run.searched[1]
    assert trial.state == state
    assert trial.scores == ([1.0] if state == "complete" else [])
    assert len(set(script.launches[1].seeds)) == 2
    assert state == "complete" or "the client needs more cores" in trial.failure.message
