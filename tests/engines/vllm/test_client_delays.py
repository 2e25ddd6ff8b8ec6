"""The engine holds real sender processes against the stand-in's own TTFT histogram."""

import contextlib
import subprocess
import sys
import threading
import time

import psutil
import pytest

from optiserve.records.candidate import Candidate
from optiserve.records.events import Progress
from optiserve.records.traffic import Load, Session, Span, Turn
from tests.engines.vllm.rig import rig, study_of
from tests.standin.harness import StandIn

pytestmark = pytest.mark.slow

LOAD = {"prompt_tokens": 64, "output_tokens": 4, "requests": 40, "load": {"rate": 20}}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """One for all tests, since it takes many seconds to import GuideLLM."""
    standin = StandIn(tmp_path_factory.mktemp("delays"))
    sections = {"workload": LOAD, "benchmark": {"engine": "guidellm"}, "slo": {"ttft": "1s"}}
    with rig(study_of(standin, server={"max-num-seqs": 64}, **sections)) as made:
        yield made


@contextlib.contextmanager
def starved(engine):
    """Let the client's senders run for only a moment in each second, once the load has begun."""
    done = threading.Event()
    engine.events.clear()

    def starve():
        while Progress("measuring", 0, 40) not in engine.events and not done.wait(0.01):
            pass
        child = psutil.Process(engine.engine._generator._child.process.pid)
        senders = [sender for parent in child.children() for sender in parent.children()]
        with contextlib.suppress(psutil.NoSuchProcess):
            while not done.is_set():
                for sender in senders:
                    sender.suspend()
                time.sleep(0.9)
                for sender in senders:
                    sender.resume()
                time.sleep(0.01)

    thread = threading.Thread(target=starve)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_starved_client_is_named_with_what_it_needs(engine):
    engine.launch(Candidate({}, {"STANDIN_TTFT": "0.05"}))
    with starved(engine):
        delayed = engine.engine.measure(engine.run, 1).delayed
    assert "where the server's own was" in delayed
    assert "needs more CPU" in delayed


def test_a_server_with_a_slow_front_end_answers_for_it_itself(engine):
    engine.launch(Candidate({}, {"STANDIN_FRONT_END": "0.5"}))
    found = engine.engine.measure(engine.run, 1)
    assert min(request.ttft for request in found.levels[0].requests) > 0.5
    assert found.delayed is None


def test_a_healthy_client_on_a_busy_machine_is_not_blamed(engine):
    engine.launch()
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(rival.kill)
        assert engine.engine.measure(engine.run, 1).delayed is None


def test_the_server_s_counters_leave_out_the_warm_up(engine):
    engine.launch()
    sessions = tuple(Session(0, (Turn(100, 2, (Span(text, 64),)),)) for text in range(5))
    warmup = tuple(Session(0, (each.turns[0]._replace(output_tokens=1),)) for each in sessions)
    run = engine.run.with_value("drawn", Load(sessions, 5, 1, rate=20.0, warmup=warmup))
    counters = engine.engine.measure(run, 1).counters
    assert (counters.prefix_queries, counters.prefix_hits) == (5 * 100, 5 * 64)
