"""The planner's knowledge, in the forms that the loop and the search ask for."""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.limits import amount
from optiserve.config.secrets import redact_settings
from optiserve.config.study import StudyConfig
from optiserve.flags.help import FlagHelp
from optiserve.plan.fit import Plan
from optiserve.plan.planner import Planner
from optiserve.plan.proposal import propose_space
from optiserve.plan.rules import contradiction
from optiserve.plan.speed import expected_score
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import BASELINE, Candidate, FlagValue, Launch
from optiserve.records.errors import InputError
from optiserve.records.machine import Machine, Slot
from optiserve.records.trial import TrialResult
from optiserve.scoring.figures import unit
from optiserve.search.priors import Guess
from optiserve.study.predictor import Predictor
from optiserve.traffic.workload import Traffic


class PlannerPredictor(Predictor):
    """The `Predictor`, and the search's `Screen`, of a study that has a model.

    If the planner cannot size the model, only settings that contradict each other are refused.
    """

    def __init__(
        self,
        config: StudyConfig,
        slots: Sequence[Slot],
        machines: Sequence[Machine],
        traffic: Mapping[str, Traffic],
    ) -> None:
        self._config = config
        self.traffic = traffic
        self._devices = max(len(slot.devices) for slot in slots)
        # A candidate surely cannot start only if it cannot on the best-endowed worker.
        roomiest = max(machines, key=lambda m: sum(gpu.memory_free_gib for gpu in m.gpus))
        self._planner = Planner.for_study(config, roomiest)
        self._workloads = [run.workload for run in config.benchmark.runs if run.workload]

    def notices(self) -> list[str]:
        """Return the planner's remarks on the baseline, which is launched whatever they are."""
        if self._planner is None:
            return ["The planner cannot size this model, so no candidate is ruled out unlaunched."]
        plan, refusal = self._plan(self._config.launch()), self.refusal(BASELINE)
        doomed = [f"The baseline is expected to fail: {refusal}"] if refusal else []
        return [*self._planner.shape.notes, *(plan.warnings if plan else ()), *doomed]

    def resolve_space(self, flags: FlagHelp | None) -> StudyConfig:
        """Return the study with its `tune: auto` filled in."""
        config = self._config
        if not config.auto_tune:
            return config
        return config.with_tune(propose_space(config, self._planner, self._devices or 1, flags))

    def priors(self, config: StudyConfig) -> list[Guess]:
        """Return the step-time model's ranking, where it predicts what the study maximises."""
        objective = config.objectives[0]
        is_rate = objective.maximize and "/s" in unit(objective)
        if not is_rate or math.isnan(self._expected(BASELINE)):
            return []
        if objective.metric.startswith("goodput_per"):
            return [Guess(lambda one: self._expected(one) / config.launch(one).gpus)]
        return [Guess(self._expected)]

    def refusal(self, candidate: Candidate) -> str | None:
        launch = self._config.launch(candidate)
        if self._devices and launch.gpus > self._devices:
            return f"it needs {launch.gpus} GPUs, and the largest worker has {self._devices}"
        if self._planner is None:
            return contradiction(launch.settings)
        refusal = self._planner.refusal(launch.settings, launch.env, self._workloads)
        return refusal or self._too_short(launch)

    def effective(self, candidate: Candidate) -> Mapping[str, FlagValue]:
        """Secrets are redacted, since Optuna and the run folder keep the result."""
        launch = self._config.launch(candidate)
        if self._planner is None:
            return redact_settings(launch.settings)
        return redact_settings(self._planner.effective(launch.settings, launch.env))

    def kv_tokens(self, launch: Launch) -> int | None:
        plan = self._plan(launch)
        return plan.kv_cache_tokens if plan else None

    def capacity(self, launch: Launch, run: BenchmarkRun) -> float | None:
        plan = self._plan(launch)
        if self._planner is None or plan is None or run.name not in self.traffic:
            return None
        card = self._planner.hardware.card
        if card is None or not card.catalogued or not self._planner.hardware.known:
            return None
        step = StepTime(self._planner.shape, card, plan.args)
        traffic = self.traffic[run.name]
        return expected_score(step, traffic, self._config.slo, plan.kv_cache_tokens) or None

    def calibrate(self, baseline: TrialResult) -> None:
        if self._planner is not None and baseline.server is not None:
            self._planner.calibrate(self._config.server, self._config.env, baseline.server)

    def _too_short(self, launch: Launch) -> str | None:
        """Refuse a tuned context that would win by turning the longest requests away."""
        context = amount(launch.settings.get("max-model-len"))
        longest = max((each.profile.longest or 0 for each in self.traffic.values()), default=0)
        if "max-model-len" in self._config.tune and 0 < context < longest:
            return f"requests of up to {longest:,} tokens do not fit a context of {context:,.0f}"
        return None

    def _plan(self, launch: Launch) -> Plan | None:
        try:
            return self._planner.fit(launch.settings, launch.env) if self._planner else None
        except InputError:
            return None

    def _expected(self, candidate: Candidate) -> float:
        launch = self._config.launch(candidate)
        rates = [self.capacity(launch, run) or math.nan for run in self._config.benchmark.runs]
        return math.nan if any(map(math.isnan, rates)) else geometric_mean(rates)
