"""The `auto` sampler as an Optuna sampler, for optiserve's studies and for anyone's own."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optiserve.search.acquisition import Acquisition
from optiserve.search.history import History, Observation
from optiserve.search.samplers.encoding import Encoding, GridEncoding
from optiserve.search.space import Point

OBSERVED = "optiserve:observed"
"""The system attribute for the fields of an `Observation` that Optuna has no place for."""
_PROPOSED = "optiserve:proposed"
"""The system attribute for a trial's whole proposal, of which it may suggest only a part."""
_LOCK = threading.Lock()
"""Threads take turns at the model. A lock inside the sampler would keep it from being pickled."""


class AutoSampler(optuna.samplers.BaseSampler):
    """Bayesian optimisation for a few dozen expensive, noisy trials.

    Pass it to `optuna.create_study(sampler=...)`. It models the parameters in `search_space`, or
    else those that all complete trials share, and draws any other at random. It steers away from
    trials that fail, break a constraint or are pruned with no value. It repeats no point while
    others are left, and stops `study.optimize` once a finite space is used up.
    """

    def __init__(
        self, search_space: Mapping[str, BaseDistribution] | None = None, *, seed: int | None = None
    ) -> None:
        self._encoding: Encoding = GridEncoding(search_space or {})
        self._acquisition = Acquisition(self._encoding.space)
        self._infers_space = search_space is None
        self._rng = np.random.default_rng(seed)
        self._independent = optuna.samplers.RandomSampler(int(self._rng.integers(2**31)))
        self._ranking: list[Point] = []
        """The untried points of the last proposal, best first."""
        self._used_up = False

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if self._infers_space:
            return intersection_search_space(study.get_trials(deepcopy=False))
        return self._encoding.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with _LOCK:
            if search_space != self._encoding.distributions:
                self._encoding = GridEncoding(search_space)
                self._acquisition = Acquisition(self._encoding.space)
            history = self._history(study, study.get_trials(deepcopy=False))
            self._ranking = self._acquisition.propose(history, self._rng)
            self._used_up = len(history.taken) + 1 >= self._encoding.space.size
            params = self._encoding.params(self._ranking[0]) if self._ranking else {}
            study._storage.set_trial_system_attr(trial._trial_id, _PROPOSED, params)
        return params

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._independent.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        modelled = self._encoding.distributions.keys()
        if self._used_up and all(t.params.keys() <= modelled for t in study.get_trials(False)):
            with suppress(RuntimeError):  # Under `ask` and `tell` there is no loop to stop.
                study.stop()

    def _history(self, study: optuna.Study, trials: Sequence[FrozenTrial]) -> History:
        """Return what these trials teach. One that ended with no finite value counts as a crash."""
        history = History([way is StudyDirection.MAXIMIZE for way in study.directions])
        space = self._encoding.space
        for trial in trials:
            point = self._encoding.point(trial.system_attrs.get(_PROPOSED, {}) | trial.params)
            observed = trial.system_attrs.get(OBSERVED)
            values = trial.values if trial.values and np.isfinite(trial.values).all() else []
            if point is not None:
                history.taken.add(point)
                observed = observed or {"x": space.coordinates([point])[0], "crashed": not values}
                if trial.state is TrialState.RUNNING:
                    history.running[trial.number] = point
            if observed and trial.state.is_finished():
                violation = max(trial.constraints.values(), default=None)
                history.observations.append(
                    Observation(
                        trial.number, values=values, point=point, violation=violation, **observed
                    )
                )
        return history
