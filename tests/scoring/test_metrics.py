import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.records.request import LoadLevel
from optiserve.scoring.metrics import met, summarize
from optiserve.scoring.policy import check_failures
from tests.scoring.samples import config_with, level, request

SLO = config_with().slo


def test_tpot_leaves_out_the_first_token():
    metrics = summarize([LoadLevel([request(ttft=1.0, tpot=0.01)], (0, 2))], None)
    assert (metrics.ttft.mean, metrics.tpot.mean) == pytest.approx((1000, 10))
    assert metrics.e2e.p99 == pytest.approx(1100)


def test_goodput_counts_only_successes_inside_every_limit():
    metrics = summarize([level(good=80, slow=15, errors=5)], SLO)
    assert (metrics.goodput, metrics.requests_per_second) == (8.0, 9.5)
    assert metrics.attainment == 0.8
    assert metrics.misses == {"ttft": 15, "errors": 5}
    assert metrics.output_tokens_per_second == pytest.approx(9.5 * 11)


def test_limits_are_inclusive_and_one_token_has_no_tpot():
    assert met(request(ttft=0.5), SLO)
    assert not met(request(ttft=0.501), SLO)
    assert met(request(tokens=1, tpot=9.0), SLO)


def test_only_requests_that_end_inside_the_window_count():
    requests = [request(start=start) for start in (0.0, 0.9, 2.0, 2.9)]
    assert summarize([LoadLevel(requests, (1.0, 3.0))], SLO).succeeded == 2


def test_a_cut_off_request_misses_only_if_it_was_already_late():
    late = request("cut_off", start=9.0, ttft=None, latency=1.0)
    metrics = summarize([LoadLevel([*level(9, cut_off=3).requests, late], (0, 10))], SLO)
    assert (metrics.cut_off, metrics.failed, metrics.attainment) == (4, 0, 0.9)


@pytest.mark.parametrize(
    ("sample", "limit", "accepted"),
    [
        (level(99, errors=1), 0, False),
        (level(98, errors=2), 2, True),
        (level(97, errors=3), 2, False),
        (level(993, errors=7), 0.7, True),
        (level(500, cut_off=16), 0, True),
        (level(1, errors=99), 100, True),
        (level(0, errors=10), 100, False),
        (level(0, cut_off=4), 100, False),
    ],
)
def test_failure_policy(sample, limit, accepted):
    assert (check_failures([sample], limit) is None) == accepted


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 20)] * 4), min_size=1, max_size=3))
def test_pooling_loses_no_request_and_goodput_never_passes_throughput(counts):
    metrics = summarize([level(*each) for each in counts], SLO)
    assert metrics.succeeded + metrics.failed + metrics.cut_off == sum(map(sum, counts))
    assert metrics.goodput <= metrics.requests_per_second
    assert metrics.met == sum(each[0] for each in counts)
