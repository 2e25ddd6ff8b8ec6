"""The one release of GuideLLM that this folder is written for."""

import importlib.metadata

from optiserve.records.errors import InputError

RELEASE = "0.8.1"
"""As pinned in pyproject.toml. `internals.py` lists what to look at before moving it."""
REMEDY = f"Run `pip install --force-reinstall --no-deps guidellm=={RELEASE}`"


def require_pinned_release() -> None:
    """Raise `InputError` if another release is installed, as pip allows with only a warning."""
    if (installed := importlib.metadata.version("guidellm")) != RELEASE:
        raise InputError(
            f"GuideLLM {installed} is installed, but optiserve works only with {RELEASE}, parts "
            f"of which it replaces.\n{REMEDY}, or set benchmark.engine to vllm."
        )
