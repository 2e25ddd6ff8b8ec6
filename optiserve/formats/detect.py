"""Telling which tool a file belongs to."""

import re
from pathlib import Path

from optiserve.config.document import Document, read_documents
from optiserve.config.study import Origin
from optiserve.formats.auto_tuning import import_auto_tuning
from optiserve.formats.command_line import COMMAND, import_command_line
from optiserve.formats.foundry import import_foundry
from optiserve.formats.imported import Imported
from optiserve.formats.torchserve import import_torchserve
from optiserve.formats.vllm_config import import_vllm_config
from optiserve.records.errors import InputError, Problem

_KINDS = (
    "an auto-tuning-vllm study, a TorchServe model-config.yaml, a Foundry Local ModelDeployment, "
    "a vLLM config, or a `vllm serve` or `docker run` line"
)


def import_text(text: str, file: str, base: Path) -> Imported:
    """Convert `text`, whose relative paths count from `base`. `file` names it in errors."""
    origin = Origin(file)
    try:
        if _is_command(text):
            return import_command_line(text, base)
        document = _chosen(read_documents(text, file, None), file)
        origin = Origin(file, document.lines)
        return _import(document, base)
    except Problem as problem:
        path = ".".join(map(str, problem.path))
        raise InputError(f"{origin.where(path)}: {path + ': ' if path else ''}{problem}") from None


def _is_command(text: str) -> bool:
    lines = [line for line in text.splitlines() if line.strip() and line.lstrip()[0] != "#"]
    is_yaml = bool(lines) and re.match(r"""\s*(---|\{|["']?[\w.-]+["']?:(\s|$))""", lines[0])
    return not is_yaml and bool(COMMAND.search("\n".join(lines)))


def _chosen(documents: list[Document], file: str) -> Document:
    """A Kubernetes file may hold other resources beside the deployment."""
    mappings = [each for each in documents if isinstance(each.data, dict)]
    found = [each for each in mappings if each.data.get("kind") == "ModelDeployment"] or mappings
    if len(found) > 1:
        raise InputError(f"{file}:{found[1].lines['']}: begins a second document. Keep one.")
    if not found:
        raise InputError(f"{file}: is none of these: {_KINDS}.")
    return found[0]


def _import(document: Document, base: Path) -> Imported:
    data = document.data
    if data.keys() & {"server", "experiment", "tune"}:
        raise Problem("is a study already, as vllm-optimizer's files are. Run `optiserve study`.")
    if data.get("kind") == "ModelDeployment":
        return import_foundry(data, base)
    if data.keys() & {"handler", "minWorkers", "maxWorkers"}:
        return import_torchserve(data, base)
    if data.keys() & {"parameters", "static_parameters", "optimization", "benchmark"}:
        return import_auto_tuning(data, base)
    if data.keys() & {"apiVersion", "services", "kind"}:
        raise Problem(f"is none of these: {_KINDS}.")
    return import_vllm_config(data, base)
