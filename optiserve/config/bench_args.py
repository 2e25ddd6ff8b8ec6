"""The options of a `vllm bench serve` run, brought to one spelling."""

import json
import math
from collections.abc import Mapping

from optiserve.config.fields import number
from optiserve.flags.json_fields import put_field
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import Problem

_OURS = {"backend", "model", "host", "port", "base-url", "save-result", "append-result"}
_OURS |= {"result-dir", "result-filename", "save-detailed"}


def normalise_args(written: Mapping[str, FlagValue]) -> dict[str, FlagValue]:
    """Dashed names in the order written, with `extra-body` as one JSON string.

    `true` stands for a bare flag and a list for one flag with its items. What would render
    nothing (`false`, an empty list) is left out.
    """
    args: dict[str, FlagValue] = {}
    for key, value in written.items():
        name, equals, inline = key.removeprefix("--").partition("=")
        flag, dot, field = name.partition(".")
        name = flag.replace("_", "-") + dot + field
        if equals and not isinstance(value, bool):
            raise Problem("a key of the form flag=value takes true or false.", key)
        if name in _OURS:
            raise Problem("is set by optiserve for each trial. Remove it.", key)
        if value is None or (isinstance(value, dict) and flag.replace("_", "-") != "extra-body"):
            raise Problem("needs a value: text, a number, true, or a list of them.", key)
        if value is False or value == []:
            continue
        if name in args:
            raise Problem(f"repeats {name}. Keep one of them.", key)
        args[name] = inline if equals else "inf" if value == math.inf else value
    body = _take_body(args)
    temperature = _temperature(body.get("temperature", args.get("temperature", 0)))
    choices = body.get("n", 1)
    if type(choices) is not int or choices < 1 or (choices > 1 and not temperature):
        raise Problem("extra-body's n must be 1, or more with a temperature above 0.")
    return args | ({"extra-body": json.dumps(body)} if body else {})


def _temperature(value: FlagValue) -> float:
    temperature = number(value[0] if isinstance(value, list) and len(value) == 1 else value)
    if not 0 <= temperature <= 2:
        raise Problem("must be from 0 to 2.", "temperature")
    return temperature


def _take_body(args: dict[str, FlagValue]) -> dict[str, FlagValue]:
    """Remove `extra-body` and its dotted keys. As in vLLM, the dotted ones replace the whole."""
    body = args.pop("extra-body", {})
    if isinstance(body, str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            body = None
    if not isinstance(body, dict):
        raise Problem("must be a JSON object.", "extra-body")
    dotted = [name for name in args if name.startswith("extra-body.")]
    fields: dict[str, FlagValue] = {}
    for name in dotted:
        if any(other.rstrip("+").startswith(name.rstrip("+") + ".") for other in dotted):
            raise Problem("is both a value and the parent of another key.", name)
        value = args.pop(name)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        put_field(fields, name.removeprefix("extra-body."), value)
    return fields if dotted else body
