"""A `vllm serve` or `docker run` line, as it is pasted from a terminal, a script or a web page."""

import contextlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

from optiserve.flags.names import is_switch
from optiserve.formats.imported import Imported
from optiserve.records.errors import Problem

COMMAND = re.compile(
    r"vllm\s+serve\b|vllm\.entrypoints|\b(docker|podman|nerdctl)\s+(container\s+)?run\b"
)

MAX_SCRIPT_CHARACTERS = 100_000
MAX_SHELLS = 8
"""Levels of `sh -c` around the command."""

_REFERENCE = re.compile(r"\$([A-Z_][A-Z0-9_]*)|\$\{(\w+)\}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_CONTAINER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace"
    r"|oom-kill-disable|no-healthcheck|sig-proxy)"
)
_TYPOGRAPHY = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\xa0": " "}
)


def import_command_line(text: str, base: Path) -> Imported:
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise _too_long()
    imported = Imported("a command line")
    variables: dict[str, str] = {}
    for words in _commands(text):
        if words[0] == "export":
            words = words[1:]
        start = next((i for i in range(len(words)) if _begins(words[i : i + 3])), len(words))
        variables |= {m[1]: m[2] for word in words[:start] if (m := _ASSIGNMENT.fullmatch(word))}
        if _expanded_length(words[start:], variables) > MAX_SCRIPT_CHARACTERS:
            raise _too_long()
        if words := [_expand(word, variables) for word in words[start:]]:
            break
    else:
        raise Problem("holds no `vllm serve` or `docker run` command.")
    mounts: dict[str, str] = {}
    if Path(words[0]).name in ("docker", "podman", "nerdctl"):
        words, variables, mounts = _container(imported, words[words.index("run") + 1 :], variables)
    flags = _flags(imported, _arguments(words))
    imported.add_flags({name: _on_host(value, mounts) for name, value in flags.items()}, base)
    imported.add_variables(variables)
    return imported


def _commands(text: str) -> list[list[str]]:
    """The words of each command, up to a redirection. Nothing is run or substituted."""
    text = re.sub(r"[\\`^][ \t]*\n", " ", text.translate(_TYPOGRAPHY))
    text = re.sub(r"(?<=\s)[\u2013\u2014](?=\w)", "--", text)
    text = "\n".join(line for line in text.split("\n") if line.strip())
    # A line that begins with a flag belongs to the one before, though its backslash was lost.
    text = re.sub(r"\n\s*+(?=--?[A-Za-z])", " ", re.sub(r"(?m)^\s*(#.*\n?|```.*\n?|\$ )", "", text))
    quoted = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)"""
    marked = re.sub(
        rf"({quoted})|(\s#.*|(?:\s\d|&)?>.*)|[\n;&|]",
        lambda found: (found[1].replace(" ", "") if found[0][0] == "$" else found[1]) or "\0",
        text,
    )
    try:
        return [words for line in marked.split("\0") if (words := shlex.split(line))]
    except ValueError:
        raise Problem("has a quote that is not closed. Paste the whole command.") from None


def _begins(words: list[str]) -> bool:
    return bool(COMMAND.match(" ".join([Path(words[0]).name, *words[1:3]])))


def _expand(word: str, variables: dict[str, str]) -> str:
    """Fill in what the script itself sets. Other variables are left for the study to read."""
    return _REFERENCE.sub(
        lambda found: variables.get(name := found[1] or found[2], f"${{{name}}}"), word
    )


def _expanded_length(words: list[str], variables: dict[str, str]) -> int:
    names = (found[1] or found[2] for word in words for found in _REFERENCE.finditer(word))
    return sum(map(len, words)) + sum(len(variables.get(name, "")) for name in names)


def _too_long() -> Problem:
    limit = f"the limit of {MAX_SCRIPT_CHARACTERS:,} characters for a script"
    return Problem(f"is over {limit}, with its variables filled in. Give the command alone.")


def _container(
    imported: Imported, words: list[str], outside: dict[str, str]
) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """The command in the container, its variables, and host folders by their mount points."""
    variables: dict[str, str] = {}
    mounts, dropped = {}, []
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            imported.notes.append(
                f"Trials run the vllm on PATH, not the image {word}. To use the image, name a "
                "wrapper in execution.vllm_command."
            )
            break
        option, equals, value = word.partition("=")
        if not equals and not _CONTAINER_SWITCHES.fullmatch(option):
            value = next(rest, "")
        if option in ("-e", "--env"):
            name, given, content = value.partition("=")
            variables |= {name: content if given else outside.get(name, f"${{{name}}}")}
        elif option in ("-v", "--volume") and ":" in value:
            mounts[value.split(":")[1]] = value.split(":")[0]
        elif option == "--mount":
            fields = dict(pair.partition("=")[::2] for pair in value.split(","))
            target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            mounts[target] = fields.get("source") or fields.get("src", "")
        elif option == "--gpus" and (devices := re.search(r"device=([\w,-]+)", value)):
            variables["CUDA_VISIBLE_DEVICES"] = devices[1]
        else:
            dropped.append(option)
    if dropped:
        imported.lost.append(f"{', '.join(dict.fromkeys(dropped))}: options of the container.")
    # A variable that is only handed through reaches the trials' servers anyway.
    own = {name: _on_host(v, mounts) for name, v in variables.items() if v != f"${{{name}}}"}
    return list(rest), own, mounts


def _arguments(words: list[str], shells: int = 0) -> list[str]:
    """What follows the program, which in vLLM's own image is the entry point and not written."""
    for index, word in enumerate(words):
        if word == "serve" or word.startswith("vllm.entrypoints.openai"):
            return words[index + 1 :]
        if word == "-c" and COMMAND.search(script := " ".join(words[index + 1 :])):
            if shells >= MAX_SHELLS:
                raise Problem(
                    f"nests shells past the limit of {MAX_SHELLS}. Give the inner command."
                )
            inner = (each for each in _commands(script) if COMMAND.search(" ".join(each)))
            return _arguments(next(inner, []), shells + 1)
    return words


def _flags(imported: Imported, words: list[str]) -> dict[str, Any]:
    given: dict[str, list[str]] = {}
    values = positional = list[str]()
    for word in words:
        if not re.match(r"--?[A-Za-z]", word):
            values.append(word)
            continue
        name, equals, value = re.sub(r"^-O=?(?=\d)", "-O=", word).lstrip("-").partition("=")
        name = re.sub(r"^[^.]*", lambda flag: flag[0].replace("_", "-"), name)
        # As in vLLM, the last of a repeated flag counts.
        values = given[name] = given.get(name, []) if name == "middleware" else []
        if equals:
            values.append(value)
        if equals or is_switch(name):
            values = positional
    if positional and "model" not in given:
        given = {"model": [positional.pop(0)], **given}
    if positional:
        imported.lost.append(f"{len(positional)} words that belong to no flag.")
    flags: dict[str, Any] = {}
    for name, items in given.items():
        if any("$(" in item or "`" in item for item in items):
            imported.lost.append(f"{name}: its value comes from a command, which is not run.")
        else:
            typed = [item if name == "model" else _typed(item) for item in items]
            flags[name] = typed[0] if len(typed) == 1 else typed or True
    return flags


def _typed(word: str) -> Any:
    """A number or JSON as such, unless that would change how it is spelt."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(word)
        if isinstance(value, dict) or (type(value) in (int, float) and str(value) == word):
            return value
    return word


def _on_host(value: Any, mounts: dict[str, str]) -> Any:
    """A path inside the container as the host sees it."""
    if isinstance(value, list):
        return [_on_host(item, mounts) for item in value]
    if isinstance(value, str):
        name, equals, path = value.rpartition("=")
        for target in sorted(filter(None, mounts), key=len, reverse=True):
            if Path(path).is_relative_to(target):
                host = re.sub(r"^(\$\(pwd\)|\$\{PWD\})", ".", mounts[target])
                return f"{name}{equals}{Path(host, Path(path).relative_to(target))}"
    return value
