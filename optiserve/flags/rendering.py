"""Settings as the words of a `vllm serve` command."""

import json

from optiserve.flags.help import Flag, FlagHelp, inverse_name
from optiserve.flags.json_fields import merge_dotted
from optiserve.records.candidate import FlagValue, Settings
from optiserve.records.errors import InputError, suggestion

# What the help would say, for a command that is rendered where there is no vLLM to ask.
_NO_NEGATIVE = {"disable-log-stats", "aggregate-engine-logging"}
_NO_NEGATIVE |= {"headless", "grpc", "data-parallel-multi-port-external-lb"}
_NAMED_DISABLE = {
    *("disable-cascade-attn", "disable-chunked-mm-input", "disable-custom-all-reduce"),
    *("disable-fastapi-docs", "disable-hybrid-kv-cache-manager", "disable-log-stats"),
    *("disable-nccl-for-dp-synchronization", "disable-sliding-window"),
    "disable-uvicorn-access-log",
}
_RETIRED = "disable-log-requests"
"""This was a flag with no negative form. Unless the help lists it, false only leaves it out."""
# The help does not say that these take a list as JSON, or as the flag repeated.
_JSON_LISTS = {"allowed-origins", "allowed-methods", "allowed-headers"}
_ACCUMULATING = {"middleware"}


def render_flags(settings: Settings, help: FlagHelp | None = None) -> list[str]:
    """Return the flags' words, sorted by name. False turns a feature off, and None omits it."""
    words = []
    for name, value in sorted(merge_dotted(settings).items()):
        full_name = flag.name if help and (flag := help.find(name)) else name
        if isinstance(value, bool):
            words += _switch(name, value, help) if help else _switch_without_help(name, value)
        elif isinstance(value, list):
            words += _items(full_name, value)
        elif value is not None:
            words += _valued(full_name, _word(value))
    return words


def serve_command(model: str, settings: Settings, help: FlagHelp | None = None) -> list[str]:
    """Return the words that follow `vllm` on the command line that starts a server."""
    return ["serve", model, *render_flags(settings, help)]


def meaning(name: str, value: FlagValue, help: FlagHelp) -> tuple[Flag, FlagValue] | None:
    """Return the flag and value that a setting stands for, or None if it sets no known flag."""
    if flag := help.find(name):
        return None if value is None else (flag, _choice(flag, value))
    flag = help.opposite(name)
    if flag is None or not isinstance(value, bool):
        return None
    if name == _RETIRED and not value and not flag.inverse:
        return None
    return flag, not value


def _choice(flag: Flag, value: FlagValue) -> FlagValue:
    """Turn a boolean back into the flag's choice, such as `off`, that YAML read it from."""
    if not isinstance(value, bool):
        return value
    spellings = ("on", "true", "yes") if value else ("off", "false", "no")
    return next((each for each in flag.choices if each.lower() in spellings), value)


def _switch(name: str, on: bool, help: FlagHelp) -> list[str]:
    if (meant := meaning(name, on, help)) is None:
        return [f"--{name}"] * on
    flag, value = meant
    if isinstance(value, str):
        return [f"--{flag.name}", value]
    # Of the two ways to say no, this is the one that every release takes.
    return [f"--{flag.name}"] if value else [f"--no-{flag.name}"] * flag.negative


def _switch_without_help(name: str, on: bool) -> list[str]:
    """Spell a switch by rule. vLLM takes `--no-` before a flag's own name, never its inverse."""
    inverse = inverse_name(name)
    if inverse in _NAMED_DISABLE and inverse:
        return _switch_without_help(inverse, not on)
    if on or name in (*_NO_NEGATIVE, _RETIRED):
        return [f"--{name}"] * on
    is_inverse = name.startswith("disable-") and name not in _NAMED_DISABLE
    return [f"--{inverse}" if is_inverse else f"--no-{name}"]


def _items(name: str, items: list[FlagValue]) -> list[str]:
    if name in _JSON_LISTS:
        return _valued(name, json.dumps(items))
    words = [_word(item) for item in items]
    if len(words) < 2 or name in _ACCUMULATING:
        return [part for word in words for part in _valued(name, word)]
    if any(word.startswith("-") and not word[1:].isdigit() for word in words):
        raise InputError(f"vLLM would take an item of {name} for a flag, as it begins with a dash.")
    return [f"--{name}", *words]


def _valued(name: str, word: str) -> list[str]:
    return [f"--{name}={word}"] if word.startswith("-") else [f"--{name}", word]


def _word(value: FlagValue) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def refusal(name: str, value: FlagValue, help: FlagHelp) -> str | None:
    """Return why the vLLM that printed `help` would refuse this setting, if it would."""
    flag = help.find(name)
    if flag is None:
        if help.opposite(name):
            switched = isinstance(value, bool)
            return None if switched else f"--{name} takes no value. Write true or false."
        nearest = f" Did you mean --{near}?" if (near := help.nearest(name)) else ""
        return f"this vLLM has no flag --{name}.{nearest} Correct or remove it."
    if isinstance(value, bool):
        bare = render_flags({name: value}, help) == [f"--{flag.name}"]
        return f"--{flag.name} needs a value." if bare and flag.takes in ("one", "many") else None
    if flag.takes == "nothing":
        return f"--{flag.name} takes no value. Write true or false."
    items = value if isinstance(value, list) else [value]
    if len(items) > 1 and flag.takes != "many" and name not in _JSON_LISTS | _ACCUMULATING:
        return f"--{flag.name} takes one value, not a list. To try each of them, move it to `tune`."
    # Some flags fold case and dashes before they compare.
    choices = {choice.lower().replace("-", "_") for choice in flag.choices}
    for item in items if choices and not flag.name.endswith(("-parser", "-traces")) else []:
        if str(item).lower().replace("-", "_") not in choices:
            return f"--{flag.name} cannot be {item}. {suggestion(str(item), flag.choices)}"
    return None
