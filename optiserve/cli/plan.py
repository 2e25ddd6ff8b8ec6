"""`optiserve plan`: will it fit, where does the memory go, and how fast might it be?"""

import json
from pathlib import Path
from typing import Annotated

import typer

from optiserve.config.bounded import check_nesting
from optiserve.flags.names import flag_value, long_name
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import InputError, Problem


def plan(
    file: Annotated[
        Path | None, typer.Argument(help="A study file, whose baseline is planned.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A Hub id or a folder.")] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A card such as H100, or cpu. Default: this machine."),
    ] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="The card's memory as CUDA reports it.")
    ] = None,
    vllm_version: Annotated[
        str | None,
        typer.Option(metavar="V", help="Default: the newest known, or this machine's own."),
    ] = None,
    flags: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FLAG=VALUE", help="A vLLM flag. May be repeated."),
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="To predict speed.")] = None,
    output_tokens: Annotated[int | None, typer.Option(min=1, help="To predict speed.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="Requests in flight. Default: the study's, or 1.")
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Start the installed vLLM once, and compare.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Say whether a model fits a card, where the memory goes, and what to start from."""
    if (file is None) == (model is None):
        raise InputError(
            "Give a study file or --model, and not both.\n"
            "For example: optiserve plan --model Qwen/Qwen3-8B --gpu H100"
        )
    if measure and (gpu or gpu_memory or vllm_version):
        raise InputError(
            "--measure starts this machine's own vLLM on its own hardware.\n"
            "Leave out --gpu, --gpu-memory and --vllm-version."
        )

    from optiserve.cli.plan_output import print_json, print_text
    from optiserve.commands.plan import Question, answer

    question = Question(file, model or "", dict(map(_setting, flags or [])))
    question.set_load(prompt_tokens, output_tokens, concurrency)
    question.set_hardware(gpu, gpu_memory, vllm_version)
    found = answer(question, measure=measure)
    (print_json if as_json else print_text)(found)
    if found.launch_failure:
        raise typer.Exit(1)


def _setting(text: str) -> tuple[str, FlagValue]:
    written, equals, word = text.partition("=")
    if not equals or not word.strip():
        raise InputError(f"--set {written} has no value.\nWrite --set FLAG=VALUE, or FLAG=true.")
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        value = word.strip()
    try:
        check_nesting({written: word})
        name, negated = long_name(written)
        return name, flag_value(name, None if value == "None" else value, negated)
    except Problem as problem:
        raise InputError(f"--set {written}: {problem}") from None
