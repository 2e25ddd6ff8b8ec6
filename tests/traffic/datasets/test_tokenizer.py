"""A dataset that is read before its model's tokenizer has been downloaded, and after."""

import pytest

from optiserve.study.loading import parse_config
from optiserve.study.traffic import study_traffic, traffic_notices
from tests.standin.model import write_model
from tests.traffic.datasets.reading import prompts, source_of


def download(cache, revision="main"):
    """Put `some/model` in a Hub cache. Its tokenizer has a token for each character."""
    home = cache / "models--some--model"
    write_model(home / "snapshots" / "abc")
    (home / "refs").mkdir()
    (home / "refs" / revision).write_text("abc")


@pytest.fixture(autouse=True)
def default_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "default"))


def test_the_tokenizer_is_found_in_the_hub_s_cache(tmp_path):
    download(tmp_path / "default")
    counted, estimated = (
        source_of(tmp_path, "x" * 400, "a.txt", model=name).profile
        for name in ("some/model", "other/model")
    )
    assert (counted.prompt_tokens.max, estimated.prompt_tokens.max) == (400, 100)
    assert "estimated at 4 bytes a token, as other/model has no" in estimated.notes[0]


def test_without_a_tokenizer_text_that_takes_many_tokens_is_given_room_for_them(tmp_path):
    prose, numbers, chinese = "so they say " * 30 + "here", "17,4;" * 60, "潮汐" * 60
    source = source_of(tmp_path, f"{prose}\n{numbers}\n{chinese}", "a.txt", 200, output_tokens=4)
    assert prompts(source) == [prose]
    assert source.profile.skipped == {"may be longer than the context of 200 tokens": 2}
    assert "For exact lengths, set server.tokenizer" in " ".join(source.profile.notes)


@pytest.mark.parametrize(
    ("server", "env", "cache", "revision"),
    [
        ({}, {}, "default", "main"),
        ({"revision": "v2", "download-dir": "{}/weights"}, {}, "weights", "v2"),
        ({"tokenizer-revision": "v3", "download-dir": "{}/weights"}, {}, "default", "v3"),
        ({}, {"HF_HOME": "{}/home"}, "home/hub", "main"),
    ],
)
def test_a_study_counts_again_once_it_has_the_tokenizer(tmp_path, server, env, cache, revision):
    (path := tmp_path / "a.txt").write_text("short\n" + "long" * 75)
    server, env = ({k: v.format(tmp_path) for k, v in each.items()} for each in (server, env))
    config = parse_config(
        {
            "server": {"model": "some/model", "max-model-len": 200, **server},
            "env": env,
            "tune": {"max-num-seqs": {"values": [1, 2]}},
            "workload": {"dataset": str(path), "output_tokens": 4, "load": {"concurrency": 1}},
        }
    )
    before = study_traffic(config)
    (notice,) = traffic_notices(before)
    assert "2 requests used, none skipped" in notice
    assert "estimated" in notice

    download(tmp_path / cache, revision)
    after = study_traffic(config, before)
    (notice,) = traffic_notices(after)
    assert "1 skipped (1 are longer than the context of 200 tokens)" in notice
    assert "estimated" not in notice
    assert study_traffic(config, after) == after
