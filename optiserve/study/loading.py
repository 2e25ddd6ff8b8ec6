"""Reading a study from a file or a mapping."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from optiserve.config.bounded import check_nesting
from optiserve.config.document import Document, read_document, read_text
from optiserve.config.loading import build_config, format_problem
from optiserve.config.study import Origin, StudyConfig
from optiserve.load.registry import GENERATORS
from optiserve.records.errors import InputError, Problem


def load_config(path: str | os.PathLike[str]) -> StudyConfig:
    """Read and check a study file. Raises `InputError`; starts nothing and writes nothing."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111
    document = read_document(read_text(file), str(file), os.environ)
    return config_from_document(document, name=file.stem, base=file.absolute().parent)


def parse_config(
    mapping: Mapping[str, Any], *, name: str = "study", base: Path | None = None
) -> StudyConfig:
    """Check a study that is given as a file's data. Its relative paths count from `base`."""
    try:
        check_nesting(dict(mapping))
    except Problem as problem:
        raise InputError(format_problem(problem, Origin(name))) from None
    data = json.loads(json.dumps(dict(mapping), default=to_jsonable_python))
    return config_from_document(Document(name, data), name=name, base=(base or Path()).absolute())


def config_from_document(document: Document, *, name: str, base: Path) -> StudyConfig:
    """Check a study that has been read. `name` is its default name."""
    return build_config(document, name=name, base=base, generators=GENERATORS)
