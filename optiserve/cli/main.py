"""The `optiserve` program."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from optiserve.cli.dashboard import dashboard
from optiserve.cli.export import export
from optiserve.cli.init import init
from optiserve.cli.plan import plan
from optiserve.cli.replay import replay
from optiserve.cli.report import report
from optiserve.cli.study import study
from optiserve.cli.validate import validate
from optiserve.records.errors import OptiserveError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # Typer's own tracebacks print local variables, and an API key may be one of them.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (init, plan, validate, study, report, export, dashboard, replay):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"optiserve {version('optiserve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find the vLLM settings that serve the most requests inside a latency target."""


def main() -> None:
    """Exit status: 0 done, 1 no usable result, 2 bad input, 130 interrupted."""
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal's encoding lacks is no reason to end a study.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="optiserve")
    except OptiserveError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
