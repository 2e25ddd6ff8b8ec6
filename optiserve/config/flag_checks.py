"""Checking a study's flags against the help of the vLLM that will run it."""

from collections.abc import Iterator

from optiserve.config.study import StudyConfig
from optiserve.flags.help import FlagHelp
from optiserve.flags.rendering import refusal
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import InputError


def check_flags(config: StudyConfig, help: FlagHelp) -> None:
    """Raise `InputError` for every fixed or tuned flag that this vLLM would refuse."""
    if problems := flag_problems(config, help):
        raise InputError("\n".join(problems))


def flag_problems(config: StudyConfig, help: FlagHelp) -> list[str]:
    """Return a message, with file and line, for each flag that this vLLM would refuse."""
    problems = {}
    spellings: dict[str, str] = {}
    for place, key, value in written_values(config):
        name, dot, _ = key.partition(".")
        problem = None if value is None else refusal(name, {} if dot else value, help)
        flag = help.find(name) or help.opposite(name)
        if flag and spellings.setdefault(flag.name, name) != name:
            problem = f"{name} and {spellings[flag.name]} are both --{flag.name}. Use that name."
        if problem:
            problems[place, key] = f"{config.where(f'{place}.{key}')}: {problem}"
    return list(problems.values())


def written_values(config: StudyConfig) -> Iterator[tuple[str, str, FlagValue]]:
    """Yield the section, flag and value of every setting. A range gives only its two ends."""
    for name, value in config.server.items():
        yield "server", name, value
    for name, dimension in config.tune.items():
        for value in dimension.values or [dimension.value(0), dimension.value(dimension.size - 1)]:
            yield "tune", name, value
