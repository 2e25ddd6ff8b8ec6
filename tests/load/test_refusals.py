"""A refused request shows the server's message and the remedy, and may end the study."""

import pytest

from optiserve.records.errors import OptiserveError
from optiserve.records.failure import FailureKind
from optiserve.scoring.policy import check_failures
from tests.load.driver import KEY, serve, workload
from tests.studies import run_here, standin_study

CHAT = "/v1/chat/completions"
NO_TEMPLATE = "Default chat template is no longer allowed, so you must provide a chat template."


def failure_of(driver, standin, options, *flags, faults=""):
    with serve(standin, *flags, STANDIN_FAULTS=faults) as url:
        result = driver.run(url, options)
    return check_failures(result.levels, 0).message, result


def test_a_long_prompt(either, standin):
    message, _ = failure_of(either, standin, workload(), "--max-model-len", "48")
    assert "400 Bad Request: This model's maximum context length is 48 tokens." in message
    assert "Raise server.max-model-len" in message
    assert "http" not in message


@pytest.mark.slow
def test_guidellm_s_own_senders_keep_the_server_s_message_too(guidellm, standin):
    options = {
        "profile": {"kind": "synchronous"},
        "constraints": [{"kind": "max_requests", "count": 2}],
        "data": [{"kind": "synthetic_text", "prompt_tokens": 64, "output_tokens": 4}],
    }
    message, _ = failure_of(guidellm, standin, options, "--max-model-len", "48")
    assert "400 Bad Request: This model's maximum context length is 48 tokens." in message


def test_no_chat_template(either, standin):
    options = {**workload(), "request_format": CHAT}
    message, _ = failure_of(either, standin, options, faults=f"refuse=400 {NO_TEMPLATE}")
    assert f"400 Bad Request: {NO_TEMPLATE} Set server.chat-template" in message


def test_a_servers_own_fault_is_quoted_without_its_secrets(either, standin):
    message, result = failure_of(either, standin, workload(), faults=f"refuse=503 No {KEY} here")
    assert "503 Service Unavailable: No " in message
    assert "server log" in message
    assert KEY not in str(result)


def test_a_reply_that_ignores_ignore_eos(either, standin):
    options = {**workload(), "request_format": CHAT}
    message, _ = failure_of(either, standin, options, faults="end_token=2")
    assert "though it was sent ignore_eos" in message
    assert "request_format to /v1/completions" in message


def chat_study(tmp_path, standin, faults, load, **sections):
    sizes = {"prompt_tokens": 16, "output_tokens": 8, "requests": 4}
    runs = [{"name": "chat", "request_format": CHAT, "workload": {**sizes, "load": load}}]
    benchmark = {"runs": runs, **sections.pop("benchmark", {})}
    return standin_study(tmp_path, standin, faults, workload=None, benchmark=benchmark, **sections)


@pytest.mark.parametrize(
    ("faults", "load", "engine", "said"),
    [
        (f"refuse=400 {NO_TEMPLATE}", "capacity", "vllm", "template.\nSet server.chat-template"),
        ("end_token=3", {"concurrency": 4}, "vllm", "ignore_eos.\n.*/v1/completions"),
        pytest.param(
            *("refuse=422 No such field", {"rate": 50}, "guidellm", "No such field.\nChange"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["no template", "an end token", "another refusal"],
)
def test_what_no_setting_cures_stops_the_study_at_its_first_launch(
    tmp_path, standin, faults, load, engine, said
):
    study = chat_study(tmp_path, standin, faults, load, benchmark={"engine": engine})
    study["slo"]["attainment"] = 0.5
    with pytest.raises(OptiserveError, match=said):
        run_here(study)
    assert len(standin.launches()) == 1


def test_what_a_tuned_setting_cures_prunes_only_its_trial(tmp_path, standin):
    tune = {"max-model-len": {"values": [64]}}
    run = run_here(standin_study(tmp_path, standin, server={"max-model-len": 20}, tune=tune))
    short, long = run.searched
    assert short.failure.kind is FailureKind.FAILED_REQUESTS
    assert "context length is 20 tokens. Raise server.max-model-len" in short.failure.message
    assert long.state == "complete"
