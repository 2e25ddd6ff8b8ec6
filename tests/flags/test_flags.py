import json
from pathlib import Path

import pytest

from optiserve.config.flag_checks import check_flags, flag_problems
from optiserve.flags.rendering import render_flags
from optiserve.records.errors import InputError
from optiserve.study.loading import load_config
from tests import recorded
from tests.config.files import HELP, load, study


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"enable-prefix-caching": False}, ["--no-enable-prefix-caching"]),
        ({"disable-log-stats": False, "max-num-seqs": None, "served-model-name": []}, []),
        ({"served-model-name": ["a", "b"]}, ["--served-model-name", "a", "b"]),
        ({"middleware": ["a", "b"]}, ["--middleware", "a", "--middleware", "b"]),
        ({"allowed-origins": ["*"]}, ["--allowed-origins", '["*"]']),
        ({"watermark": -0.5}, ["--watermark=-0.5"]),
    ],
)
@pytest.mark.parametrize("help", [HELP, None])
def test_fault_18_rendering_is_the_same_with_and_without_a_vllm_to_ask(settings, words, help):
    assert render_flags(settings, help) == words


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"asc": 2}, ["--api-server-count", "2"]),
        ({"max-num-batched": 512}, ["--max-num-batched-tokens", "512"]),
        ({"disable-log-requests": True}, ["--no-enable-log-requests"]),
        ({"disable-log-requests": False}, []),
        ({"enable-log-stats": False}, ["--disable-log-stats"]),
        ({"trace-mode": False}, ["--trace-mode", "off"]),
    ],
)
def test_the_help_decides_what_another_spelling_means(settings, words):
    assert render_flags(settings, HELP) == words
    assert flag_problems(study(server=settings), HELP) == []


def test_dotted_keys_are_laid_over_the_json_and_keep_their_underscores():
    whole = {"method": "ngram", "inner": {"a": 1}}
    dotted = {"sc.inner.top_k": "2", "speculative_config.names+": "x,y"}
    for written in (whole, json.dumps(whole)):
        flag, value = render_flags(study(server={"speculative-config": written, **dotted}).server)
        assert flag == "--speculative-config"
        assert json.loads(value) == {
            "method": "ngram",
            "inner": {"a": 1, "top_k": 2},
            "names": ["x", "y"],
        }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("max-num-sequences: [1]", "no flag --max-num-sequences. Did you mean --max-num-seqs?"),
        ("enable-prefx-caching: [false]", "Did you mean --enable-prefix-caching?"),
        ("max-num: [1]", "no flag --max-num."),
        ("performance-mode: [balanced, thruput]", "Did you mean throughput?"),
        ("max-num-seqs: [true]", "needs a value"),
        ("disable-log-stats: [often]", "takes no value"),
        ("max-num-seqs: [[1, 2]]", "not a list"),
        ("asc: [1]\n  api-server-count: [2]", "are both --api-server-count"),
    ],
)
def test_what_this_vllm_would_refuse_is_named_before_a_launch(tmp_path, line, words):
    config = load(tmp_path, f"tune:\n  {line}")
    with pytest.raises(InputError, match=r"chat.yaml:\d: ") as error:
        check_flags(config, HELP)
    assert words in str(error.value)


def test_a_list_item_cannot_smuggle_in_a_flag():
    with pytest.raises(InputError, match="begins with a dash"):
        study(server={"served-model-name": ["a", "--trust-remote-code"]})


@pytest.mark.parametrize("build", recorded.BUILDS)
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"enable-chunked-prefill": False}, ["--no-enable-chunked-prefill"]),
        ({"enable-expert-parallel": False}, ["--no-enable-expert-parallel"]),
        ({"disable-lora": True}, ["--no-enable-lora"]),
        ({"disable-lora": False}, ["--enable-lora"]),
        ({"enable-sliding-window": False}, ["--disable-sliding-window"]),
        ({"enable-sliding-window": True}, ["--no-disable-sliding-window"]),
        ({"disable-log-stats": False}, []),
    ],
)
def test_a_switch_and_its_inverse_mean_the_same_in_both_releases(build, settings, words):
    assert render_flags(settings, recorded.flag_help(build)) == words
    assert flag_problems(study(server=settings), recorded.flag_help(build)) == []


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"server": {"enable-lora": True}, "tune": {"disable-lora": [True]}}, "are both"),
        ({"server": {"disable-lora": "sometimes"}}, "takes no value"),
        ({"server": {"disable-loar": True}}, "Did you mean --disable-lora?"),
    ],
)
def test_an_inverse_spelling_is_checked_like_the_flags_own(sections, words):
    (problem,) = flag_problems(study(**sections), recorded.flag_help("official"))
    assert words in problem


@pytest.mark.parametrize("build", recorded.BUILDS)
def test_both_releases_have_every_flag_of_the_shipped_studies(build):
    paths = (Path(__file__).parents[2] / "studies").glob("*.yaml")
    help = recorded.flag_help(build)
    assert [line for path in paths for line in flag_problems(load_config(path), help)] == []
