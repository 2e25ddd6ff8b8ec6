"""Finds the vLLM settings that serve the most requests inside a latency target."""

# The command line passes through here before it can handle Ctrl-C, so nothing is imported yet.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from optiserve.api import load_config, load_run, run_study
    from optiserve.records.errors import InputError, OptiserveError

__all__ = ["InputError", "OptiserveError", "load_config", "load_run", "run_study"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    home = "optiserve.records.errors" if name.endswith("Error") else "optiserve.api"
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
