"""One trial's server as it is to be deployed, with a variable in the place of each secret."""

import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from optiserve.config.secrets import REDACTED, redact_settings
from optiserve.flags.help import FlagHelp
from optiserve.flags.json_fields import merge_dotted
from optiserve.flags.parallelism import gpus_needed
from optiserve.flags.rendering import serve_command
from optiserve.flags.versions import NEWEST
from optiserve.records.candidate import FlagValue
from optiserve.records.machine import is_cpu_build
from optiserve.records.notices import (
    TrialWarning,
)
from optiserve.records.trial import TrialResult
from optiserve.store.files import DamagedFile
from optiserve.store.stored import StoredRun

_REFERENCE = re.compile(r"<secret:(\w+)>")


class _Dumper(yaml.SafeDumper):
    """Writes for Go's and Java's readers too, which take more bare words for numbers and truths."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = re.fullmatch(r"[ynYN]|[-+]?(0[ox]\w+|[\d._]+([eE][-+]?\d+)?)", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)


@dataclass(frozen=True)
class Export:
    text: str
    notices: list[str] = field(default_factory=list)
    """What the user must still see to. They are no part of the file."""


@dataclass(frozen=True)
class Deployment:
    """Where the run stored a redaction, `settings` and `env` hold a reference: see `spell`."""

    name: str
    model: str
    settings: dict[str, FlagValue]
    env: dict[str, str]
    flag_help: FlagHelp | None
    version: str | None
    """Of the vLLM that was measured or simulated."""
    startup_seconds: float
    origin: str
    """A sentence on where the settings come from, for the head of a file."""

    @classmethod
    def of(cls, stored: StoredRun, result: TrialResult) -> "Deployment":
        config, state = stored.config, stored.state
        launch = config.launch(result.candidate)
        # An earlier release let some values be tuned that are known as secrets today.
        settings = redact_settings(merge_dotted(launch.settings))
        env = redact_settings({**_cpu_cache(result), **launch.env})
        engine = (
            "measured on vLLM" if state.capabilities.measures else f"{state.engine}, not measured"
        )
        modelled = "{}.{}.0".format(*NEWEST)
        return cls(
            name=state.name,
            model=_refer(config.model, _variables("model", config.model)),
            settings={
                flag: _refer(value, _variables(flag, value))
                for flag, value in sorted(settings.items())
                if value is not None
            },
            env={name: _refer(value, _variables(name, value)) for name, value in env.items()},
            flag_help=readable_flag_help(stored),
            version=state.versions.get(
                "vllm", modelled if state.capabilities.simulates_card else None
            ),
            startup_seconds=config.timeouts.startup,
            origin=f"From optiserve study {state.name}, {result.trial} ({engine}).",
        )

    @property
    def gpus(self) -> int:
        return 0 if self.on_cpu else gpus_needed(self.settings)

    @property
    def on_cpu(self) -> bool:
        return is_cpu_build(self.version)

    @property
    def arguments(self) -> list[str]:
        """What follows `vllm`."""
        return serve_command(self.model, self.settings, self.flag_help)

    @property
    def secrets(self) -> list[str]:
        """The variables that must hold them."""
        return secrets_of([self.model, self.settings, self.env])

    def shell_line(self, arguments: Iterable[str]) -> str:
        """`vllm` with these arguments, after the environment."""
        if all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in self.env):
            before = [f"{name}={shell_word(value)}" for name, value in self.env.items()]
        else:
            before = ["env", "--", *(shell_word(f"{n}={v}") for n, v in self.env.items())]
        return " ".join([*before, "vllm", *map(shell_word, arguments)])

    @property
    def resource_name(self) -> str:
        """The study's name as Kubernetes allows it."""
        name = re.sub(r"[^a-z0-9]+", "-", self.name.lower())[:50].strip("-")
        return name if name[:1].isalpha() else f"vllm-{name}".strip("-")

    def yaml_file(self, remarks: Iterable[str], *documents: object) -> str:
        """YAML under a comment that says where it comes from."""
        lines = (line for remark in (self.origin, *remarks) for line in remark.splitlines())
        head = "".join(f"# {line if line.isprintable() else ascii(line)}\n" for line in lines)
        return head + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100)


def readable_flag_help(stored: StoredRun) -> FlagHelp | None:
    """Without it, flags are spelt as most releases take them."""
    try:
        return stored.flag_help
    except DamagedFile:
        return None


def secrets_of(value: object) -> list[str]:
    return list(dict.fromkeys(_REFERENCE.findall(str(value))))


def spell(word: str, text: Callable[[str], str], reference: Callable[[str], str]) -> str:
    """`word` in a format's own terms for plain text and for a variable."""
    parts = enumerate(_REFERENCE.split(word))
    return "".join(reference(part) if i % 2 else text(part) for i, part in parts if part)


def shell_word(word: str) -> str:
    """The shell refuses an unset secret, since vLLM takes an empty API key for none."""
    return spell(word, shlex.quote, lambda name: f'"${{{name}:?}}"') or "''"


def _cpu_cache(result: TrialResult) -> dict[str, str]:
    """The size that the engine chose for the CPU build, which may not start without it."""
    chosen = [each for each in result.warnings if each.kind is TrialWarning.CPU_CACHE_CHOSEN]
    return {"VLLM_CPU_KVCACHE_SPACE": str(chosen[0].facts["gib"])} if chosen else {}


def _variables(owner: str, value: FlagValue) -> Iterator[str]:
    """A secret that is only part of a value, as a URL's password is, gets a name of its own."""
    name = re.sub(r"[^A-Za-z0-9]", "_", owner).upper()
    whole = all(item == REDACTED for item in (value if isinstance(value, list) else [value]))
    name = name if whole else f"{name}_SECRET"
    return itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))


def _refer(value: Any, names: Iterator[str]) -> Any:
    if isinstance(value, dict):
        return {key: _refer(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_refer(item, names) for item in value]
    if isinstance(value, str):
        return re.sub(re.escape(REDACTED), lambda _: f"<secret:{next(names)}>", value)
    return value
