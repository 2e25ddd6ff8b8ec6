"""The entry point. It imports next to nothing until it can turn an interrupt into one line."""

import sys


def main() -> None:
    """Run the program, and exit with 0 (done), 1 (no result), 2 (bad input) or 130 (Ctrl-C)."""
    try:
        from optiserve.cli.ending import exit_status_of

        sys.exit(exit_status_of(_run))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _run() -> None:
    from optiserve.cli.app import app

    app(prog_name="optiserve")


def __getattr__(name: str) -> object:
    """Import `app`, the Typer application, for those who run it in their own process."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optiserve.cli.app import app

    return app
