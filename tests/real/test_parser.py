"""Our flags, as read by vLLM's own parser: the official release's, and the CPU build's."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from optiserve.config.flag_checks import check_flags
from optiserve.engines.vllm.applied import SelfReport, differences
from optiserve.flags.help import FlagHelp
from optiserve.flags.rendering import serve_command
from optiserve.records.candidate import Candidate
from optiserve.records.failure import StepFailed
from optiserve.store.files import write_record
from tests import recorded
from tests.config.files import study
from tests.emulated import machine
from tests.engines.vllm.rig import rig, study_of
from tests.real.servers import QUIET
from tests.report.runs import command, quick_run, rewrite

pytestmark = pytest.mark.real

# Prints vLLM's help, then for each command that it is sent what was parsed and what vLLM would log.
PARSER = """
import json, sys
from dataclasses import fields, is_dataclass
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
top = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))
FlexibleArgumentParser._search_keyword = "all"
print("ANSWER", json.dumps(serve.format_help()), flush=True)
as_dict = lambda it: {field.name: getattr(it, field.name, None) for field in fields(it)}
plain = lambda it: as_dict(it) if is_dataclass(it) else str(it)
defaults = vars(top.parse_args(["serve"]))
for line in sys.stdin:
    parsed = vars(top.parse_args(json.loads(line)))
    logged = repr({name: parsed[name] for name, usual in defaults.items() if parsed[name] != usual})
    print("ANSWER", json.dumps({**parsed, "logged": logged}, default=plain), flush=True)
"""


@dataclass
class Parser:
    build: str
    help_text: str
    parse: object

    @property
    def help(self):
        return FlagHelp.parse(self.help_text)

    def two_way(self):
        """Each such flag's name and its inverse, if any, read without optiserve's own reader."""
        listed = re.findall(r"(?m)^  --(\S+), (?:-\w+, )?--(\S+?)(?:, -\w+)?$", self.help_text)
        assert len(listed) > 70
        return {name: None if other.startswith("no-") else other for name, other in listed}


@pytest.fixture(scope="module", params=recorded.BUILDS)
def vllm(request):
    program = machine.VLLM if request.param == "official" else shutil.which("vllm")
    assert program, "the real tests need vllm on PATH"
    argv = [Path(program).resolve().with_name("python"), "-c", PARSER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        argv, env={**os.environ, **QUIET, "HF_HUB_OFFLINE": "1"}, **pipes
    ) as child:
        answers = (json.loads(line[7:]) for line in child.stdout if line.startswith("ANSWER "))

        def parse(words):
            print(json.dumps(words), file=child.stdin, flush=True)
            return next(answers)

        yield Parser(request.param, next(answers), parse)


def launched(vllm, settings, folder, standin):
    """The arguments of a launch, caught by a program that has vLLM's help and then exits."""
    (folder / "help").write_text(vllm.help_text)
    program = folder / "catcher"
    program.write_text(
        f'#!/bin/sh\ncase "$*" in *--help*) cat {folder}/help;; '
        f'serve*) printf "%s\\n" "$@" > {folder}/caught;; esac\n'
    )
    program.chmod(0o755)
    config = study_of(standin, server=settings, execution={"vllm_command": [str(program)]})
    with rig(config) as r, pytest.raises(StepFailed):
        r.launch()
    return (folder / "caught").read_text().splitlines()


def exported(form, with_help=True):
    def arguments(vllm, settings, folder, standin):
        def tuned(result):
            trial = replace(result.trial, candidate=Candidate(study(server=settings).server))
            return replace(result, trial=trial) if result.number == 1 else result

        run = rewrite(quick_run(folder, tune={"max-num-seqs": [4]}), tuned)
        if with_help:
            write_record(run.layout.vllm_flags, vllm.help)
        text = command("export", run.layout.folder, "--trial", 1, "--format", form).stdout
        if form == "command":
            return shlex.split(text)[1:]
        (folder / "vllm.yaml").write_text(text)
        return ["serve", "--config", str(folder / "vllm.yaml")]

    return arguments


ROUTES = {
    "launch": launched,
    "command": exported("command"),
    "vllm-config": exported("vllm-config"),
    "command of a simulated study": exported("command", with_help=False),
    "vllm-config of a simulated study": exported("vllm-config", with_help=False),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("value", [True, False])
def test_every_two_way_flag_reaches_the_parser_with_its_value(
    vllm, route, value, tmp_path, standin
):
    flags = vllm.two_way()
    inverses = {inverse: not value for inverse in flags.values() if inverse}
    if "simulated" in route and inverses:
        # With no help to ask, this name is taken for the flag of older releases.
        inverses["enable-log-requests"] = not inverses.pop("disable-log-requests")
    spellings = [dict.fromkeys(flags, value)]
    if inverses:
        spellings.append({name: value for name in flags if not flags[name]} | inverses)
    for number, settings in enumerate(spellings):
        (folder := tmp_path / str(number)).mkdir()
        parsed = vllm.parse(ROUTES[route](vllm, settings, folder, standin))
        assert [name for name in flags if parsed[name.replace("-", "_")] is not value] == []


def test_a_switch_with_no_negative_form_is_left_out_for_false(vllm):
    flags = set(vllm.help.flags.values())
    one_way = {flag.name for flag in flags if flag.takes == "nothing"} - {"help", *vllm.two_way()}
    assert "disable-log-stats" in one_way
    for value in (True, False):
        for help in (vllm.help, None):
            parsed = vllm.parse(serve_command("org/model", dict.fromkeys(one_way, value), help))
            assert {parsed[name.replace("-", "_")] for name in one_way} == {value}


def test_no_flag_that_the_parser_read_rightly_is_taken_for_a_difference(vllm):
    """A false alarm would end a study. Each flag is tried at its default and at other values."""
    help, alarms, tried = vllm.help, [], 0
    for flag in set(help.flags.values()):
        values = [True, False] if flag.takes == "nothing" else list(flag.choices[:3])
        if flag.takes == "one" and flag.default not in (None, "None"):
            values.append(flag.default)
        if re.fullmatch(r"max-.*-(seqs|tokens|len)|.*-size", flag.name) and not flag.choices:
            values.append(256)
        for value in values if flag.name != "help" else ():
            settings = study(server={flag.name: value}).server if flag.name != "model" else {}
            logged = vllm.parse(serve_command("org/model", settings, help))["logged"]
            alarms += differences(settings, help, SelfReport(arguments=logged))
            tried += 1
    assert (alarms, tried > 300) == ([], True)


def test_real_vllm_reads_the_values_that_were_meant(vllm):
    help, parse = vllm.help, vllm.parse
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
