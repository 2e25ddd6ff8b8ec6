"""`optiserve traffic`: what is in a trace, a dataset or a server's metrics?"""

import json
from typing import Annotated

import typer


def traffic(
    source: Annotated[
        str,
        typer.Argument(help="A trace, a dataset, a vLLM's /metrics (URL or page), or a study."),
    ],
    model: Annotated[
        str | None, typer.Option(help="A Hub id or a folder, for its tokenizer and context.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Describe real traffic, and print a `workload` that stands for it."""
    from optiserve.cli.traffic_output import print_text
    from optiserve.commands.traffic import describe

    description = describe(source, model)
    if as_json:
        print(json.dumps(description.figures(), indent=2))
    else:
        print_text(description)
