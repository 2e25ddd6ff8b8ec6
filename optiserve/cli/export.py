"""`optiserve export`: a trial's settings as a deployment file."""

from pathlib import Path
from typing import Annotated

import typer

from optiserve.formats.registry import WRITERS
from optiserve.records.errors import InputError

*_OTHERS, _LAST = WRITERS
_FORMAT_HELP = f"{', '.join(_OTHERS)} or {_LAST}."


def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or a study's folder for its latest.")],
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help=_FORMAT_HELP)] = "command",
    trial: Annotated[
        int | None, typer.Option(metavar="N", help="Export this trial, not the winner.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
    ] = None,
) -> None:
    """Write the winner's settings and environment as a deployment file."""
    from optiserve.report.export import export_trial
    from optiserve.store.stored import read_run

    exported = export_trial(read_run(run), form, trial)
    if output is None:
        typer.echo(exported.text, nl=False, color=True)
    else:
        try:
            output.expanduser().write_text(exported.text, encoding="utf-8")
        except OSError as error:
            remedy = "Name a file in a folder that exists and has room."
            raise InputError(f"Cannot write {output}: {error.strerror}. {remedy}") from error
    for notice in exported.notices:
        typer.echo(notice, err=True)
