"""Flags whose value is JSON, written whole, as dotted keys, or both."""

import copy
import json

from optiserve.flags.numbers import read_number
from optiserve.records.candidate import FlagValue, Settings
from optiserve.records.errors import InputError


def put_field(document: dict[str, FlagValue], path: str, value: FlagValue) -> None:
    """Set the field at a dotted `path`, reading text as vLLM reads a dotted flag's value."""
    *parents, leaf = path.removesuffix("+").split(".")
    for parent in parents:
        child = document.get(parent)
        if not isinstance(child, dict):
            child = document[parent] = {}
        document = child
    if path.endswith("+"):
        items = value if isinstance(value, list) else list[FlagValue](str(value).split(","))
        before = document.get(leaf)
        document[leaf] = [*(before if isinstance(before, list) else []), *items]
    else:
        document[leaf] = _read(value)


def merge_dotted(settings: Settings) -> dict[str, FlagValue]:
    """Fold each dotted key into its flag's mapping.

    Given both forms, vLLM would drop the whole JSON for the dotted keys. Here they are laid
    over it, so that one field of a fixed `speculative-config` can be tuned.
    """
    merged = {name: value for name, value in settings.items() if "." not in name}
    for name in sorted(settings.keys() - merged.keys()):
        if settings[name] is None:
            continue
        flag, _, path = name.partition(".")
        document = _read(merged.get(flag) or {})
        if not isinstance(document, dict):
            raise InputError(f"{name} sets a field of {flag}, whose value is not a JSON object.")
        put_field(document, path, settings[name])
        merged[flag] = document
    return merged


def json_flag(settings: Settings, flag: str) -> dict[str, FlagValue]:
    """Return the fields of one JSON flag, or no fields if it is unset or malformed.

    Unlike `merge_dotted`, it never raises, and dotted keys replace the whole JSON and stay flat.
    """
    dotted = {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(f"{flag}.")}
    value = _read(dotted or settings.get(flag))
    return value if isinstance(value, dict) else {}


def _read(value: FlagValue) -> FlagValue:
    """Return a copy of `value`, with text parsed if it is JSON or a count such as `8k`."""
    if not isinstance(value, str):
        return copy.deepcopy(value)
    try:
        parsed: FlagValue = json.loads(value)
    except (ValueError, RecursionError):
        found = read_number(value)
        return found if isinstance(found, int) else value
    return parsed
