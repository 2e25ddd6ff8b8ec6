"""Finding the format of what `init --from` names, and importing it."""

import sys
from pathlib import Path
from typing import Any

from optiserve.config.document import MAX_FILE_BYTES, Document, read_documents, read_text, yaml_text
from optiserve.config.draft import absolute, existing
from optiserve.config.study import Origin
from optiserve.formats import command, foundry
from optiserve.formats.imported import Imported
from optiserve.formats.registry import READERS, SOURCES
from optiserve.records.errors import InputError, Problem


def import_source(source: str) -> Imported:
    """Import a file, standard input for `-`, or a command line that is given in place."""
    here = Path.cwd()
    if source == "-":
        text = yaml_text(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "standard input")
        return import_text(text, "standard input", here)
    if not source.strip() or (command.COMMAND.search(source) and not existing(source, here)):
        return import_text(source, "--from", here)
    path = absolute(source, here)
    return import_text(read_text(path), source, path.parent)


def import_text(text: str, file: str, base: Path) -> Imported:
    """Import `text`, whose relative paths count from `base`. `file` names it in errors."""
    origin = Origin(file)
    try:
        if command.recognizes(text):
            return command.read(text, base)
        document = _one_document(read_documents(text, file, None), file)
        origin = Origin(file, document.lines)
        return _import_mapping(document.data, base)
    except Problem as problem:
        path = ".".join(map(str, problem.path))
        raise InputError(f"{origin.where(path)}: {path + ': ' if path else ''}{problem}") from None


def _one_document(documents: list[Document], file: str) -> Document:
    """Return the document to import. Only Foundry's may have other resources beside it."""
    mappings = [each for each in documents if isinstance(each.data, dict)]
    found = [each for each in mappings if foundry.recognizes(each.data)] or mappings
    if len(found) > 1:
        raise InputError(f"{file}:{found[1].lines['']}: begins a second document. Keep one.")
    if not found:
        raise InputError(f"{file}: is none of these: {SOURCES}.")
    return found[0]


def _import_mapping(data: dict[str, Any], base: Path) -> Imported:
    if data.keys() & {"server", "experiment", "tune"}:
        raise Problem("is a study already, as vllm-optimizer's files are. Run `optiserve study`.")
    for reader in (each.module() for each in READERS.values()):
        if reader.recognizes(data):
            imported: Imported = reader.read(data, base)
            return imported
    raise Problem(f"is none of these: {SOURCES}.")
