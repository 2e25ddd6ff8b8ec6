from dataclasses import replace

import pytest

from optiserve.records.request import LoadLevel
from optiserve.report.notices import describe
from optiserve.scoring.overload import closest_miss
from tests.scoring.samples import request
from tests.study.scripted import Script

RATE, REQUESTS = 20.0, 100


def served(capacity, tpot=0.01):
    """The requests arrive at `RATE`, and wait their turn at a server of this capacity."""
    waits = [0.1 + max(0.0, n / capacity - n / RATE) for n in range(REQUESTS)]
    sent = [request(start=n / RATE, ttft=wait, tpot=tpot) for n, wait in enumerate(waits)]
    return LoadLevel(sent, (0.0, sent[-1].end), rate=RATE)


def study(serve, racing=True):
    script = Script(
        lambda launch: serve(len(script.launches)),
        tune={"max-num-seqs": {"values": list(range(1, 30))}},
        optimization={"sampler": "random", "trials": 8},
        benchmark={"racing": racing},
    )
    return script, script.play()


def test_a_rate_out_of_reach_stops_the_search_and_says_what_is_carried():
    script, verdict = study(lambda count: served(5.0 if count == 2 else 2.0))
    assert len(script.launches) == 4
    assert "about 5 of the 20 req/s" in describe(script.run.state.search_end.reason)
    assert verdict.outcome == "no_result"
    assert "carries about 5 of the 20 req/s offered at best (trial 1)" in verdict.summary


@pytest.mark.parametrize(
    ("serve", "racing"),
    [
        (lambda count: served(15.0), True),
        (lambda count: served(0.5 * 1.3**count), True),
        (lambda count: served(100.0, tpot=2.0), True),
        (lambda count: served(5.0), False),
    ],
    ids=["within-reach", "still-rising", "long-replies-and-no-queue", "early-stop-off"],
)
def test_the_search_goes_on_while_there_is_hope(serve, racing):
    script, _ = study(serve, racing)
    assert len(script.launches) == 9


def test_the_closest_of_far_misses_is_the_one_that_served_most():
    def serve(count):
        whole = served(15.0, tpot=0.06) if count == 3 else served(11.0)
        return replace(whole, requests=whole.requests[5:])

    script, verdict = study(serve)
    assert min(script.run.searched, key=lambda result: result.excess).number != 2
    assert closest_miss(script.run.searched).number == 2
    assert "Closest was trial 2" in verdict.summary
