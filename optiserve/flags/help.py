"""The flags of one vLLM, read from its own `serve --help=all`."""

import difflib
import re
from dataclasses import dataclass, replace
from typing import Literal

_SIMILARITY = 0.4
"""The least likeness, on difflib's scale of 0 to 1, at which a flag is suggested."""


@dataclass(frozen=True)
class Flag:
    """One option of `vllm serve`, as its help describes it."""

    name: str
    takes: Literal["nothing", "optional", "one", "many"]
    negative: bool
    """Whether it has a `--no-` form."""
    choices: tuple[str, ...] = ()
    inverse: str | None = None
    """`disable-x` for `enable-x` or the other way round, if the help lists that beside it."""
    default: str | None = None
    """The default as the help prints it, if that is one word, one number or empty."""


@dataclass(frozen=True)
class FlagHelp:
    flags: dict[str, Flag]
    """The flags by each spelling that the help lists, without dashes. Negations are left out."""

    @classmethod
    def parse(cls, help_text: str) -> "FlagHelp":
        flags: dict[str, Flag] = {}
        plain = re.sub(r"\x1b\[[\d;]*m", "", help_text)
        # argparse indents an option by two spaces, and sets its description two or more apart.
        for line, description in re.findall(r"(?m)^  (-\S+(?: \S+)*)(.*(?:\n   .*)*)", plain):
            forms = [form.partition(" ") for form in re.split(r", (?=--?[A-Za-z])", line)]
            written = [spelling for spelling, _, _ in forms]
            name = next((each for each in written if each.startswith("--")), written[0]).lstrip("-")
            spellings = {each.lstrip("-") for each in written}
            # From 0.33 the help shows the inverse in place of the `--no-` form, which still works.
            negations = spellings & {f"no-{name}", inverse_name(name)}
            value = forms[-1][2]
            choices = re.match(r"\{(.*?)\}", value)
            default = re.search(r"\(default:\s+([\w.+-]*)\)\s*$", description)
            flag = Flag(
                name=name,
                takes=_takes(value),
                negative=bool(negations),
                choices=tuple(choices[1].split(",")) if choices else (),
                inverse=inverse_name(name) if inverse_name(name) in negations else None,
                default=default[1] if default else None,
            )
            flags |= dict.fromkeys(sorted(spellings - negations), flag)
        return cls(flags)

    def with_inverses_apart(self) -> "FlagHelp":
        """Return a stored help in today's form. Early runs stored an inverse as an alias."""
        paired = {
            flag: replace(flag, negative=True, inverse=spelling)
            for spelling, flag in self.flags.items()
            if spelling == inverse_name(flag.name)
        }
        kept = {s: flag for s, flag in self.flags.items() if s != inverse_name(flag.name)}
        return FlagHelp({spelling: paired.get(flag, flag) for spelling, flag in kept.items()})

    def find(self, name: str) -> Flag | None:
        """Return the flag that `name` spells in full, or abbreviates without ambiguity."""
        if name in self.flags or self.opposite(name):
            return self.flags.get(name)
        longer = {flag for spelling, flag in self.flags.items() if spelling.startswith(name)}
        return longer.pop() if len(longer) == 1 else None

    def opposite(self, name: str) -> Flag | None:
        """Return the switch that `name` is the inverse of, if there is one."""
        flag = self.flags.get(inverse_name(name) or "")
        return flag if flag and flag.takes == "nothing" else None

    def nearest(self, name: str) -> str | None:
        """Return the flag to suggest for a misspelt `name`."""
        names = {each for flag in self.flags.values() for each in (flag.name, flag.inverse) if each}
        return next(iter(difflib.get_close_matches(name, names, n=1, cutoff=_SIMILARITY)), None)


def inverse_name(name: str) -> str | None:
    """Return `enable-x` for `disable-x` and the other way round, or None for any other name."""
    verb, _, feature = name.partition("-")
    other = {"enable": "disable", "disable": "enable"}.get(verb)
    return other and f"{other}-{feature}"


def _takes(value: str) -> Literal["nothing", "optional", "one", "many"]:
    if not value:
        return "nothing"
    if value.endswith("...]"):
        return "many"
    return "optional" if re.fullmatch(r"\[[^'].*\]", value) else "one"
