"""The options of `optiserve plan` as one question: what model, on what, under what load."""

import json
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from optiserve.config.bounded import check_nesting
from optiserve.config.limits import MAX_GPUS, MAX_STREAMS, MAX_TOKENS, check_options
from optiserve.config.study import StudyConfig
from optiserve.engines.vllm.environment import cpu_cache_gib, sizes_cpu_cache
from optiserve.flags.help import FlagHelp
from optiserve.flags.names import flag_value, long_name
from optiserve.flags.parallelism import PARALLEL_SIZES, gpus_needed
from optiserve.flags.versions import parse_version
from optiserve.gpus.catalogue import Card, card_of, find_card
from optiserve.gpus.nvml import visible_gpus
from optiserve.plan.assessment import Traffic
from optiserve.plan.hardware import Hardware
from optiserve.plan.speed import Lengths
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import InputError, Problem
from optiserve.records.machine import Gpu, Machine
from optiserve.study.loading import load_config, parse_config

_MOST_GIB = 10_000


@dataclass(frozen=True)
class Question:
    model: str
    settings: dict[str, FlagValue]
    study: StudyConfig | None = None
    traffic: Traffic | None = None
    hardware: Hardware = field(default_factory=lambda: Hardware.of(()))
    version: str | None = None
    flags: FlagHelp | None = None
    """Those of this machine's vLLM, when the question is about this machine."""
    cpu_cache_gib: int | None = None
    """What a study here would give the CPU build, if the user has not said."""

    @classmethod
    def of(cls, file: Path | None, model: str | None, flags: list[str]) -> "Question":
        settings = dict(map(_setting, flags))
        sizes = {name: settings.get(name) for name in PARALLEL_SIZES}
        check_options(MAX_GPUS, **{f"set {name}": size for name, size in sizes.items()})
        if file is None:
            return cls(model or "", settings)
        study = load_config(file)
        return cls(study.model, study.server | settings, study, _traffic_of(study))

    @property
    def env(self) -> dict[str, str]:
        env = {**os.environ, **(self.study.env if self.study else {})}
        if self.cpu_cache_gib and not sizes_cpu_cache(self.settings, env):
            env["VLLM_CPU_KVCACHE_SPACE"] = str(self.cpu_cache_gib)
        return env

    @property
    def simulated(self) -> bool:
        return self.study is not None and self.study.engine.capabilities.simulates_card

    def config(self) -> StudyConfig:
        """A study whose baseline has these settings."""
        study = self.study or parse_config(
            {"server": {"model": self.model}, "workload": _ANY_WORKLOAD}, name="plan"
        )
        return study.model_copy(update={"server": self.settings})

    def with_traffic(
        self, prompt: int | None, output: int | None, concurrency: int | None
    ) -> "Question":
        """The options laid over the study's own workload."""
        if prompt is None and output is None and concurrency is None:
            return self
        check_options(MAX_TOKENS, prompt_tokens=prompt, output_tokens=output)
        check_options(MAX_STREAMS, concurrency=concurrency)
        if self.traffic:
            prompt = prompt or self.traffic.lengths.prompt
            output = output or self.traffic.lengths.output
            concurrency = concurrency or self.traffic.concurrency
        if prompt is None or output is None:
            raise InputError(
                "Speed is predicted from --prompt-tokens, --output-tokens and --concurrency.\n"
                "Give at least the first two."
            )
        return replace(self, traffic=Traffic(Lengths(prompt, output), concurrency or 1))

    def on(self, gpu: str | None, memory_gib: float | None, version: str | None) -> "Question":
        """On a named card; with none, on the study's simulated card or else on this machine."""
        parse_version(version)
        if memory_gib is not None and not (
            math.isfinite(memory_gib) and 0 < memory_gib < _MOST_GIB
        ):
            raise InputError(
                f"--gpu-memory {memory_gib:g} is no size in GiB under the limit of {_MOST_GIB:,}.\n"
                "Write it like 79.2."
            )
        if gpu is not None:
            card = None if gpu.strip().lower() == "cpu" else _card(gpu, memory_gib)
            found = replace(self, hardware=Hardware(card))
        elif self.study and self.simulated:
            engine = self.study.engine
            found = replace(self, hardware=Hardware(find_card(str(engine.gpu)), engine.count))
        else:
            found = self._on_this_machine()
        hardware = found.hardware
        if memory_gib is not None:
            if hardware.card is None:
                raise InputError("--gpu-memory needs a card.\nName one with --gpu.")
            hardware = replace(hardware, card=replace(hardware.card, memory_gib=memory_gib))
        return replace(found, hardware=hardware, version=version or found.version)

    def _on_this_machine(self) -> "Question":
        from optiserve.engines.vllm.installed import find_vllm

        vllm = find_vllm(self.config(), os.environ)
        version = vllm.version if vllm and vllm.version[:1].isdigit() else None
        machine = Machine(
            tuple(visible_gpus(self.env)), psutil.cpu_count(logical=False), {"vllm": version or ""}
        )
        # A study leaves out cards that are busy, so they do not set its plan.
        idle = sorted(machine.gpus, key=lambda gpu: -gpu.memory_free_gib)
        chosen = replace(machine, gpus=tuple(idle[: gpus_needed(self.settings)]))
        hardware = replace(Hardware.of_machine(chosen), count=len(idle) or None)
        on_cpu = hardware.known and hardware.card is None
        return replace(
            self,
            hardware=replace(hardware, count=None) if on_cpu else hardware,
            version=version,
            flags=vllm.help if vllm else None,
            cpu_cache_gib=cpu_cache_gib(shares_machine=False) if on_cpu else None,
        )


_ANY_WORKLOAD = {"prompt_tokens": 1, "output_tokens": 1, "load": {"concurrency": 1}}


def _setting(text: str) -> tuple[str, FlagValue]:
    written, equals, word = text.partition("=")
    if not equals or not word.strip():
        raise InputError(f"--set {written} has no value.\nWrite --set FLAG=VALUE, or FLAG=true.")
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        value = word.strip()
    try:
        check_nesting({written: word})
        name, negated = long_name(written)
        return name, flag_value(name, None if value == "None" else value, negated)
    except Problem as problem:
        raise InputError(f"--set {written}: {problem}") from None


def _card(name: str, memory_gib: float | None) -> Card:
    """With its memory given, a card need not be in the catalogue."""
    try:
        return find_card(name)
    except InputError as error:
        if memory_gib is None:
            raise InputError(f"{error}\nFor another card, add --gpu-memory GIB.") from None
        return card_of(Gpu(0, "", name, memory_gib, memory_gib))


def _traffic_of(study: StudyConfig) -> Traffic | None:
    """The study's longest requests of known lengths."""
    found = [
        Traffic(lengths, run.workload.concurrency or 1)
        for run in study.benchmark.runs
        if run.workload and (lengths := Lengths.of(run.workload))
    ]
    return max(found, key=lambda each: each.lengths.prompt + each.lengths.output, default=None)
