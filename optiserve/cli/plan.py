"""`optiserve plan`: will it fit, where does the memory go, and how fast might it be?"""

from pathlib import Path
from typing import Annotated

import typer

from optiserve.records.errors import InputError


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

    from optiserve.cli.plan_answer import answer
    from optiserve.cli.plan_output import print_json, print_text
    from optiserve.cli.plan_question import Question

    question = Question.of(file, model, flags or [])
    question = question.with_traffic(prompt_tokens, output_tokens, concurrency)
    found = answer(question.on(gpu, gpu_memory, vllm_version), measure=measure)
    (print_json if as_json else print_text)(found)
    if found.launch_failure:
        raise typer.Exit(1)
