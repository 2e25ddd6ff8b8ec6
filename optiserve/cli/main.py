"""The entry point. It imports next to nothing until it can turn an interrupt into one line."""

import sys

INTERRUPTED = 130


def main() -> None:
    """Exit status: 0 done, 1 no usable result, 2 bad input, 130 interrupted."""
    try:
        from optiserve.cli.ending import run_to_the_end

        sys.exit(run_to_the_end(_run))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _run() -> None:
    from optiserve.cli.app import app

    app(prog_name="optiserve")


def __getattr__(name: str) -> object:
    """Give `app`, the Typer application, to those who run it in their own process."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optiserve.cli.app import app

    return app
