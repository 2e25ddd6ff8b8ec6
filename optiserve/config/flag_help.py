"""The flags of one vLLM, read from its own `serve --help=all`."""

import difflib
import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Literal["nothing", "optional", "one", "many"]
    negative: bool
    """Whether it has a `--no-` form."""
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class FlagHelp:
    flags: dict[str, Flag]
    """By every spelling that the help lists, without leading dashes."""

    @classmethod
    def parse(cls, help_text: str) -> "FlagHelp":
        flags: dict[str, Flag] = {}
        plain = re.sub(r"\x1b\[[\d;]*m", "", help_text)
        # argparse indents an option by two spaces, and sets its description two or more apart.
        for line in re.findall(r"(?m)^  (-\S+(?: \S+)*)", plain):
            forms = [form.partition(" ") for form in re.split(r", (?=--?[A-Za-z])", line)]
            spellings = [spelling for spelling, _, _ in forms]
            name = next((each for each in spellings if each.startswith("--")), spellings[0])
            value = forms[-1][2]
            choices = re.match(r"\{(.*?)\}", value)
            flag = Flag(
                name=name.lstrip("-"),
                takes=_takes(value),
                negative=f"--no-{name[2:]}" in spellings,
                choices=tuple(choices[1].split(",")) if choices else (),
            )
            flags |= {each.lstrip("-"): flag for each in spellings if each != f"--no-{flag.name}"}
        return cls(flags)

    def find(self, name: str) -> Flag | None:
        """The flag that `name` spells, or that it alone is the beginning of."""
        if name in self.flags:
            return self.flags[name]
        longer = {flag for spelling, flag in self.flags.items() if spelling.startswith(name)}
        return longer.pop() if len(longer) == 1 else None

    def opposite(self, name: str) -> Flag | None:
        """`enable-x` for `disable-x`, and the other way round."""
        verb, _, feature = name.partition("-")
        other = {"enable": "disable", "disable": "enable"}.get(verb)
        flag = self.flags.get(f"{other}-{feature}")
        return flag if flag and flag.takes == "nothing" else None

    def nearest(self, name: str) -> str | None:
        names = {flag.name for flag in self.flags.values()}
        return next(iter(difflib.get_close_matches(name, names, n=1, cutoff=0.4)), None)


def _takes(value: str) -> Literal["nothing", "optional", "one", "many"]:
    if not value:
        return "nothing"
    if value.endswith("...]"):
        return "many"
    return "optional" if re.fullmatch(r"\[[^'].*\]", value) else "one"
