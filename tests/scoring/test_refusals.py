import pytest

from optiserve.records.request import LoadLevel, Request
from optiserve.scoring.refusals import diagnose
from optiserve.study.loading import parse_config

TOO_LONG = "400 Bad Request: This model's maximum context length is 512 tokens."
HARMONY = "ValueError('Unexpected token 200002 while expecting start token 200006')"


def level(*errors):
    return LoadLevel([Request("error", 0, 1, None, None, 500, 12, error=e) for e in errors], (0, 1))


@pytest.mark.parametrize(
    ("error", "tuned", "server", "doomed"),
    [
        (TOO_LONG, "max-num-seqs", {}, True),
        (TOO_LONG, "max-model-len", {}, False),
        (TOO_LONG, "max-num-seqs", {"max-model-len": -1}, False),
        ("the stream ended after 12 of 64 tokens", "max-num-seqs", {}, True),
        (HARMONY, "max-num-seqs", {}, True),
        ("400 Bad Request: Too many logprobs.", "max-num-seqs", {}, True),
        ("400 Bad Request: Too many logprobs.", "max-logprobs", {}, False),
        ("429 Too Many Requests", "max-num-seqs", {}, False),
        ("500 Internal Server Error: The engine died.", "max-num-seqs", {}, False),
    ],
)
def test_only_what_no_tuned_setting_could_cure_dooms_a_study(error, tuned, server, doomed):
    config = parse_config(
        {
            "server": {"model": "some/model", **server},
            "workload": {"prompt_tokens": 8, "output_tokens": 8, "load": {"concurrency": 1}},
            "tune": {tuned: {"values": [64, 128]}},
        }
    )
    assert diagnose([level(error)], context=512).dooms(config) == doomed


def test_a_stream_that_broke_inside_the_context_is_no_refusal():
    assert not diagnose([level("the stream ended after 12 of 64 tokens")], 1024).is_refusal


def test_errors_that_differ_only_in_their_figures_count_as_one():
    long = [TOO_LONG.replace("512", size) for size in ("1", "2", "3")]
    assert "max-model-len" in diagnose([level("reset", "reset", *long)]).remedy
