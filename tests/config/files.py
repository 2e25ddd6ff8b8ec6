"""Small study files, and a parser declared as vLLM declares its own."""

import argparse
import json
import textwrap

import pytest

from optiserve.flags.help import FlagHelp
from optiserve.records.errors import InputError
from optiserve.study.loading import load_config, parse_config

BASE = {
    "server": "{model: org/model}",
    "workload": "{prompt_tokens: 64, output_tokens: 16}",
    "slo": "{ttft: 500ms}",
}


def write(folder, text, name="chat.yaml"):
    """`text` from line 1, then whichever sections of `BASE` it lacks."""
    text = textwrap.dedent(text).strip("\n") + "\n"
    has = {line.partition(":")[0] for line in text.splitlines()}
    has |= {"workload"} if "runs:" in text else set()
    path = folder / name
    path.write_text(text + "".join(f"{k}: {v}\n" for k, v in BASE.items() if k not in has), "utf-8")
    return path


def load(folder, text):
    return load_config(write(folder, text))


def refusal(folder, text):
    with pytest.raises(InputError) as error:
        load(folder, text)
    return str(error.value).replace(f"{folder}/", "")


def study(**sections):
    base = {"workload": {"prompt_tokens": 64, "output_tokens": 16}, "slo": {"ttft": "1s"}}
    server = {"model": "org/model", **sections.pop("server", {})}
    return parse_config({**base, **sections, "server": server})


def parser():
    two_way = argparse.BooleanOptionalAction
    made = argparse.ArgumentParser(prog="vllm serve", exit_on_error=False)
    made.add_argument("--enable-prefix-caching", action=two_way, help="Reuse --like prefixes.")
    made.add_argument("--enable-log-requests", action=two_way)
    made.add_argument("--enable-expert-parallel", "-ep", action=two_way)
    made.add_argument("--disable-log-stats", action="store_true", help="No statistics.")
    made.add_argument("--max-num-seqs", type=int)
    made.add_argument("--max-num-batched-tokens", type=int)
    made.add_argument("--api-server-count", "-asc", type=int)
    made.add_argument("--watermark", type=float)
    made.add_argument("--response-role")
    made.add_argument("--hf-token", nargs="?")
    made.add_argument("--served-model-name", nargs="+")
    made.add_argument("--middleware", action="append")
    made.add_argument("--allowed-origins", type=json.loads)
    made.add_argument("--speculative-config", "-sc", type=json.loads)
    made.add_argument("--performance-mode", choices=["balanced", "interactivity", "throughput"])
    made.add_argument("--trace-mode", choices=["off", "sampled"])
    return made


HELP = FlagHelp.parse(parser().format_help())
