"""The stored Optuna study: every trial under its real flags and values, for the dashboard."""

import json
import math
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import (
    CategoricalChoiceType,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from optiserve.records.candidate import Candidate, Settings
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.trial import Trial, TrialResult
from optiserve.search.parameters import Parameter, params_of
from optiserve.search.space import Point, Space

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_SAMPLER_STATE = "optiserve:sampler_state"


class Ledger:
    """Keeps Optuna's trials in step with ours. Each write is atomic or may be repeated."""

    def __init__(self, study: optuna.Study, space: Space, baseline: Settings) -> None:
        self._study = study
        self._parameters = [Parameter(axis, baseline.get(axis.name)) for axis in space.axes]
        self._open: dict[int, optuna.Trial] = {}
        self._sampler_state: dict[str, Any] | None = None
        self.count = 0
        """The number that the next trial will get."""

    def reopen(self) -> list[tuple[Trial, Failure | None]]:
        """The stored trials, each with the refusal that ended it if it was never launched."""
        stored = self._study.get_trials(deepcopy=False)
        self.count = len(stored)
        found = []
        for frozen in stored:
            if frozen.state is TrialState.WAITING and "candidate" in frozen.user_attrs:
                self._ask(frozen.system_attrs["fixed_params"])
            elif frozen.state is TrialState.RUNNING:
                # Optuna has no public way to go on with a trial that another process asked for.
                trial = optuna.Trial(self._study, frozen._trial_id)
                self._suggest(trial, frozen.system_attrs.get("fixed_params", {}))
            if "candidate" in frozen.user_attrs:
                candidate = Candidate(*json.loads(frozen.user_attrs["candidate"]))
                found.append((Trial(frozen.number, candidate), _refusal(frozen)))
        return found

    def open(self, candidate: Candidate, point: Point | None, refusal: str | None = None) -> Trial:
        """Give the candidate the next number. `point` is None for the baseline."""
        params: Mapping[str, CategoricalChoiceType]
        if point is None:
            params = {p.axis.name: p.baseline for p in self._parameters if p.baseline is not None}
        else:
            params = params_of(self._parameters, point)
        attributes = {"candidate": json.dumps([candidate.params, candidate.env])}
        if refusal is not None:
            attributes["refusal"] = refusal
        # One write holds the whole candidate, so a kill cannot leave half of one.
        self._study.enqueue_trial(dict(params), attributes)
        number = self._ask(params).number
        self.count = number + 1
        return Trial(number, candidate)

    def skip(self) -> None:
        """Use up a number whose trial is known to nobody."""
        reason = {"reason": "lost before it was stored"}
        self._study.add_trial(optuna.trial.create_trial(state=TrialState.FAIL, user_attrs=reason))
        self.count += 1

    def close(self, result: TrialResult) -> None:
        """Tell Optuna the result, unless its trial is finished already."""
        trial = self._open.get(result.number)
        if trial is None:
            return
        for key, value in _attributes(result).items():
            trial.set_user_attr(key, value)
        known = trial.constraints if result.violations else {}
        for name, excess in result.violations.items():
            if name not in known and not math.isnan(excess):
                trial.set_constraint(name, excess)
        if len(self._study.directions) == 1 and _keeps_scores(result):
            reported = trial._cached_frozen_trial.intermediate_values
            for step in range(len(reported), len(result.scores)):
                # The running mean: Optuna takes a pruned trial's last report as its value.
                trial.report(math.fsum(result.scores[: step + 1]) / (step + 1), step)
        values = result.values if result.state == "complete" else None
        self._study.tell(trial, values, _STATES[result.state])
        del self._open[result.number]

    def sampler_state(self) -> dict[str, Any] | None:
        """What `save_sampler_state` was last given, in any process."""
        attributes = self._study._storage.get_study_system_attrs(self._study._study_id)
        self._sampler_state = attributes.get(_SAMPLER_STATE)
        return self._sampler_state

    def save_sampler_state(self, state: dict[str, Any]) -> None:
        if state != self._sampler_state:
            self._study._storage.set_study_system_attr(self._study._study_id, _SAMPLER_STATE, state)
            self._sampler_state = state

    def _ask(self, params: Mapping[str, CategoricalChoiceType]) -> optuna.Trial:
        return self._suggest(self._study.ask(), params)

    def _suggest(self, trial: optuna.Trial, params: Mapping[str, object]) -> optuna.Trial:
        for parameter in self._parameters:
            name, shape = parameter.axis.name, parameter.distribution
            if name not in params or name in trial.params:
                continue
            if isinstance(shape, IntDistribution):
                trial.suggest_int(name, shape.low, shape.high, log=shape.log)
            elif isinstance(shape, FloatDistribution):
                trial.suggest_float(name, shape.low, shape.high, log=shape.log)
            else:
                trial.suggest_categorical(name, parameter.choices)
        self._open[trial.number] = trial
        return trial


def _refusal(frozen: FrozenTrial) -> Failure | None:
    reason = frozen.user_attrs.get("refusal")
    return None if reason is None else Failure(FailureKind.CANNOT_FIT, reason)


def _keeps_scores(result: TrialResult) -> bool:
    """A crash leaves no partial score."""
    kind = result.failure.kind if result.failure else None
    return kind in (None, FailureKind.LOST_RACE, FailureKind.BROKE_CONSTRAINT)


def _attributes(result: TrialResult) -> dict[str, object]:
    attributes: dict[str, object] = {
        "reason": result.failure and str(result.failure),
        "scores": result.scores if _keeps_scores(result) else None,
        "worker": result.worker,
        "kv_cache_tokens": result.server and result.server.kv_cache_tokens,
        "baseline": result.trial.is_baseline or None,
    }
    for run, metrics in result.metrics.items():
        figures = {
            "goodput": metrics.goodput,
            "attainment": metrics.attainment,
            "output_tokens_per_second": metrics.output_tokens_per_second,
            "capacity": result.capacity.get(run),
        }
        for name, latency in (("ttft", metrics.ttft), ("tpot", metrics.tpot)):
            if latency is not None:
                figures |= {f"{name}_p50_ms": latency.p50, f"{name}_p99_ms": latency.p99}
        prefix = f"{run}." if len(result.metrics) > 1 else ""
        attributes |= {prefix + name: figure for name, figure in figures.items()}
    return {key: value for key, value in attributes.items() if value is not None and value != []}
