"""Settings against what real servers said of themselves."""

import pytest

from optiserve.engines.vllm.applied import SelfReport, differences
from optiserve.engines.vllm.client import parse_state
from optiserve.engines.vllm.log import ServerLog
from tests import recorded

SERVERS = [("official", "tuned"), ("official", "data-parallel"), ("cpu", "tuned")]


def accounts(build, name):
    """Each of a server's accounts alone, and all together."""
    log = ServerLog()
    log.read(recorded.text(build, f"{name}.log"))
    parts = {
        "arguments": log.arguments,
        "config": recorded.data(build, f"{name}.config.json"),
        "cache_labels": parse_state(recorded.text(build, f"{name}.metrics")).cache_config,
    }
    return {part: SelfReport(**{part: value}) for part, value in parts.items()} | {
        "all": SelfReport(**parts)
    }


def differing(build, name, changes, account="all"):
    settings = recorded.data(build, f"{name}.settings.json") | changes
    return differences(settings, recorded.flag_help(build), accounts(build, name)[account])


@pytest.mark.parametrize("account", ["arguments", "config", "cache_labels", "all"])
@pytest.mark.parametrize(("build", "name"), SERVERS)
def test_a_server_agrees_with_the_settings_that_started_it(build, name, account):
    assert differing(build, name, {}, account) == []


@pytest.mark.parametrize("build", recorded.BUILDS)
@pytest.mark.parametrize(
    ("flag", "value", "known_from"),
    [
        ("enable-prefix-caching", True, "arguments config cache_labels"),
        ("block-size", 32, "arguments config cache_labels"),
        ("gpu-memory-utilization", 0.55, "arguments config cache_labels"),
        ("kv-cache-dtype", "fp8_e5m2", "arguments config cache_labels"),
        ("enable-chunked-prefill", False, "arguments config"),
        ("max-num-seqs", 25, "arguments config"),
        ("max-num-batched-tokens", "2k", "arguments config"),
        ("scheduling-policy", "fcfs", "arguments config"),
        ("tensor-parallel-size", 2, "arguments config"),
        ("dtype", "bfloat16", "arguments config"),
        ("quantization", "fp8", "arguments"),
        ("speculative-config", {"method": "ngram"}, "arguments"),
        ("enable-lora", True, "arguments"),
    ],
)
def test_another_value_is_noticed_in_each_account_that_has_it(build, flag, value, known_from):
    for account in known_from.split():
        assert [each.flag for each in differing(build, "tuned", {flag: value}, account)] == [flag]


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "float16", "kv-cache-dtype": "fp8_e4m3", "max-num-batched-tokens": 2048},
        {"enable-prefix-caching": None, "disable-prefix-caching": True},
        {"disable-log-stats": False, "enforce-eager": False, "tensor-parallel-size": 1},
        {"host": "0.0.0.0", "api-key": "k3y", "served-model-name": "m", "api-server-count": 1},
    ],
)
def test_other_spellings_and_written_defaults_are_no_difference(changes):
    assert differing("official", "tuned", changes) == []


def test_a_value_that_vllm_overruled_is_told_from_one_that_it_never_got():
    help = recorded.flag_help("official")
    settings = {"block-size": 16, "max-model-len": -1}
    read = "{'block_size': 16, 'max_model_len': -1, 'x': Config(mode=<Mode.A: 1>)}"
    report = SelfReport(read, cache_labels={"block_size": "528"}, context=9000)
    assert list(map(str, differences(settings, help, report))) == [
        "--block-size was set to 16, but vLLM changed it to 528"
    ]
    assert differences(settings, help, SelfReport()) == []


@pytest.mark.parametrize(
    ("settings", "read", "labels"),
    [
        ({"chat-template": "<|user|>{{ it's }}"}, {"chat_template": "<|user|>{{ it's }}"}, {}),
        (
            {"override-generation-config": {"stop": ["<end>"]}},
            {"override_generation_config": {"stop": ["<end>"]}},
            {},
        ),
        ({"served-model-name": "test"}, {"served_model_name": ["<redacted>"]}, {}),
        ({"kv-cache-dtype": "bfloat16"}, {"kv_cache_dtype": "bfloat16"}, {"cache_dtype": "auto"}),
    ],
)
def test_markup_a_redaction_and_a_synonym_are_no_difference(settings, read, labels):
    help = recorded.flag_help("official")
    assert differences(settings, help, SelfReport(repr(read), cache_labels=labels)) == []


@pytest.mark.parametrize("flag", ["served-model-name", "reasoning-parser"])
def test_another_name_and_a_lost_one_are_noticed(flag):
    assert [each.flag for each in differing("official", "tuned", {flag: "qwen3"})] == [flag]
