"""The YAML file of `vllm serve --config`."""

from pathlib import Path
from typing import Any

from optiserve.flags.rendering import render_flags
from optiserve.formats.deployment import Deployment, Export, secrets_of
from optiserve.formats.imported import Imported
from optiserve.records.candidate import FlagValue


def recognizes(data: dict[str, Any]) -> bool:
    """Take any mapping for flags, unless it is a Kubernetes resource or a Compose file."""
    return not data.keys() & {"apiVersion", "services", "kind"}


def read(data: dict[str, Any], base: Path) -> Imported:
    imported = Imported("a vLLM config")
    imported.add_flags(data, base)
    return imported


def write(deployment: Deployment) -> Export:
    """Write the file. Variables and secrets, which it cannot hold, go on the command line."""
    signed = [deployment.model] if secrets_of(deployment.model) else []
    entries: dict[str, FlagValue] = {} if signed else {"model": deployment.model}
    outside: list[str] = []
    for name, value in deployment.settings.items():
        words = render_flags({name: value}, deployment.flag_help)
        if words and (entry := _entry(value, words)) and not secrets_of(words):
            entries |= entry
        else:
            outside += words
    start = deployment.shell_line(["serve", *signed, "--config", "FILE.yaml", *outside])
    notices = []
    if signed or outside or deployment.env:
        notices.append(f"The file cannot hold everything. Start the server with: {start}")
    return Export(deployment.yaml_file([f"Start with: {start}"], entries), notices)


def _entry(value: FlagValue, words: list[str]) -> dict[str, FlagValue] | None:
    """Return the entry that vLLM turns back into `words`, or None if there is none."""
    flag, *rest = words
    name = flag.removeprefix("--")
    if flag == f"--{name.partition('=')[0]}={value}" and isinstance(value, int | float):
        return {name.partition("=")[0]: value}
    if "=" in flag or any(word.startswith("-") for word in rest):
        return None
    if not rest:
        # `vllm serve` passes over an entry that is false, so off is written as `no-NAME: true`.
        return {name: True}
    if isinstance(value, list) and rest != [str(item) for item in value]:
        return {name: list(rest) if len(rest) > 1 else rest[0]}
    return {name: rest[0] if isinstance(value, bool) else value}
