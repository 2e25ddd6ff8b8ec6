"""Reading a study, with every mistake told by file, line, cause and remedy."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from optiserve.config.benchmark import Generator, Generators
from optiserve.config.bounded import check_nesting
from optiserve.config.checks import check_study
from optiserve.config.defaults import resolve_defaults
from optiserve.config.document import Document
from optiserve.config.draft import NOT_A_MAPPING, Draft
from optiserve.config.fields import lowered
from optiserve.config.secrets import Redactor, secrets_in
from optiserve.config.settings import resolve_settings
from optiserve.config.study import Origin, StudyConfig
from optiserve.records.errors import InputError, Problem, suggestion

SECTIONS = {"schema_version", "workload", *StudyConfig.model_fields}
SECTIONS -= {"model", "auto_tune", "notices", "origin"}

_EXPECTED = {
    "missing": "is missing. Add it.",
    **dict.fromkeys(("model_type", "dict_type"), NOT_A_MAPPING),
    **dict.fromkeys(("tuple_type", "list_type"), "must be a list, such as [a, b]."),
    "string_type": "must be text. Put it in quotes.",
    **dict.fromkeys(("too_short", "string_too_short"), "must not be empty."),
    **dict.fromkeys(("bool_parsing", "bool_type"), "must be true or false."),
}
"""Our words for pydantic's types of error."""
_MOST_PROBLEMS_SHOWN = 10


def build_config(
    document: Document, *, name: str, base: Path, generators: Mapping[str, Generator] | None
) -> StudyConfig:
    """Resolve a study's defaults and check it, or raise `InputError`.

    A stored study is built without `generators`, and is not checked as a whole: it was when it
    ran, and what it names may be on another machine.
    """
    stored = generators is None
    origin = Origin(document.file, document.lines, document.variables)
    redactor = Redactor(secrets_in([document.data, document.variables]))
    draft = Draft(document.data, origin, base, stored)
    try:
        _check_sections(draft.data)
        resolve_settings(draft)
        if not stored:
            check_nesting(draft.data)
        resolve_defaults(draft, name)
        chosen = str(lowered(draft.data["benchmark"]["engine"]))
        choice = None if generators is None else Generators(generators, chosen)
        config = StudyConfig.model_validate({**draft.data, "origin": origin}, context=choice)
        if choice is None:
            return config
        notices = dict.fromkeys([*draft.notices, *check_study(config, choice)])
        return config.model_copy(update={"notices": tuple(map(redactor.text, notices))})
    except Problem as problem:
        problems = [problem]
    except ValidationError as error:
        # A list whose only item is wrong would also be called empty.
        causes = [
            each for each in error.errors() if each["type"] != "too_short" or not each["input"]
        ]
        problems = [_problem(details) for details in causes]
    lines = dict.fromkeys(format_problem(problem, origin) for problem in problems)
    raise InputError(redactor.text("\n".join(list(lines)[:_MOST_PROBLEMS_SHOWN])))


def _check_sections(data: dict[str, Any]) -> None:
    if "parameters" in data or "handler" in data or "apiVersion" in data:
        key = min(data.keys() - SECTIONS)
        raise Problem("this is another tool's file. `optiserve init --from` converts it.", key)
    for key in data:
        if key not in SECTIONS:
            hint = "It belongs under `server`." if key == "model" else suggestion(key, SECTIONS)
            raise Problem(f"unknown section. {hint}", key)
    if data.pop("schema_version", 1) not in (1, "1", None):
        raise Problem("must be 1, or be left out.", "schema_version")


def _problem(details: ErrorDetails) -> Problem:
    path, context = details["loc"], details.get("ctx", {})
    if isinstance(cause := context.get("error"), ValueError):
        return Problem(str(cause), *path, *getattr(cause, "path", ()))
    if details["type"] == "literal_error":
        word, known = str(details["input"]), re.findall(r"'(\w+)'", context["expected"])
        return Problem(f"{word!r} is not known. {suggestion(word, known)}", *path)
    message = details["msg"].replace("Input should", "must") + f", not {details['input']!r}."
    return Problem(_EXPECTED.get(details["type"], message), *path)


def format_problem(problem: Problem, origin: Origin) -> str:
    """Return the problem as `file:line: key: message`."""
    path = ".".join(map(str, problem.path))
    shown = path
    # Name the key as the user wrote it, where a short form stood for a longer one.
    for long, short in (
        ("benchmark.runs.0.workload", "workload"),
        ("optimization.objectives.0", "optimization.maximize"),
        ("optimization.objectives.0", "optimization.objective"),
    ):
        if short in origin.lines:
            shown = shown.replace(long, short)
    return f"{origin.where(path)}: {shown}: {problem}"
