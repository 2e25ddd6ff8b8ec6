"""Will these settings start, and how large will the KV cache be?"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from optiserve.flags import versions
from optiserve.gpus.catalogue import CARDS, find_card
from optiserve.plan import rules
from optiserve.plan.defaults import effective_settings
from optiserve.plan.engine_args import GIB, EngineArgs, engine_args
from optiserve.plan.fit import Correction, Fit, Plan
from optiserve.plan.hardware import Hardware
from optiserve.plan.model import read_model
from optiserve.plan.overhead import Constants
from optiserve.plan.shape import ModelShape
from optiserve.records.candidate import FlagValue, Settings
from optiserve.records.errors import InputError
from optiserve.records.machine import Machine
from optiserve.records.measurement import ServerFacts

if TYPE_CHECKING:
    from optiserve.config.benchmark import Workload
    from optiserve.config.study import StudyConfig

# Flags that may free memory in ways that the planner does not follow.
_UNMODELLED = (
    "attention-config",
    "disable-sliding-window",
    "hf-overrides",
    "kv-sharing",
    "load-format",
    "offload-",
    "quantization-config",
)


class Planner:
    """Plans for one model on one kind of hardware under one version of vLLM."""

    def __init__(
        self,
        shape: ModelShape,
        hardware: Hardware,
        vllm_version: str | None = None,
        constants: Constants | None = None,
    ) -> None:
        """With no version, it plans for the newest that it knows."""
        self.shape = shape
        self.hardware = hardware
        self.version = versions.parse_version(vllm_version)
        self._constants = constants or Constants()
        self._correction = Correction()

    @classmethod
    def for_study(cls, config: "StudyConfig", machine: Machine | None) -> "Planner | None":
        """The planner for a study's worker. None for a replay, or a model that it cannot size."""
        simulated = config.engine.capabilities.simulates_card
        if not config.engine.capabilities.has_model:
            return None
        machine = machine or Machine()
        hardware = Hardware.of_machine(machine)
        version = machine.versions.get("vllm", "")
        if simulated:
            hardware = Hardware(find_card(str(config.engine.gpu)), config.engine.count)
        try:
            shape = read_model(config.model, config.server, simulated=simulated)
            return cls(shape, hardware, version if version[:1].isdigit() else None)
        except InputError:
            return None

    def args(self, settings: Settings, env: Mapping[str, str] | None = None) -> EngineArgs:
        """`settings` as vLLM resolves them. Raises `InputError` for a value that it refuses."""
        # The largest card has the most lenient defaults, so no rule is broken by a guess.
        card = self.hardware.card if self.hardware.known else CARDS["B300"]
        return engine_args(settings, card, self.version, self.shape, env or {})

    def fit(self, settings: Settings, env: Mapping[str, str] | None = None) -> Plan:
        """The plan for exactly these settings. Raises `InputError` for a malformed value."""
        args = self.args(settings, env)
        if reason := rules.too_few_gpus(args, self.hardware):
            return Plan(False, True, reason, args, args.max_model_len)
        return self._plan(args, settings, env or {})

    def longest_context(self, settings: Settings, env: Mapping[str, str] | None = None) -> int:
        """The longest context, up to the model's own, that fits even a launch that compiles."""
        args = self.args(settings, env)
        if args.pipeline_parallel > len(self.shape.layers):
            return 0
        return self._fit(args).longest_context(cautious=True)

    def refusal(
        self, settings: Settings, env: Mapping[str, str], workloads: "Iterable[Workload]" = ()
    ) -> str | None:
        """Why the settings surely cannot start or serve the workloads; None if they might.

        Whether a worker has enough GPUs is not judged here, since workers may differ.
        """
        try:
            args = self.args(settings, env)
        except InputError:
            return None
        plan = self._plan(args, settings, env)
        if plan.fits is False and plan.sure:
            return plan.reason
        reasons = (
            rules.too_long(w.prompt_tokens or 0, w.output_tokens or 0, args.max_model_len)
            for w in workloads
        )
        return next(filter(None, reasons), None)

    def effective(
        self, settings: Settings, env: Mapping[str, str] | None = None
    ) -> dict[str, FlagValue]:
        """`settings` with the defaults filled in that are certain: equal results, equal servers."""
        try:
            args = self.args(settings, env)
        except InputError:
            return dict(settings)
        trusted = self.hardware.known and self.version <= versions.NEWEST
        return effective_settings(settings, args, self.shape, trust_defaults=trusted)

    def calibrate(self, settings: Settings, env: Mapping[str, str], facts: ServerFacts) -> None:
        """Correct later plans by the cache that a real server with these settings reported."""
        try:
            args = self.args(settings, env)
        except InputError:
            return
        if not facts.kv_cache_tokens or args.pipeline_parallel > len(self.shape.layers):
            return
        args = replace(args, max_model_len=facts.max_model_len or args.max_model_len)
        self._correction = Correction()
        size = facts.kv_cache_gib * GIB if facts.kv_cache_gib else None
        self._correction = self._fit(args).correction(facts.kv_cache_tokens, size)

    def _fit(self, args: EngineArgs) -> Fit:
        return Fit(self.shape, args, self.hardware, self._constants, self._correction)

    def _plan(self, args: EngineArgs, settings: Settings, env: Mapping[str, str]) -> Plan:
        if reason := rules.broken_rule(self.shape, args, self.hardware, settings, env):
            return Plan(False, True, reason, args, args.max_model_len)
        plan = self._fit(args).plan()
        warnings = [*plan.warnings, rules.too_few_cores(args, self.hardware)]
        unmodelled = [f for f, value in settings.items() if value and f.startswith(_UNMODELLED)]
        unmodelled += [name for name in env if name == "VLLM_PP_LAYER_PARTITION"]
        if unmodelled:
            warnings.append(f"The planner may not follow what {unmodelled[0]} does to memory.")
        if args.speculative:
            warnings.append("A draft model's weights and cache, if there is one, are not counted.")
        if self.version > versions.NEWEST:
            warnings.append("This vLLM is newer than the planner; its defaults may have changed.")
        sure = plan.sure and not unmodelled
        return replace(plan, sure=sure, warnings=tuple(filter(None, warnings)))
