"""The `vllm` program on this machine: where it is, its version and its flags."""

import contextlib
import fcntl
import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from optiserve.config.flag_checks import check_flags
from optiserve.config.secrets import Redactor
from optiserve.config.study import StudyConfig
from optiserve.engines.vllm.environment import SILENT, cache_folder, cache_key
from optiserve.flags.help import FlagHelp
from optiserve.processes.process import Process
from optiserve.records.errors import InputError
from optiserve.records.machine import Slot

_ANSWER_SECONDS = 600.0
"""How long `--version` or `--help` may take. A wrapper may first have to pull its image."""
_VERSION = re.compile(r"(?:vllm )?v?(\d+\.\d+[\w.+-]*)", re.I)


@dataclass(frozen=True)
class InstalledVllm:
    command: tuple[str, ...]
    """The words that run it, which may hold the placeholders of `fill_in`."""
    version: str
    help: FlagHelp


def find_vllm(config: StudyConfig, environ: Mapping[str, str]) -> InstalledVllm | None:
    """Return the study's `vllm` program, or None. Raise `InputError` if it is there but broken.

    vLLM takes many seconds to print its help, so that is kept on disk by program and version.
    """
    environment = {**SILENT, **environ, **config.env}
    command = _locate(config.execution.vllm_command, environment)
    if command is None:
        return None

    def ask(*arguments: str) -> str:
        # A name of its own, should a wrapper give it to a container.
        argv = fill_in([*command, *arguments], Slot(f"ask-{os.getpid()}"), (), 0)
        try:
            return _output(argv, environment)
        except OSError as error:
            message = (
                f"`{' '.join(argv)}` failed: {error.strerror or error}\nRepair that installation "
                "of vLLM, or name another in execution.vllm_command."
            )
            raise InputError(Redactor.of(config, environ).text(message)) from None

    version = _packaged_version(command) or _printed_version(ask("--version"))
    name = cache_key(command, version, Path(command[0]).stat().st_mtime_ns)
    path = cache_folder(environment) / "help" / f"{name}.txt"
    return InstalledVllm(
        command, version, FlagHelp.parse(_cached(path, lambda: ask("serve", "--help=all")))
    )


def require_vllm(config: StudyConfig, environ: Mapping[str, str], place: str = "") -> InstalledVllm:
    """Return the `vllm` program, or raise `InputError` if it is missing or lacks a study's flag."""
    found = find_vllm(config, environ)
    if found is None:
        program = (config.execution.vllm_command or ["vllm"])[0]
        raise InputError(
            f"`{program}` was not found{place}. Install vLLM (`pip install vllm`), put it on "
            "PATH, or name it in execution.vllm_command."
        )
    check_flags(config, found.help)
    return found


def fill_in(command: Sequence[str], slot: Slot, devices: Sequence[str], port: int) -> list[str]:
    """Replace `{worker}`, `{devices}` and `{port}`, which let a wrapper serve several workers."""
    values = {"worker": slot.name, "devices": ",".join(devices) or "0", "port": str(port)}
    return [re.sub(r"\{(worker|devices|port)\}", lambda m: values[m[1]], w) for w in command]


def _locate(given: Sequence[str] | None, environment: Mapping[str, str]) -> tuple[str, ...] | None:
    path = environment.get("PATH", os.defpath)
    if not given:
        given, path = ["vllm"], f"{Path(sys.executable).parent}{os.pathsep}{path}"
    program = shutil.which(given[0], path=path)
    return None if program is None else (str(Path(program).absolute()), *given[1:])


def _packaged_version(command: Sequence[str]) -> str | None:
    """Read the version from the metadata beside vLLM's script, which spares importing torch."""
    script = Path(command[0]).resolve()
    with contextlib.suppress(OSError), script.open("rb") as file:
        if len(command) == 1 and b"from vllm.entrypoints" in file.read(4096):
            sites = [str(site) for site in script.parents[1].glob("lib/python*/*-packages")]
            versions = {
                d.version for d in importlib.metadata.distributions(name="vllm", path=sites)
            }
            if len(versions) == 1:
                return versions.pop()
    return None


def _printed_version(output: str) -> str:
    """Find the version in the output of `--version`, where it has a line among log lines."""
    found = [m[1] for line in output.splitlines() if (m := _VERSION.fullmatch(line.strip()))]
    return found[-1] if found else "unknown"


def _output(argv: list[str], environment: Mapping[str, str]) -> str:
    lines: list[str] = []
    with Process(argv, environment, lines.append, grace=1) as process:
        status = process.wait(_ANSWER_SECONDS)
    if status is None:
        raise OSError(f"no answer in {_ANSWER_SECONDS:.0f} s")
    if status != 0:
        raise OSError(next((x for x in reversed(lines) if x.strip()), f"exit status {status}"))
    return "\n".join(lines)


def _cached(path: Path, make: Callable[[], str]) -> str:
    """Return the text at `path`, which one worker makes while others wait. Saving it may fail."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, UnicodeError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
            if text := path.read_text("utf-8"):
                return text
        text = make()
        with contextlib.suppress(OSError):
            path.with_suffix(".part").write_text(text, "utf-8")
            path.with_suffix(".part").replace(path)
        return text
