import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from optiserve.config.flags import FlagHelp, check_flags, flag_problems, render_flags, serve_command
from optiserve.config.loading import load_config
from optiserve.engines.vllm.environment import SILENT
from optiserve.records.errors import InputError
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


# Prints vLLM's help, then parses each command that it is sent.
REAL_PARSER = """
import dataclasses, json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
top = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))
FlexibleArgumentParser._search_keyword = "all"
print("ANSWER", json.dumps(serve.format_help()), flush=True)
plain = lambda value: vars(value) if dataclasses.is_dataclass(value) else str(value)
for line in sys.stdin:
    print("ANSWER", json.dumps(vars(top.parse_args(json.loads(line))), default=plain), flush=True)
"""


@pytest.fixture(scope="module")
def real_parser():
    program = shutil.which("vllm")
    assert program, "the real tests need vllm on PATH"
    argv = [Path(program).resolve().with_name("python"), "-c", REAL_PARSER]
    env = {**os.environ, **SILENT, "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env=env, **pipes) as child:
        answers = (json.loads(line[7:]) for line in child.stdout if line.startswith("ANSWER "))

        def parse(words):
            print(json.dumps(words), file=child.stdin, flush=True)
            return next(answers)

        yield FlagHelp.parse(next(answers)), parse


@pytest.mark.real
def test_real_vllm_reads_the_values_that_were_meant(real_parser):
    help, parse = real_parser
    config = study(
        server={
            "enable-prefix-caching": False,
            "enforce_eager": True,
            "disable-log-stats": False,
            "disable-log-requests": True,
            "tp": 2,
            "O": 1,
            "max-model-len": -1,
            "max-num-batched": "8K",
            "device-memory-utilization": 0.85,
            "served-model-name": ["a.b", "c d"],
            "cudagraph-capture-sizes": [1, 2, 4],
            "middleware": ["m.One", "m.Two"],
            "allowed-origins": ["http://localhost", "*"],
            "lora-modules": ["x=/a", {"name": "y", "path": "/b"}],
            "response-role": "--x_y.z=1",
            "speculative-config": {"method": "ngram", "num_speculative_tokens": 2},
            "speculative-config.num_speculative_tokens": 5,
            "hf-overrides.rope_parameters.factor": 2.5,
            "cc.custom_ops+": "none,+rms_norm",
        }
    )
    check_flags(config, help)
    parsed = parse(serve_command(config.model, config.server, help))
    expected = {
        "model_tag": "org/model",
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "disable_log_stats": False,
        "enable_log_requests": False,
        "tensor_parallel_size": 2,
        "optimization_level": "1",
        "max_model_len": -1,
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.85,
        "served_model_name": ["a.b", "c d"],
        "cudagraph_capture_sizes": [1, 2, 4],
        "middleware": ["m.One", "m.Two"],
        "allowed_origins": ["http://localhost", "*"],
        "response_role": "--x_y.z=1",
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 5},
        "hf_overrides": {"rope_parameters": {"factor": 2.5}},
    }
    assert {name: parsed[name] for name in expected} == expected
    assert [(each["name"], each["path"]) for each in parsed["lora_modules"]] == [
        ("x", "/a"),
        ("y", "/b"),
    ]
    assert parsed["compilation_config"]["custom_ops"] == ["none", "+rms_norm"]


@pytest.mark.real
def test_real_vllm_takes_every_switch_both_ways(real_parser):
    help, parse = real_parser
    switches = {flag.name for flag in help.flags.values() if flag.takes == "nothing"} - {"help"}
    assert len(switches) > 50
    for on in (True, False):
        settings = study(server=dict.fromkeys(switches, on)).server
        parsed = parse(serve_command("org/model", settings, help))
        assert [name for name in switches if parsed[name.replace("-", "_")] is not on] == []
    # What is assumed where there is no vLLM to ask holds for this one.
    assert render_flags(settings) == render_flags(settings, help)


@pytest.mark.real
def test_real_vllm_has_every_flag_of_the_shipped_studies(real_parser):
    paths = (Path(__file__).parents[2] / "studies").glob("*.yaml")
    assert [
        line for path in paths for line in flag_problems(load_config(path), real_parser[0])
    ] == []
