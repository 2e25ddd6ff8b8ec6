"""A vLLM's `/metrics` as a source of traffic, from a saved page or from a URL."""

import base64
import re
import socket

import numpy as np
import pytest

from optiserve import InputError, describe_traffic
from optiserve.config.workload import Workload
from optiserve.traffic.metrics_page import MetricsPage
from optiserve.traffic.metrics_url import fetch_metrics
from optiserve.traffic.workload import Traffic
from tests import recorded
from tests.traffic.pages import page, serving

RANDOM = np.random.default_rng(3)
COUNT = 1000


def log_normal(median, sigma, most):
    return np.clip(RANDOM.lognormal(np.log(median), sigma, COUNT).round(), 1, most).tolist()


PROMPTS, ANSWERS = log_normal(800, 1, 30_000), log_normal(150, 0.8, 4000)
CHAT = page(("m", PROMPTS, ANSWERS), hit_rate=0.25)
SMALL = page(("m", [100, 300], [10, 30]))


def profile(text, **options):
    return MetricsPage(text, "page", **options).profile


def test_means_are_exact_and_percentiles_lie_well_inside_the_buckets_width():
    found = profile(CHAT)
    assert (found.requests, found.rate, found.arrival_cv) == (COUNT, None, None)
    assert found.prefix_reuse == pytest.approx(0.25)
    for spread, lengths in ((found.prompt_tokens, PROMPTS), (found.output_tokens, ANSWERS)):
        assert spread.mean == pytest.approx(np.mean(lengths))
        assert [spread.p50, spread.p95] == pytest.approx(np.percentile(lengths, [50, 95]), rel=0.1)
        assert spread.max is None
        assert sum(share for _, _, share in spread.histogram) == pytest.approx(1)


def test_a_fixed_length_is_found_inside_its_bucket():
    found = MetricsPage(page(("m", [1024] * 50, [500] * 50)), "page")
    assert found.profile.prompt_tokens.p50 == pytest.approx(1024, rel=0.01)
    assert found.workload()[0].fixed_lengths == (1024, 500)


KINDS = {
    "long tails": (PROMPTS, ANSWERS, {}),
    "a shared prefix": (PROMPTS, ANSWERS, {"hit_rate": 0.3}),
    "nearly all hits": (PROMPTS, ANSWERS, {"hit_rate": 0.95}),
    "two humps": ([100] * 900 + [30_000] * 100, [2, 3] * 500, {}),
    "past the last edge": (RANDOM.integers(22_000, 39_000, COUNT).tolist(), [90] * COUNT, {}),
    "answers fill the context": ([90] * COUNT, log_normal(6000, 1, 32_000), {"context": 32_768}),
    "an unstated context": (
        log_normal(8000, 1.1, 125_000),
        ANSWERS,
        {"context": 131_072, "says_context": False},
    ),
    "three requests": ([30, 700, 9000], [5, 80, 81], {}),
}


@pytest.mark.parametrize(("prompts", "answers", "options"), KINDS.values(), ids=KINDS)
def test_the_workload_gives_back_the_mean_lengths_when_drawn(prompts, answers, options, tmp_path):
    (tmp_path / "page").write_text(page(("m", prompts, answers), **options))
    written = describe_traffic(tmp_path / "page")["workload"]
    workload = Workload.model_validate({**written, "requests": 2000, "load": {"rate": 10}})
    load = Traffic(workload, options.get("context", 40_960)).draw(workload, seed=5)
    turns = [turn for session in load.sessions for turn in session.turns]
    drawn = np.mean([(turn.prompt_tokens, turn.output_tokens) for turn in turns], axis=0)
    assert drawn == pytest.approx([np.mean(prompts), np.mean(answers)], rel=0.05)
    hit_rate = workload.shared_prefix_tokens / drawn[0]
    assert hit_rate == pytest.approx(options.get("hit_rate", 0), abs=0.02)


def test_engines_and_models_are_added_up_unless_one_model_is_named():
    text = page(("a", [100], [10]), ("a", [300], [30]), ("a", [], []), ("b", [5000], [500]))
    both, one = profile(text), profile(text, model="a")
    assert (both.requests, both.prompt_tokens.mean, both.skipped) == (3, 1800, {})
    assert "a (2), b (1)" in both.notes[-1]
    assert (one.requests, one.prompt_tokens.mean, sum(one.skipped.values())) == (2, 200, 1)


def test_servers_with_other_buckets_are_added_up():
    found = profile(SMALL + page(("long", [90_000] * 2, [40] * 2), context=131_072))
    assert (found.requests, found.prompt_tokens.mean) == (4, 45_100)
    assert 50_000 < found.prompt_tokens.p95 <= 100_000


@pytest.mark.parametrize("name", ["official/tuned", "official/data-parallel", "cpu/tuned"])
def test_the_pages_of_real_servers_are_read(name):
    found = describe_traffic(recorded.FOLDER / f"{name}.metrics.gz")
    assert (found["requests"], found["rate"]) == (1, None)
    assert found["workload"] == {"prompt_tokens": 4, "output_tokens": 4}
    # Only the data-parallel server had a prefix cache.
    assert found["prefix_reuse"] == (0 if "parallel" in name else None)


SAVED = {
    "by PowerShell": SMALL.replace("\n", "\r\n").encode("utf-16"),
    "by a browser": f"<html><body><pre>{SMALL}</pre></body></html>".encode(),
    "with its headers": f"HTTP/1.1 200 OK\r\nserver: uvicorn\r\n\r\n{SMALL}".encode(),
    "through grep": re.sub(r"(?m)^#.*\n", "", SMALL).encode(),
    "after an earlier reading": (page(("m", [100], [10])) + SMALL).encode(),
    "from Ray": SMALL.replace("vllm:", "ray_vllm_").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_page_is_read_however_it_was_saved(content, tmp_path):
    (tmp_path / "metrics.txt").write_bytes(content)
    found = describe_traffic(tmp_path / "metrics.txt")
    means = found["prompt_tokens"]["mean"], found["output_tokens"]["mean"]
    assert (found["requests"], means) == (2, (200, 20))


REFUSED = {
    "has finished no request": page(("m", [], [])),
    "--disable-log-stats": "# TYPE process_open_fds gauge\nprocess_open_fds 9.0\n",
    "generation_tokens is cut short": SMALL[: SMALL.index("# HELP vllm:request_generation")],
    "prompt_tokens is cut short or does not add up": SMALL.replace("} 2.0", "} 0.0", 1),
    r"page:3: it is not a count": SMALL.replace("} 0.0", "} NaN", 1),
    r"page:4: it is not a count": SMALL.replace('le="2.0",model_name="m"} 0.0', 'le="2', 1),
}


@pytest.mark.parametrize(("cause", "text"), REFUSED.items(), ids=REFUSED)
def test_a_page_that_describes_no_traffic_is_refused_with_its_cause(cause, text, tmp_path):
    (tmp_path / "page").write_text(text)
    with pytest.raises(InputError, match=cause):
        describe_traffic(tmp_path / "page")


def test_a_server_is_found_by_any_usual_form_of_its_address():
    routes = {"/metrics": "/metrics/", "/metrics/": SMALL, "/llm/metrics": SMALL, "/stats": SMALL}
    with serving(routes) as address:
        paths = ("", "/", "/metrics", "/v1", "/v1/chat/completions", "/llm/v1/", "/stats")
        for source in (address, *(f"http://{address}{path}" for path in paths)):
            assert fetch_metrics(source).text == SMALL, source
        with pytest.raises(InputError, match="answered 404 Not Found"):
            describe_traffic(f"http://{address}/elsewhere")


def test_a_rate_needs_the_servers_start_and_its_clock():
    text = re.sub(r"(_created\{.*\}) .*", r"\1 1700000000", CHAT)
    with serving({"/metrics": text}, now=1_700_000_500) as address:
        assert describe_traffic(address)["rate"] == COUNT / 500
    assert profile(re.sub(r"(?m)^(vllm.*)$", r"\1 1700000250000", text)).rate == COUNT / 250
    assert profile(text, now=1_700_000_002).rate is None
    assert profile(re.sub(r".*_created.*\n", "", text), now=1_700_000_500).rate is None


def test_credentials_are_sent_and_no_error_shows_them():
    wanted = "Basic " + base64.b64encode(b"ops:hush/1").decode()
    routes = {"/metrics": SMALL, "/idle/metrics": page(("m", [], []))}
    with serving(routes, authorization=wanted) as address, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert describe_traffic(f"http://ops:hush%2F1@{address}")["requests"] == 2
        for source, cause in {
            f"http://ops:hush@{address}/metrics?tenant=hush": "401 Unauthorized",
            f"ops:hush%2F1@{address}/idle?tenant=hush": "finished no request",
            f"http://ops:hush@127.0.0.1:{closed.getsockname()[1]}": "Connection refused",
            f"http://ops:hush/1@{address}": "%2F",
            f"ftp://ops:hush@{address}/log.csv": "Download a trace first",
        }.items():
            with pytest.raises(InputError, match=cause) as error:
                describe_traffic(source)
            assert not re.search("hush|ops", str(error.value))


def test_a_page_past_the_limit_is_refused(monkeypatch, tmp_path):
    for module in ("metrics_page", "metrics_url"):
        monkeypatch.setattr(f"optiserve.traffic.{module}.MAX_DATA_BYTES", 1000)
    (tmp_path / "page").write_text(SMALL)
    with serving({"/metrics": SMALL}) as address:
        for source in (address, tmp_path / "page"):
            with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
                describe_traffic(source)


@pytest.mark.parametrize(("gauge", "reuse"), [(0.3, pytest.approx(0.3)), (-1, None)])
def test_an_older_release_gives_its_hit_rate_as_a_gauge(gauge, reuse):
    lengths = [line for line in SMALL.splitlines(keepends=True) if "vllm:request_" in line]
    labels = re.search(r"_sum(\{.*\})", "".join(lengths))[1]
    text = "".join(lengths) + f"vllm:gpu_prefix_cache_hit_rate{labels} {gauge}\n"
    assert profile(text).prefix_reuse == reuse
