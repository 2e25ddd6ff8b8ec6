"""What an engine asks of a load generator, whichever tool it is."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.secrets import Redactor
from optiserve.load.tokenizer import Tokenizer
from optiserve.records.events import Emit
from optiserve.records.notices import (
    Notice,
)
from optiserve.records.request import LoadLevel


@dataclass(frozen=True)
class Target:
    """A server that is ready for load."""

    base_url: str
    """Such as `http://127.0.0.1:8000`, with no `/v1`."""
    model: str
    """The name that it serves."""
    tokenizer: str
    """A folder or a Hub id. With a folder, the load generator needs no network."""
    api_key: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    tokenizer_mode: str | None = None
    """vLLM's `tokenizer-mode`, if the tokenizer needs one."""
    cache_is_reset: bool = True
    """Whether its prefix cache is emptied before each run. If not, no prompt is sent twice."""


@dataclass(frozen=True)
class LoadResult:
    levels: list[LoadLevel]
    files: dict[str, str] = field(default_factory=dict)
    """The tool's raw JSON by file name, without texts or secrets."""
    warnings: list[Notice] = field(default_factory=list)
    abandoned: bool = False
    """It was ended early. `levels` holds what could be kept, which may be nothing."""


def without_secrets(result: LoadResult, redactor: Redactor) -> LoadResult:
    """Errors quote the server, which may in turn quote a key or its environment."""
    errors = {r.error for level in result.levels for r in level.requests if r.error}
    hidden = {error: safe for error in errors if (safe := redactor.text(error)) != error}
    if not hidden:
        return result
    levels = [
        replace(
            level,
            requests=[replace(r, error=hidden.get(r.error or "", r.error)) for r in level.requests],
        )
        for level in result.levels
    ]
    files = {
        name: json.dumps(
            json.loads(text, object_hook=lambda fields: _hide_errors(fields, redactor))
        )
        for name, text in result.files.items()
    }
    return replace(result, levels=levels, files=files)


def _hide_errors(fields: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    for name in fields.keys() & {"error", "errors", "traceback"}:
        if isinstance(value := fields[name], str):
            fields[name] = redactor.text(value)
        elif isinstance(value, list):
            fields[name] = [redactor.text(str(item)) for item in value]
    return fields


class LoadGenerator(Protocol):
    def warm(self) -> None:
        """Start whatever takes long to start, in the background, and return at once."""

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise `InputError` if the study's runs need this tokenizer and the tool cannot load it.

        Called before each launch. It waits for the tool only where the files leave a doubt.
        """

    def run(
        self, target: Target, run: BenchmarkRun, seed: int, timeout: float, emit: Emit
    ) -> LoadResult:
        """Send the prompts and arrivals that `seed` fixes. Failed requests are a result too.

        Raises `StepFailed` if the tool crashes or passes `timeout`, having ended it, and
        `InputError` if it refuses one of the run's options.
        """

    def abandon(self) -> None:
        """From another thread, make the `run` in progress return soon. Otherwise do nothing."""

    def close(self) -> None:
        """End every process of the tool, and any `run` in progress."""
