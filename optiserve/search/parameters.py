"""The space as Optuna parameters, under the real names and with the real values."""

import json
from collections.abc import Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalChoiceType,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import TrialState

from optiserve.config.dimension import is_number
from optiserve.records.candidate import FlagValue
from optiserve.search.axis import INACTIVE, Axis
from optiserve.search.history import History, Observation
from optiserve.search.space import Point, Space


class Parameter:
    """An axis as an Optuna parameter: numbers as numbers, anything else as a choice."""

    def __init__(self, axis: Axis, baseline: FlagValue = None) -> None:
        self.axis = axis
        self.baseline: CategoricalChoiceType = None
        self.distribution: BaseDistribution
        if not axis.ordered:
            self.choices = _choices([axis.value(i) for i in range(axis.size)])
            self.distribution = CategoricalDistribution(self.choices)
            index = axis.index(baseline)
            self.baseline = None if index is None else self.choices[index]
            return
        # No step: Optuna would turn 0.85 into 0.8500000000000001.
        ends = [axis.number(0), axis.number(axis.size - 1)]
        whole = all(isinstance(value, int) for value in axis.dimension.values or ends)
        if is_number(baseline) and (baseline > 0 or not axis.log) and not (whole and baseline % 1):
            self.baseline = baseline
            ends.append(baseline)
        if whole:
            self.distribution = IntDistribution(int(min(ends)), int(max(ends)), log=axis.log)
        else:
            self.distribution = FloatDistribution(min(ends), max(ends), log=axis.log)

    def shown(self, index: int) -> CategoricalChoiceType:
        return self.axis.number(index) if self.axis.ordered else self.choices[index]

    def index(self, shown: CategoricalChoiceType) -> int | None:
        if self.axis.ordered:
            return self.axis.index(shown)
        return self.choices.index(shown) if shown in self.choices else None


def params_of(parameters: Sequence[Parameter], point: Point) -> dict[str, CategoricalChoiceType]:
    chosen = zip(parameters, point, strict=True)
    return {one.axis.name: one.shown(index) for one, index in chosen if index != INACTIVE}


def history_of(study: optuna.Study, space: Space) -> History:
    """What a study's trials on the grid teach. One that was pruned with no value crashed."""
    parameters = [Parameter(axis) for axis in space.axes]
    history = History([direction is StudyDirection.MAXIMIZE for direction in study.directions])
    for trial in study.get_trials(deepcopy=False):
        found = [
            one.index(trial.params[one.axis.name]) if one.axis.name in trial.params else INACTIVE
            for one in parameters
        ]
        indices = [index for index in found if index is not None]
        if not trial.params or len(indices) < len(found):
            continue
        point = space.settle(indices)
        history.taken.add(point)
        if trial.state is TrialState.RUNNING:
            history.running[trial.number] = point
        elif trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
            seen = Observation(
                trial.number,
                space.coordinates([point])[0],
                trial.values or [],
                trial.user_attrs.get("scores", ()),
                point,
                max(trial.constraints.values(), default=None),
                complete=trial.state is TrialState.COMPLETE,
                crashed=not trial.values,
            )
            history.observations.append(seen)
    return history


def _choices(values: list[FlagValue]) -> list[CategoricalChoiceType]:
    plain = [json.dumps(v) if isinstance(v, dict | list) else v for v in values]
    # To Optuna, `true` and 1 are one choice.
    return plain if len(set(plain)) == len(plain) else [json.dumps(value) for value in values]
