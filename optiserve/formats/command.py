"""A `vllm serve` or `docker run` line, as it is pasted from a terminal, a script or a web page."""

import contextlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

from optiserve.flags.names import is_switch
from optiserve.formats.deployment import Deployment, Export
from optiserve.formats.docker import on_host, read_run
from optiserve.formats.imported import Imported
from optiserve.records.errors import Problem

COMMAND = re.compile(
    r"vllm\s+serve\b|vllm\.entrypoints|\b(docker|podman|nerdctl)\s+(container\s+)?run\b"
)

MAX_SCRIPT_CHARACTERS = 100_000
MAX_SHELLS = 8
"""Limits on a script's length and on its levels of `sh -c`, which bound the time to read it."""

_REFERENCE = re.compile(r"\$([A-Z_][A-Z0-9_]*)|\$\{(\w+)\}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_TYPOGRAPHY = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\xa0": " "}
)


def recognizes(text: str) -> bool:
    """Return whether `text` is a command or a script, and not YAML that mentions one."""
    lines = [line for line in text.splitlines() if line.strip() and line.lstrip()[0] != "#"]
    is_yaml = bool(lines) and re.match(r"""\s*(---|\{|["']?[\w.-]+["']?:(\s|$))""", lines[0])
    return not is_yaml and bool(COMMAND.search("\n".join(lines)))


def read(text: str, base: Path) -> Imported:
    """Import the first command in `text` that starts vLLM, with the variables set before it."""
    _check_length([text], {})
    imported = Imported("a command line")
    variables: dict[str, str] = {}
    for words in _commands(text):
        start = next((i for i in range(len(words)) if _starts_server(words[i : i + 3])), len(words))
        variables |= {m[1]: m[2] for word in words[:start] if (m := _ASSIGNMENT.fullmatch(word))}
        _check_length(words[start:], variables)
        if words := [_expand(word, variables) for word in words[start:]]:
            break
    else:
        raise Problem("holds no `vllm serve` or `docker run` command.")
    mounts: dict[str, str] = {}
    if Path(words[0]).name in ("docker", "podman", "nerdctl"):
        words, variables, mounts = read_run(imported, words[words.index("run") + 1 :], variables)
    flags = _flags(imported, _arguments(words))
    imported.add_flags({name: on_host(value, mounts) for name, value in flags.items()}, base)
    imported.add_variables(variables)
    return imported


def _commands(text: str) -> list[list[str]]:
    """Return each command's words, up to a redirection. Nothing is run or substituted."""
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


def _starts_server(words: list[str]) -> bool:
    return bool(COMMAND.match(" ".join([Path(words[0]).name, *words[1:3]])))


def _expand(word: str, variables: dict[str, str]) -> str:
    """Fill in what the script itself sets. Other variables are left for the study to read."""
    return _REFERENCE.sub(
        lambda found: variables.get(name := found[1] or found[2], f"${{{name}}}"), word
    )


def _check_length(words: list[str], variables: dict[str, str]) -> None:
    """Refuse words that would be too long once expanded, without expanding them."""
    names = (found[1] or found[2] for word in words for found in _REFERENCE.finditer(word))
    added = sum(len(variables.get(name, "")) for name in names)
    if sum(map(len, words)) + added > MAX_SCRIPT_CHARACTERS:
        limit = f"the limit of {MAX_SCRIPT_CHARACTERS:,} characters for a script"
        raise Problem(f"is over {limit}, with its variables filled in. Give the command alone.")


def _arguments(words: list[str], shells: int = 0) -> list[str]:
    """Return the words after `vllm serve`, or all of them: vLLM's own image implies the program."""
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
    """Parse a JSON object, or a number that would be spelt the same again. Other words stay."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(word)
        if isinstance(value, dict) or (type(value) in (int, float) and str(value) == word):
            return value
    return word


def write(deployment: Deployment) -> Export:
    return Export(deployment.shell_line(deployment.arguments) + "\n", notices=[])
