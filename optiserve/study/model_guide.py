"""The planner's knowledge, in the forms that the loop and the search ask for."""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.secrets import redact_settings
from optiserve.config.study import StudyConfig
from optiserve.flags.help import FlagHelp
from optiserve.flags.lossy import lossy_differences
from optiserve.flags.parallelism import gpus_needed
from optiserve.plan.fit import Plan
from optiserve.plan.planner import Planner
from optiserve.plan.proposal import propose_space
from optiserve.plan.rules import contradiction
from optiserve.plan.speed import expected_score
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import Candidate, FlagValue
from optiserve.records.errors import InputError
from optiserve.records.machine import Machine, Slot
from optiserve.records.trial import TrialResult
from optiserve.scoring.figures import unit
from optiserve.search.priors import Guess
from optiserve.study.guide import Guide


class ModelGuide(Guide):
    """Also the search's `Screen`. For a model that the planner cannot size, it refuses little."""

    def __init__(
        self, config: StudyConfig, slots: Sequence[Slot], machines: Sequence[Machine]
    ) -> None:
        self._config = config
        self._devices = max(len(slot.devices) for slot in slots)
        # A candidate surely cannot start only if it cannot on the best-endowed worker.
        roomiest = max(machines, key=lambda m: sum(gpu.memory_free_gib for gpu in m.gpus))
        self._planner = Planner.for_study(config, roomiest)
        self._workloads = [run.workload for run in config.benchmark.runs if run.workload]

    def notices(self) -> list[str]:
        """What the planner has to say of the baseline, which is launched whatever it says."""
        if self._planner is None:
            return ["The planner cannot size this model, so no candidate is ruled out unlaunched."]
        plan, refusal = self._plan(Candidate()), self.refusal(Candidate())
        doomed = [f"The baseline is expected to fail: {refusal}"] if refusal else []
        return [*self._planner.shape.notes, *(plan.warnings if plan else ()), *doomed]

    def resolve_space(self, flags: FlagHelp | None) -> StudyConfig:
        """The study with its `tune: auto` filled in."""
        config = self._config
        if not config.auto_tune:
            return config
        return config.with_tune(propose_space(config, self._planner, self._devices or 1, flags))

    def priors(self, config: StudyConfig) -> list[Guess]:
        """The step-time model's ranking, where it predicts what the study maximises."""
        objective = config.objectives[0]
        is_rate = objective.maximize and "/s" in unit(objective)
        if not is_rate or math.isnan(self._expected(Candidate())):
            return []
        if objective.metric.startswith("goodput_per"):
            return [Guess(lambda one: self._expected(one) / gpus_needed(config.settings(one)))]
        return [Guess(self._expected)]

    def refusal(self, candidate: Candidate) -> str | None:
        settings = self._config.settings(candidate)
        if self._devices and (needed := gpus_needed(settings)) > self._devices:
            return f"it needs {needed} GPUs, and the largest worker has {self._devices}"
        if self._planner is None:
            return contradiction(settings)
        return self._planner.refusal(settings, self._config.environment(candidate), self._workloads)

    def effective(self, candidate: Candidate) -> Mapping[str, FlagValue]:
        """Without secrets, since Optuna and the run folder keep it."""
        settings = self._config.settings(candidate)
        if self._planner is not None:
            settings = self._planner.effective(settings, self._config.environment(candidate))
        return redact_settings(settings)

    def kv_tokens(self, candidate: Candidate) -> int | None:
        plan = self._plan(candidate)
        return plan.kv_cache_tokens if plan else None

    def capacity(self, candidate: Candidate, run: BenchmarkRun) -> float | None:
        plan = self._plan(candidate)
        if self._planner is None or plan is None or run.workload is None:
            return None
        card = self._planner.hardware.card
        if card is None or not card.catalogued or not self._planner.hardware.known:
            return None
        step = StepTime(self._planner.shape, card, plan.args)
        return expected_score(step, run.workload, self._config.slo, plan.kv_cache_tokens) or None

    def lossy(self, candidate: Candidate) -> list[str]:
        return lossy_differences(self._config, candidate)

    def learn(self, baseline: TrialResult) -> None:
        if self._planner is not None and baseline.server is not None:
            self._planner.calibrate(self._config.server, self._config.env, baseline.server)

    def _plan(self, candidate: Candidate) -> Plan | None:
        if self._planner is None:
            return None
        config = self._config
        try:
            return self._planner.fit(config.settings(candidate), config.environment(candidate))
        except InputError:
            return None

    def _expected(self, candidate: Candidate) -> float:
        rates = [self.capacity(candidate, run) or math.nan for run in self._config.benchmark.runs]
        return math.nan if any(map(math.isnan, rates)) else geometric_mean(rates)
