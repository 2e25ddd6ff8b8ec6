"""The class and the limit that give way first as the load rises."""

from optiserve.config.slo import Slo
from optiserve.records.request import LoadLevel, Request
from optiserve.records.trial import LevelResult, Repeat
from optiserve.scoring.metrics import summarize
from optiserve.scoring.weak_spot import WeakSpot, weak_spot

SLO = Slo(ttft="1s").model_copy(update={"classes": {"batch": Slo(e2e="5s", attainment=0.99)}})


def load(rate, slow_chat=0, slow_batch=0, kind="probe"):
    """A load of 900 requests of chat and 100 of batch, of which so many are too slow."""
    requests = [
        Request(
            "ok",
            0.0,
            9.0 if index < slow else 1.0,
            2.0 if index < slow else 0.1,
            0.5,
            8,
            8,
            group=group,
        )
        for group, count, slow in (("chat", 900, slow_chat), ("batch", 100, slow_batch))
        for index in range(count)
    ]
    metrics = summarize([LoadLevel(requests, (0.0, 10.0))], SLO)
    return Repeat("workload", 0, 0, [LevelResult(metrics, rate=rate)], 10.0, kind)


def test_the_lightest_load_that_misses_decides_and_not_an_overload():
    repeats = [load(50, slow_chat=900, slow_batch=10), load(5), load(10, slow_batch=2)]
    assert weak_spot(repeats, SLO) == WeakSpot("batch", "e2e", gave_way=True)


def test_a_class_that_never_misses_is_not_named_for_its_high_target():
    assert weak_spot([load(5, slow_chat=9)], SLO) == WeakSpot("chat", "ttft", gave_way=False)


def test_a_warm_up_does_not_count():
    assert weak_spot([load(5, slow_chat=900, kind="warmup"), load(5)], SLO) is None
